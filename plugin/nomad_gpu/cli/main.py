"""`nomad-gpu`: finds the subcommand, and turns its failures into one line and status 1."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import nomad_gpu
from nomad_gpu.errors import Error

# Each has a module with `configure(parser)` and `run(arguments)`, imported only when chosen.
COMMANDS = {
    "demo": "run a GPU job on a throw-away Nomad",
    "sim": "run any command on a simulated GPU machine",
    "record": "write this machine as a simulator profile",
    "install": "put the plugin where the Nomad agent loads it",
    "doctor": "find out why Nomad shows no GPU, and how to mend it",
    "list": "show each GPU's health, load and allocations",
    "topology": "show the links between GPUs, and their islands",
    "release": "withdraw the GPUs and close the driver",
    "resume": "undo a release",
    "reset-health": "return a mended GPU to service",
    "cordon": "take one GPU out of service",
    "uncordon": "undo a cordon",
    "status": "show the cluster's GPUs, their holders and the jobs that wait",
    "why": "say why a job gets no GPU",
    "rescue": "keep moving allocations off failed GPUs",
}
_MODULES = {"list": "list_gpus"}  # where the name would hide a builtin


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser(next((word for word in words if word in COMMANDS), None)).parse_args(words)
    logging.basicConfig(level=logging.DEBUG if arguments.debug else logging.CRITICAL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a GPU's name may not suit the locale
    # So that `kill` cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError) as error:
        if arguments.debug:
            raise
        print(f"nomad-gpu: {error}", file=sys.stderr)
        return 1
    return status


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nomad-gpu", description=nomad_gpu.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {nomad_gpu.__version__}")
    parser.add_argument("--debug", action="store_true", help="show logs and tracebacks")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == chosen:
            module = import_module(f"nomad_gpu.cli.{_MODULES.get(name, name.replace('-', '_'))}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.configure(command)
    return parser
