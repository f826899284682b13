"""Withdraw the GPUs from Nomad and close the driver, while the agent keeps running.

When this returns, the plugin no longer blocks rmmod, a GPU reset or VFIO pass-through.
Tasks that are running keep their GPUs, so drain the node first. To reset a GPU:

  nomad-gpu release && nvidia-smi --gpu-reset -i UUID && nomad-gpu resume
"""

import argparse
import time

from nomad_gpu import durations
from nomad_gpu.cli import options, orders
from nomad_gpu.node.client import ReleaseDriver


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for",
        dest="seconds",
        type=_duration,
        metavar="DURATION",
        help="resume by itself after this long, such as 10m",
    )
    options.add_state_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    status = orders.give(arguments.state_dir, ReleaseDriver(arguments.seconds)).status
    if status.mode == "disabled":
        print("The plugin is disabled, and has not opened the driver.")
        return 0
    until = status.release.until
    when = time.strftime("%Y-%m-%d %H:%M:%S, ", time.localtime(until)) if until else ""
    print(
        f"The driver is closed. The GPUs are withdrawn until {when}`nomad-gpu resume` or a reboot."
    )
    return 0


def _duration(text: str) -> float:
    try:
        return durations.parse(text)
    except ValueError as problem:
        raise argparse.ArgumentTypeError(f"{text!r} {problem}; a correct example: 10m") from None
