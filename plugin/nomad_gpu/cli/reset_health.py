"""Return a GPU to service after mending it.

This clears the faults that the plugin remembers. One that the driver still reports stays, and so
does an allocation's hold. Where holders are unknown, it also says that the GPU has been drained.

An agent that fails to restore an allocation, as when its task driver is gone, keeps its record for
ever. Make sure that none of its processes runs, then end that hold with --forget.
"""

import argparse
import re

from nomad_gpu.cli import options, orders
from nomad_gpu.node.client import Forget, ResetHealth


def configure(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "gpu",
        nargs="?",
        type=options.selector,
        metavar="GPU",
        help="UUID, UUID prefix or PCI address",
    )
    which.add_argument("--all", action="store_true", help="every GPU")
    which.add_argument(
        "--forget", type=_allocation, metavar="ALLOCATION", help="a holder that Nomad no longer has"
    )
    options.add_state_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.forget:
        orders.give(arguments.state_dir, Forget(arguments.forget))
        print(f"Allocation {arguments.forget} no longer holds a GPU.")
        return 0
    reply = orders.give(arguments.state_dir, ResetHealth(arguments.gpu))
    return 0 if orders.show(reply) else 1


def _allocation(text: str) -> str:
    if re.fullmatch("[0-9a-f]{8}[0-9a-f-]*", text.lower()):
        return text.lower()
    raise argparse.ArgumentTypeError(
        f"{text!r} is no allocation ID; give its first eight characters or more, such as 3b3a9581"
    )
