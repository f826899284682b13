"""Looks after the file that nixpkgs' CDI generator writes. cdi.nix has the units that run this.

The generator writes into its own runtime directory, and only a complete file is moved to /run/cdi.
A file stays there until it is replaced or has become wrong: a container that cannot start is
better than one with another task's GPU.

It runs twice a minute, so it uses only the standard library.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

GENERATOR = "nvidia-container-toolkit-cdi-generator.service"

_CDI = Path("/run/cdi")
_RECORD = ".nomad-gpu"  # the engines read only *.json and *.yaml
_DRIVER = Path("/proc/driver/nvidia")
_MOST_BYTES = 2**20  # of any file that is read. /proc/sys refuses a read of 4 MiB


class Source(NamedTuple):
    """What a CDI file is made from."""

    generator: str
    inventory: str  # a digest of the plugin's, which changes with the GPUs and the MIG devices
    driver: list[str]
    minors: dict[str, str]  # by each GPU's PCI address


def prepare(options: argparse.Namespace) -> None:
    """Comes before the generator, and exits with 1 if that must not run."""
    source = _source(options)
    _withdraw_if_wrong(source)
    if _is_unloaded(options):
        sys.exit("NVIDIA's kernel module is not loaded, and the generator would load it")
    Path(os.environ["RUNTIME_DIRECTORY"], _RECORD).write_text(json.dumps({"source": source}))


def publish(options: argparse.Namespace) -> None:
    """Comes after the generator, if that has succeeded."""
    aside = Path(os.environ["RUNTIME_DIRECTORY"])
    source, _ = _read_record(aside)
    if not (files := sorted(aside.glob("*.json"))):
        sys.exit(f"the generator wrote no CDI file into {aside}")
    if fault := _fault(files, source, _source(options)):
        sys.exit(f"the new CDI file is not used: {fault}")
    record = {"source": source, "files": [file.name for file in files]}
    (aside / _RECORD).write_text(json.dumps(record))
    _CDI.mkdir(exist_ok=True)
    for file in (*files, aside / _RECORD):
        file.replace(_CDI / file.name)


def keep(options: argparse.Namespace) -> None:
    """Runs the generator if it has stopped or failed, or if its file is gone or out of date."""
    source = _source(options)
    _withdraw_if_wrong(source)
    if source == _read_record(_CDI)[0] and _systemctl("is-active"):
        return
    # The generator opens the driver, which would stand in the way of `rmmod`.
    while not _is_released(options.state_dir) and not _is_unloaded(options):
        # Unlike a restart, neither a reload nor a start ends the units that require the generator.
        succeeded = _systemctl("reload-or-restart")
        before, source = source, _source(options)
        if not succeeded:
            _withdraw_if_wrong(source)
            _withdraw_if_mig_may_differ(source)
        if source != before:  # systemd does not watch the inventory while this runs
            continue
        if not succeeded:
            sys.exit(f"the generator has failed; see `journalctl -u {GENERATOR}`")
        return


def _withdraw_if_wrong(now: Source) -> None:
    made_from, files = _read_record(_CDI)
    if made_from and (fault := _fault(files, made_from, now)):
        _withdraw(fault)


def _withdraw_if_mig_may_differ(now: Source) -> None:
    """A MIG device that is made again can have its old UUID and another's device nodes."""
    made_from, files = _read_record(_CDI)
    changed = made_from and made_from.inventory != now.inventory
    if changed and any('"MIG-' in _read(file) for file in files):
        _withdraw("the MIG devices may have changed")


def _withdraw(why: str) -> None:
    print(f"removing the CDI file: {why}", file=sys.stderr)
    for file in (*_read_record(_CDI)[1], _CDI / _RECORD):
        file.unlink(missing_ok=True)


def _fault(files: list[Path], made_from: Source | None, now: Source) -> str | None:
    """Why containers must not be given these files.

    A GPU that is new or has gone is no reason, since the others' entries are still right.
    """
    for fact in made_from.driver if made_from else ():
        if fact not in now.driver:
            return f"it was written for {fact}"
    for address, minor in made_from.minors.items() if made_from else ():
        either_is_in_use = address in now.minors or minor in now.minors.values()
        if either_is_in_use and now.minors.get(address) != minor:
            return f"it was written for {address} as /dev/nvidia{minor}"
    for file in files:
        try:
            missing = [path for path in _host_paths(_json(file)) if not Path(path).exists()]
        except (AttributeError, KeyError, TypeError):
            return f"{file} is missing or damaged"
        if missing:
            return f"it needs {missing[0]}, which is gone"
    return None


def _host_paths(spec: Any) -> list[str]:
    all_edits = [part.get("containerEdits", {}) for part in (spec, *spec["devices"])]
    mounts = [mount["hostPath"] for edits in all_edits for mount in edits.get("mounts", ())]
    return mounts + [hook["path"] for edits in all_edits for hook in edits.get("hooks", ())]


def _source(options: argparse.Namespace) -> Source:
    inventory = hashlib.sha256(_read(options.state_dir / "inventory.json").encode())
    return Source(options.generator, inventory.hexdigest(), _driver_facts(), _minors())


def _driver_facts() -> list[str]:
    """The version and numbers that a CDI file repeats. Reading them does not open the driver."""
    versions = re.findall(r"\b\d{3,}\.[\d.]+", _read(_DRIVER / "version"))
    majors = re.findall(
        r"(\d+) (nvidia-uvm|nvidia-caps)$", _read(Path("/proc/devices")), re.MULTILINE
    )
    return [
        *(f"driver {version}" for version in versions[:1]),
        *(f"{name} with major number {major}" for major, name in majors),
    ]


def _minors() -> dict[str, str]:
    return {
        file.parent.name: minor
        for file in _DRIVER.glob("gpus/*/information")
        for minor in re.findall(r"^Device Minor:\s*(\d+)", _read(file), re.MULTILINE)
    }


def _is_unloaded(options: argparse.Namespace) -> bool:
    return options.needs_module and not (_DRIVER / "version").exists()


def _is_released(state_dir: Path) -> bool:
    """Whether `nomad-gpu release` is in force, as `released` in node/store.py tells it."""
    stored = _json(state_dir / "release.json")
    if stored.get("boot_id") != _read(Path("/proc/sys/kernel/random/boot_id")).strip():
        return False
    match stored.get("data"):
        case {"active": True, "until": None | int() | float() as until}:
            return until is None or until > time.time()
    return False


def _read_record(directory: Path) -> tuple[Source | None, list[Path]]:
    """What the CDI files in this directory were made from, and which they are."""
    if not (record := _json(directory / _RECORD)):
        return None, []
    return Source(*record["source"]), [directory / name for name in record.get("files", ())]


def _systemctl(verb: str) -> bool:
    return not subprocess.run(["systemctl", "--quiet", verb, GENERATOR], check=False).returncode


def _json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one."""
    try:
        value = json.loads(_read(path))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _read(path: Path) -> str:
    """This runs as root, and the agent's user can put a link or a pipe into state_dir."""
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return (file.read(_MOST_BYTES) or b"").decode(errors="replace")
    except OSError:
        return ""


if __name__ == "__main__":
    steps = {step.__name__: step for step in (prepare, publish, keep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--state-dir", type=Path, required=True, help="the plugin's")
    parser.add_argument("--generator", required=True, help="the generator's command")
    parser.add_argument("--needs-module", action="store_true", help="the driver is NixOS's own")
    parser.add_argument("step", choices=steps)
    arguments = parser.parse_args()
    steps[arguments.step](arguments)
