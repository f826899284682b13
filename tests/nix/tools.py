"""Nix and the linters, from the machine or else from the cache."""

import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

from tests.nix.project import ROOT
from tests.support import conda
from tests.support.prerequisites import need

_LINTERS = {"actionlint": "1.7.12", "deadnix": "1.3.1", "shellcheck": "0.11.0", "statix": "0.5.8"}
_NO_STORE = ("--store", "dummy://", "--readonly-mode", "--option", "substituters", "")


def run(*command, **options):
    """The output of a command that is expected to succeed."""
    result = _attempt(command, **options)
    assert not result.returncode, result.stdout + result.stderr
    return result.stdout


def ci_script(name):
    """The output of a script that finds a prerequisite."""
    result = _attempt([ROOT / "ci" / name])
    need(not result.returncode, f"ci/{name} to work: {result.stderr[-500:]}")
    return result.stdout.strip()


@cache
def nix_directory():
    return Path(ci_script("get-nix"))


def instantiate(*arguments):
    return run(nix_directory() / "nix-instantiate", *_NO_STORE, *arguments)


def evaluate(expression, argument=None):
    """The value of an expression, which may use `argument`. Its paths start at the root."""
    function = f"{{ json }}: let argument = builtins.fromJSON json; in {expression}"
    options = ("--eval", "--strict", "--json", "--argstr", "json", json.dumps(argument))
    return json.loads(instantiate(*options, "--expr", function))


def call(file, argument):
    return evaluate(f"import ./{file.relative_to(ROOT)} argument", argument)


def linter(name):
    return shutil.which(name) or conda.program(name, "linters", _LINTERS)


def _attempt(command, cwd=ROOT, **options):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False, **options)
