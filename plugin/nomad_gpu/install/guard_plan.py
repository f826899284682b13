"""Works out what setting up the guard takes, and what undoes that.

Each file that is changed has its earlier self beside it, which is empty if there was none. That is
the backup, and the only record.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

from nomad_gpu import bounded
from nomad_gpu.access.guard.config import DEFAULT_FILE
from nomad_gpu.agent import folder, plugin_settings, users
from nomad_gpu.agent.config import Config
from nomad_gpu.agent.locate import Setup
from nomad_gpu.errors import Error
from nomad_gpu.install import edits, guard
from nomad_gpu.install.plan import Plan, plugin_folder
from nomad_gpu.install.steps import MakeFolder, Remove, Replace, Step
from nomad_gpu.settings import DEFAULT_STATE_DIR

DAEMON_JSON = Path("/etc/docker/daemon.json")
PODMAN_FILE = Path("/etc/containers/containers.conf.d/zz-nomad-gpu.conf")

_RESTART = "Restart Docker, if it is in use, which ends its containers: systemctl restart docker"
_LEFT_BEHIND = (
    "Containers that were made under the guard must be made again. Until none is left, the "
    f"engines need {guard.STABLE_PATH} to stop them; then remove it."
)


class _Setting(NamedTuple):
    file: Path
    get: Callable[[str], object]
    set: Callable[[str, object], str]
    value: object


def apply(setup: Setup, program: Path) -> Plan:
    choice = folder.choose(setup.config, plugin_folder(setup).entries)
    if not (choice.block and choice.block.place and choice.entry and choice.entry.kind == "ours"):
        raise Error("the plugin is not installed; run `nomad-gpu install` first")
    docker, podman = _has("dockerd") or DAEMON_JSON.exists(), _has("podman")
    if not (docker or podman):
        raise Error("neither Docker nor Podman is installed, and the guard serves only those")
    legacy = [key for key in setup.config.options if key.startswith("docker.")]
    if docker and legacy and not getattr(setup.config.plugins.get("docker"), "config", None):
        raise Error(
            f'a `plugin "docker"` block would displace the client option {legacy[0]}; move the '
            "docker.* options into such a block first"
        )
    plan, texts = Plan(), dict[Path, str]()
    for setting in _settings(setup.config, choice, docker=docker, podman=podman):
        texts[setting.file] = _edit(setting, texts.get(setting.file), setting.value)
    if _read(guard.STABLE_PATH) != (launcher := guard.launcher(program)):
        plan.steps += [*_folders(guard.STABLE_PATH), Replace(guard.STABLE_PATH, launcher, 0o755)]
    plan.steps += (step for file, text in texts.items() for step in _rewriting(file, text))
    if plan.steps:
        plan.notes += ["Drain the node first: its allocations cannot restart under the guard."]
        plan.notes += [_RESTART] * docker
    if podman:
        plan.notes.append(
            "For isolation, also set `volumes { enabled = false }` for Podman's driver."
        )
    if owner := users.stranger(program, users.by_name("root")):
        plan.notes.append(f"The user {owner} can change {program}, which the engines run as root.")
    return plan


def undo(setup: Setup) -> Plan:
    """A file that was changed since keeps those changes."""
    plan, by_file = Plan(), dict[Path, list[_Setting]]()
    choice = folder.choose(setup.config, plugin_folder(setup).entries)
    for setting in _settings(setup.config, choice, docker=True, podman=True, undoing=True):
        if _backup(setting.file).exists():
            by_file.setdefault(setting.file, []).append(setting)
    for file, settings in by_file.items():
        old, now = _read(_backup(file)), _read(file)
        ours = [one for one in settings if _holds(one, now)]
        if now == reduce(lambda text, one: _edit(one, text, one.value), ours, old):
            back = old
        else:
            back = reduce(lambda text, one: _edit(one, text, one.get(old)), ours, now)
        plan.steps += [Replace(file, back)] if back else [Remove(file)] * file.exists()
        plan.steps.append(Remove(_backup(file)))
    if plan.steps:
        plan.notes += [
            "Drain the node first: its allocations cannot restart without the guard.",
            _RESTART,
            _LEFT_BEHIND,
        ]
    return plan


def _settings(
    config: Config, choice: folder.Choice, *, docker: bool, podman: bool, undoing: bool = False
) -> Iterator[_Setting]:
    if choice.block and choice.block.place:
        own = Path(choice.block.place.file)
        yield _of_plugin(own, choice.label, "access", "guarded")
        block = config.plugins.get("docker")
        theirs = Path(block.place.file) if block and block.place else own
        if docker:
            yield _of_plugin(theirs, "docker", "allow_runtimes", list(guard.DOCKER["runtimes"]))
    if docker:
        for name, runtime in guard.DOCKER["runtimes"].items():
            yield _of_json(DAEMON_JSON, ("runtimes", name), runtime)
        default = _of_json(DAEMON_JSON, ("default-runtime",), guard.DOCKER["default-runtime"])
        # Containers outside Nomad may count on NVIDIA's being the default.
        if undoing or not _holds(default._replace(value="nvidia"), _read(DAEMON_JSON)):
            yield default
    if podman:
        yield _Setting(PODMAN_FILE, str, lambda _, text: str(text), guard.PODMAN)
    state_dir = plugin_settings.read(choice.block)[0].state_dir
    if state_dir != DEFAULT_STATE_DIR or undoing:
        yield _of_json(Path(DEFAULT_FILE), ("state_dir",), str(state_dir))


def _rewriting(file: Path, text: str) -> Iterator[Step]:
    if text != (old := _read(file)):
        yield from _folders(file)
        if not _backup(file).exists():
            yield Replace(_backup(file), old, like=file)
        yield Replace(file, text)


def _of_plugin(file: Path, label: str, key: str, value: object) -> _Setting:
    get = partial(edits.get_setting, label=label, key=key)
    return _Setting(file, get, lambda text, new: edits.set_setting(text, label, key, new), value)


def _of_json(file: Path, path: tuple[str, ...], value: object) -> _Setting:
    get = partial(edits.get_json, path=path)
    return _Setting(file, get, lambda text, new: edits.set_json(text, path, new), value)


def _holds(setting: _Setting, text: str) -> bool:
    try:
        return setting.get(text) == setting.value
    except Error as error:
        raise _by_hand(setting.file, error) from None


def _edit(setting: _Setting, text: str | None, value: object) -> str:
    try:
        return setting.set(_read(setting.file) if text is None else text, value)
    except Error as error:
        raise _by_hand(setting.file, error) from None


def _by_hand(file: Path, why: object) -> Error:
    return Error(
        f"{file} cannot be edited: {why}. Nothing was changed; correct it, or follow "
        "`nomad-gpu install --guard` by hand"
    )


def _read(file: Path) -> str:
    try:
        return bounded.read(file).decode()
    except FileNotFoundError:
        return ""
    except (OSError, UnicodeError) as error:
        raise _by_hand(file, getattr(error, "strerror", "it is not UTF-8")) from None


def _backup(file: Path) -> Path:
    return Path(f"{file}.before-nomad-gpu")


def _folders(file: Path) -> Iterable[Step]:
    return [MakeFolder(one) for one in reversed(file.parents) if not one.exists()]


def _has(program: str) -> bool:
    return bool(shutil.which(program, path=f"{os.environ.get('PATH')}:/usr/sbin:/usr/bin"))
