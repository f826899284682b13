"""What `install` and `doctor` share: how the agent is named, and how its files' names are shown."""

import argparse
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

_WIDEST = 100


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        "-config",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="a config file or folder of the agent; repeat it as for `nomad agent` (default: that "
        "of the running agent, of nomad.service, or /etc/nomad.d)",
    )
    parser.add_argument("--user", help="the agent's user (default: found like its config)")


def program() -> str:
    """How to call `nomad-gpu` again: a virtual environment is seldom on PATH."""
    own, found = Path(sys.argv[0]).absolute(), shutil.which("nomad-gpu")
    return "nomad-gpu" if found and Path(found).resolve() == own.resolve() else str(own)


def command(name: str, arguments: argparse.Namespace) -> str:
    """A command line for the same agent."""
    words = [program(), name]
    for path in arguments.config:
        words += ["--config", str(path.absolute())]
    return shlex.join(words + (["--user", arguments.user] if arguments.user else []))


def printable(text: str) -> str:
    """Names come from files and drivers, and must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def lines(text: str, indent: int = 0) -> list[str]:
    """Wrapped to the terminal. A path stays whole, so that it can be copied."""
    width = max(min(shutil.get_terminal_size().columns, _WIDEST) - indent, 20)
    return textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
