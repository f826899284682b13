"""Put a cordoned GPU back in service. A fault that it has keeps it out all the same."""

import argparse

from nomad_gpu.cli import options, orders
from nomad_gpu.node.client import Uncordon


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_gpu(parser)
    options.add_state_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    return 0 if orders.show(orders.give(arguments.state_dir, Uncordon(arguments.gpu))) else 1
