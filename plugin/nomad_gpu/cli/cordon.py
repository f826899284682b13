"""Take one GPU out of service until `nomad-gpu uncordon`, also across reboots.

Its tasks go on, and Nomad places no new one on it from about 10 s later. A card covers its slices.
"""

import argparse

from nomad_gpu.cli import options, orders
from nomad_gpu.node.client import Cordon


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_gpu(parser)
    parser.add_argument(
        "--reason", required=True, metavar="TEXT", help="shown to all who can read the node"
    )
    options.add_state_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    reason = arguments.reason.encode(errors="surrogateescape").decode(errors="replace")
    reply = orders.give(arguments.state_dir, Cordon(arguments.gpu, reason))
    print(f"{arguments.gpu} is cordoned.")
    for holder in {
        h: None for d in reply.status.devices if d.uuid in reply.uuids for h in d.holders or ()
    }:
        print(" ", holder.describe())
    return 0
