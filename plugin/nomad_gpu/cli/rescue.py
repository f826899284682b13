"""Keep running, and move batch and service allocations off GPUs whose fault is fatal to them.

It stops each such allocation, and Nomad places a new one. It reaches Nomad as the nomad command
does. The token needs to read nodes, and read-job and alloc-lifecycle in every namespace.

It also moves an allocation that waits on its node for a GPU, if another node surely has room.

A job, group or task opts out with: meta { nomad_gpu_rescue = "false" }
"""

import argparse
import json
import os
import time

import msgspec

from nomad_gpu.api.nomad import NomadClient
from nomad_gpu.cli import options
from nomad_gpu.cluster.rescue import RescueOptions, Rescuer
from nomad_gpu.cluster.rescue_events import RescueEvent
from nomad_gpu.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only say what would be moved")
    parser.add_argument(
        "--once", action="store_true", help="deal with the present faults, and exit"
    )
    parser.add_argument(
        "--rate", type=_count, default=10, metavar="N", help="moves in a minute (default: 10)"
    )
    parser.add_argument(
        "--max-failed",
        type=_count,
        metavar="N",
        help="pause if more GPUs fail at once (default: a tenth of all, from 2 to 16)",
    )
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    def print_event(event: RescueEvent) -> None:
        moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        line = f"{moment} {printable(event.message)}"
        if arguments.json:
            line = json.dumps({"time": moment} | msgspec.to_builtins(event))
        print(line, flush=True)

    rescue_options = RescueOptions(arguments.rate, arguments.max_failed, arguments.dry_run)
    rescuer = Rescuer(NomadClient(os.environ), rescue_options, print_event)
    if arguments.once:
        return 0 if rescuer.run_once() else 1
    return rescuer.run_forever()


def _count(text: str) -> int:
    if text.isascii() and text.isdecimal() and len(text) < 7 and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999")
