"""Looks at NVIDIA's container toolkit: its config.toml, and the CDI files that it would use."""

import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from nomad_gpu import files
from nomad_gpu.doctor.facts.paths import is_absent
from nomad_gpu.files import Stamp, explain
from nomad_gpu.node.cdi_report import TOOLKIT_CONFIG, stamp

CONFIG = TOOLKIT_CONFIG
ACCEPTS_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"

_UNUSABLE = (OSError, ValueError, RecursionError, msgspec.ValidationError, yaml.YAMLError)


class _Cdi(Struct, rename="kebab"):
    default_kind: str = "nvidia.com/gpu"
    spec_dirs: tuple[str, ...] = ("/etc/cdi", "/var/run/cdi")


class _Modes(Struct):
    cdi: _Cdi = msgspec.field(default_factory=_Cdi)


class _Runtime(Struct):
    mode: str = "auto"
    modes: _Modes = msgspec.field(default_factory=_Modes)


class _HookConfig(Struct, rename="kebab"):
    skip_mode_detection: bool = False


class _Config(Struct, rename="kebab"):
    """The part of config.toml that matters here, with the toolkit's defaults."""

    nvidia_container_runtime_hook: _HookConfig = msgspec.field(default_factory=_HookConfig)
    accept_nvidia_visible_devices_envvar_when_unprivileged: bool = True
    nvidia_container_runtime: _Runtime = msgspec.field(default_factory=_Runtime)


class _Node(Struct, rename="camel"):
    path: str
    host_path: str = ""
    major: int = 0  # without it, the runtime takes the numbers from the host's node


class _Hook(Struct):
    path: str


class _Mount(Struct, rename="camel"):
    host_path: str


class _Edits(Struct, rename="camel"):
    device_nodes: list[_Node] | None = None
    mounts: list[_Mount] | None = None
    hooks: list[_Hook] | None = None


class _Device(Struct, rename="camel"):
    name: str | int
    container_edits: _Edits = msgspec.field(default_factory=_Edits)


class _Spec(Struct, rename="camel"):
    """The part of a CDI file that matters here."""

    kind: str
    devices: list[_Device]
    container_edits: _Edits = msgspec.field(default_factory=_Edits)


class CdiDevice(Struct, frozen=True):
    """One named device in a CDI file."""

    file: str
    nodes: tuple[str, ...]
    libcuda: str | None  # its path on the host
    missing_files: tuple[str, ...]  # those that it needs, and that do not exist
    duplicate_in: str | None = None  # a file beside it with the same device, which voids both


class ToolkitFacts(Struct, frozen=True):
    config_problem: str | None  # why config.toml cannot be read
    accepts_variable: bool = True  # the toolkit acts on NVIDIA_VISIBLE_DEVICES
    mode: str = "auto"
    cdi_devices: dict[str, CdiDevice] = {}  # by name
    unreadable_cdi_files: tuple[str, ...] = ()
    hook_works: bool = True  # the OCI hook refuses CDI mode (assertModeIsLegacy in hook_config.go)
    sources: dict[str, Stamp] = {}  # the paths that `cdi_devices` rests on, before they were read


def gather(config_file: Path = CONFIG) -> ToolkitFacts:
    try:
        config = msgspec.convert(tomllib.loads(files.read(config_file).decode()), _Config)
    except FileNotFoundError:
        config = _Config()
    except _UNUSABLE as error:
        return ToolkitFacts(
            explain(error) if isinstance(error, OSError | ValueError) else str(error)
        )
    runtime, hook = config.nvidia_container_runtime, config.nvidia_container_runtime_hook
    devices, unreadable, sources = dict[str, CdiDevice](), [], {}
    for directory in map(Path, runtime.modes.cdi.spec_dirs):  # a later directory wins
        in_directory: dict[str, CdiDevice] = {}
        sources[str(directory)] = stamp(directory)
        for file in sorted(
            path for path in directory.glob("*") if path.suffix in (".json", ".yaml")
        ):
            sources[str(file)] = stamp(file)
            try:
                for name, device in _read_cdi_file(file, runtime.modes.cdi.default_kind):
                    earlier = in_directory[name].file if name in in_directory else None
                    in_directory[name] = msgspec.structs.replace(device, duplicate_in=earlier)
            except _UNUSABLE:
                unreadable.append(str(file))
        devices |= in_directory
    # An upgrade of the driver removes all of its libraries, so one stands for the rest.
    sources |= {each.libcuda: stamp(each.libcuda) for each in devices.values() if each.libcuda}
    sources |= {path: None for device in devices.values() for path in device.missing_files}
    return ToolkitFacts(
        config_problem=None,
        accepts_variable=config.accept_nvidia_visible_devices_envvar_when_unprivileged,
        mode=runtime.mode,
        cdi_devices=devices,
        unreadable_cdi_files=tuple(unreadable),
        hook_works=runtime.mode != "cdi" or hook.skip_mode_detection,
        sources=sources,
    )


def _read_cdi_file(file: Path, kind: str) -> Iterator[tuple[str, CdiDevice]]:
    """The file's devices with their names, if it is of this kind, such as nvidia.com/gpu."""
    content = files.read(file)
    document: Any = json.loads(content) if file.suffix == ".json" else yaml.safe_load(content)
    spec = msgspec.convert(document, _Spec)
    for device in spec.devices if spec.kind == kind else ():
        all_edits = spec.container_edits, device.container_edits
        mounts = [mount.host_path for edits in all_edits for mount in edits.mounts or ()]
        needed = (path for edits in all_edits for path in _needed_files(edits))
        cdi_device = CdiDevice(
            file=str(file),
            nodes=tuple(node.path for node in device.container_edits.device_nodes or ()),
            libcuda=next((path for path in mounts if "libcuda" in path), None),
            missing_files=tuple(filter(is_absent, needed)),
        )
        yield str(device.name), cdi_device


def _needed_files(edits: _Edits) -> Iterator[str]:
    """The host's files without which a container with these edits does not start."""
    yield from (mount.host_path for mount in edits.mounts or ())
    yield from (hook.path for hook in edits.hooks or ())
    yield from (node.host_path or node.path for node in edits.device_nodes or () if not node.major)
