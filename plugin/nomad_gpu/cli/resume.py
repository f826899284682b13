"""Undo `nomad-gpu release`: open the driver, and offer the GPUs to Nomad again."""

import argparse

from nomad_gpu.cli import options, orders
from nomad_gpu.node.client import Resume


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_state_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    status = orders.give(arguments.state_dir, Resume()).status
    if status.problem:
        print(f"Resumed, but no GPU is served yet: {status.problem}.")
    elif status.mode == "starting":
        print("Resumed. The driver is still starting; `nomad-gpu list` will show the GPUs.")
    else:
        healthy = sum(device.healthy for device in status.devices)
        print(f"Resumed. Healthy GPUs: {healthy} of {len(status.devices)}.")
    return 0
