"""`nomad-gpu`: finds the subcommand, and turns its failures into one line and a status."""

import argparse
import inspect
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

import nomad_gpu
from nomad_gpu.errors import Error


class _Subcommand(NamedTuple):
    """`module` is in this package, and is imported only when the subcommand is chosen.

    It has `configure(parser)` and `run(arguments)`, and its docstring is the --help text. A module
    with several subcommands has such a pair of functions for each, in its table `SUBCOMMANDS`.
    """

    module: str
    summary: str
    failure: int | None = None  # the status of all its own failures, if 1 and 2 would be mistaken


_GROUPS = {
    "jobs": {
        "run": _Subcommand("run", "run a command on the cluster's GPUs", failure=125),
        "status": _Subcommand("status", "show the cluster's GPUs, their holders and waiting jobs"),
        "why": _Subcommand("why", "say why a job gets no GPU"),
        "rescue": _Subcommand("rescue", "keep moving allocations off failed GPUs"),
        "unconfined": _Subcommand("unconfined", "in a raw_exec task, run a command with every GPU"),
    },
    "this node": {
        "list": _Subcommand("list_gpus", "show each GPU's health, load and allocations"),
        "topology": _Subcommand("topology", "show the links between GPUs, and their islands"),
        "cordon": _Subcommand("control", "take one GPU out of service"),
        "uncordon": _Subcommand("control", "undo a cordon"),
        "release": _Subcommand("control", "take all GPUs out of service and close the driver"),
        "resume": _Subcommand("control", "undo a release"),
        "reset-health": _Subcommand("control", "return a repaired GPU to service"),
    },
    "set-up": {
        "install": _Subcommand("install", "put the plugin where the Nomad agent loads it"),
        "doctor": _Subcommand("doctor", "find out why Nomad shows no GPU, and how to fix it"),
    },
    "simulator": {
        "demo": _Subcommand("demo", "run a GPU job on a throw-away Nomad"),
        "sim": _Subcommand("sim", "run any command on a simulated GPU machine"),
        "record": _Subcommand("record", "write this machine as a simulator profile"),
    },
}
COMMANDS = {name: command for group in _GROUPS.values() for name, command in group.items()}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    chosen = next((word for word in words if word in COMMANDS), None)
    failure = COMMANDS[chosen].failure if chosen else None
    try:
        arguments = _parser(chosen).parse_args(words)
    except SystemExit as leaving:  # after a usage error, or after --help with status 0
        sys.exit(leaving.code and (failure or leaving.code))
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
        # Python flushes stdout once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError) as error:
        if arguments.debug:
            raise
        print(f"nomad-gpu: {error}", file=sys.stderr)
        return failure or 1
    return status


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """Knows every subcommand by name, but the arguments of the chosen one only."""
    unwrapped = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="nomad-gpu", description=nomad_gpu.__doc__, epilog=_menu(), formatter_class=unwrapped
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {nomad_gpu.__version__}")
    parser.add_argument("--debug", action="store_true", help="show logs and tracebacks")
    subparsers = parser.add_subparsers(
        required=True, metavar="COMMAND", help="one of those below; each has its own --help"
    )
    for name in COMMANDS:
        subparser = subparsers.add_parser(name, formatter_class=unwrapped)
        if name == chosen:
            _load(name, subparser)
    return parser


def _menu() -> str:
    """The subcommands under their groups' titles, which argparse cannot print by itself."""
    width = max(map(len, COMMANDS))
    lines = []
    for title, group in _GROUPS.items():
        summaries = (f"  {name:{width}}  {command.summary}" for name, command in group.items())
        lines += [f"{title}:", *summaries, ""]
    return "\n".join(lines)


def _load(name: str, parser: argparse.ArgumentParser) -> None:
    module = import_module(f"nomad_gpu.cli.{COMMANDS[name].module}")
    if hasattr(module, "SUBCOMMANDS"):
        configure, run = module.SUBCOMMANDS[name]
        parser.description = inspect.getdoc(run)
    else:
        configure, run = module.configure, module.run
        parser.description = module.__doc__
    parser.set_defaults(run=run)
    configure(parser)
