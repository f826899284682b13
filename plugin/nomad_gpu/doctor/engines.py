"""Looks at Docker and Podman as Nomad's drivers would use them, and at the guard's settings."""

import os
import re
import shlex
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from nomad_gpu.access.guard import config as guard_config
from nomad_gpu.agent.api import Api
from nomad_gpu.agent.config import Block, Config, Place
from nomad_gpu.errors import Error
from nomad_gpu.install.guard import GUARD

_DOCKER_SOCKET = "unix:///var/run/docker.sock"
_CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))
_CDI_NAME = re.compile(r"""name["']?\s*:\s*["']?((?:GPU|MIG)-[\w/-]+)""")  # in JSON or YAML


class Docker(Struct, frozen=True):
    endpoint: str
    nvidia_runtime: str
    allow_runtimes: tuple[str, ...]
    place: Place | None = None  # of allow_runtimes, or of the block that lacks it
    trouble: str | None = None
    default_runtime: str = ""
    runtimes: tuple[str, ...] = ()
    guarded: tuple[str, ...] = ()  # the runtimes that are the guard
    missing: tuple[str, ...] = ()  # the guard's paths that lead nowhere
    nvidia_path: str = ""  # of nvidia_runtime


class Engines(Struct, frozen=True):
    docker: Docker | None  # None if it is not in use
    podman_guarded: bool | None
    guard_file: str
    guard_problem: str | None
    guard_state_dir: Path
    cdi_uuids: frozenset[str] | None  # None unless NVIDIA's runtime knows no others


def look(config: Config, environment: dict[str, str] | None, seconds: float) -> Engines:
    guard = guard_config.load()
    uses_podman = any("podman" in label for label in config.plugins)
    docker = _docker(config, environment, seconds) if _allowed(config, "docker") else None
    problem, nvidia = guard.problem, [docker.nvidia_path if docker else ""]
    try:
        nvidia.append(guard.nvidia_runtime() or "")
    except Error as error:
        problem = problem or str(error).partition("; ")[0]
    return Engines(
        docker=docker,
        podman_guarded=_podman_guarded() if uses_podman and _allowed(config, "podman") else None,
        guard_file=guard_config.path(),
        guard_problem=problem,
        guard_state_dir=Path(guard.state_dir),
        cdi_uuids=_cdi_uuids() if any(path.endswith(".cdi") for path in nvidia) else None,
    )


def docker_settings(config: Config) -> dict[str, Any]:
    """A `plugin` block with settings displaces all of the older client options."""
    keys = ("endpoint", "nvidia_runtime")
    written = config.plugins.get("docker", Block()).config or {
        key: config.options[f"docker.{key}"] for key in keys if f"docker.{key}" in config.options
    }
    defaults = {"endpoint": "", "nvidia_runtime": "nvidia", "allow_runtimes": ["runc", "nvidia"]}
    return {
        key: written[key] if isinstance(written.get(key), type(default)) else default
        for key, default in defaults.items()
    }


def _allowed(config: Config, driver: str) -> bool:
    def listed(*keys: str) -> set[str]:
        text = ",".join(str(config.options.get(f"driver.{key}", "")) for key in keys)
        return set(map(str.strip, text.split(","))) - {""}

    allowed, denied = listed("allowlist", "whitelist"), listed("denylist", "blacklist")
    return driver not in denied and (not allowed or driver in allowed)


def _docker(config: Config, environment: dict[str, str] | None, seconds: float) -> Docker | None:
    settings, block = docker_settings(config), config.plugins.get("docker", Block())
    variables = os.environ if environment is None else environment
    endpoint = settings["endpoint"] or variables.get("DOCKER_HOST") or _DOCKER_SOCKET
    api = Api(endpoint.replace("tcp://", "http://", 1), {}, seconds)
    known = (
        str(api),
        settings["nvidia_runtime"],
        tuple(map(str, settings["allow_runtimes"])),
        block.places.get("allow_runtimes") or block.place,
    )
    try:
        info = api.get("/info")
        paths = {name: one.get("path") or "" for name, one in info["Runtimes"].items()}
        default = info["DefaultRuntime"]
    except Error as error:
        absent = str(error) == "no such file or directory"
        return None if absent else Docker(*known, trouble=str(error))
    except (AttributeError, KeyError, TypeError):
        return Docker(*known, trouble="the answer is not Docker's")
    guards = {name: path for name, path in paths.items() if _is_guard(path)}
    needed = {one for path in guards.values() for one in (path, *_launched_by(path))}
    gone = {path for path in needed if "/" in path and not os.access(path, os.X_OK)}
    nvidia = paths.get(settings["nvidia_runtime"], "")
    return Docker(*known, None, default, tuple(paths), tuple(guards), tuple(sorted(gone)), nvidia)


def _cdi_uuids() -> frozenset[str] | None:
    files = (file for folder in _CDI_FOLDERS for file in folder.glob("*"))
    try:
        texts = [f.read_text(errors="replace") for f in files if f.suffix in (".json", ".yaml")]
    except OSError:
        return None
    return frozenset(_CDI_NAME.findall("\n".join(texts)))


def _launched_by(path: str) -> list[str]:
    """The guard that a launcher names, if this is one."""
    with suppress(OSError, ValueError), Path(path).open(errors="replace") as file:
        if line := re.search("(?m)^guard=(.*)", file.read(4096)):
            return shlex.split(line[1])[:1]
    return []


def _podman_guarded() -> bool:
    named = os.environ.get("CONTAINERS_CONF")
    system = Path("/etc/containers/containers.conf")
    layers = [
        Path("/usr/share/containers/containers.conf"),
        system,
        *sorted(Path(f"{system}.d").glob("*.conf")),
    ]
    runtime = ""
    runtimes: dict[str, list[str]] = {}
    for file in [Path(named)] if named else layers:
        with suppress(OSError, ValueError, AttributeError, TypeError):
            engine = tomllib.loads(file.read_text()).get("engine", {})
            runtimes |= {name: list(paths) for name, paths in engine.get("runtimes", {}).items()}
            runtime = str(engine.get("runtime", runtime))
    paths = map(str, runtimes.get(runtime, [runtime]))
    return _is_guard(next((path for path in paths if os.access(path, os.X_OK)), ""))


def _is_guard(path: str) -> bool:
    return bool(path) and GUARD in (Path(path).name, Path(os.path.realpath(path)).name)
