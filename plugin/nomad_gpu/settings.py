"""The plugin's settings, each declared once.

The parser here, the schema that Nomad gets and the NixOS options all come from these declarations.
After changing one, run `python nix/write_settings.py`. Every launch of the plugin imports this
module, so it defers its slow imports.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nomad_gpu import durations
from nomad_gpu.errors import Error
from nomad_gpu.gpu import selectors

DEFAULT_STATE_DIR = Path("/var/lib/nomad-gpu")
_MAX_NAME_LENGTH = 128
_XID_RANGE = (1, 999)


class Declaration(NamedTuple):
    """One setting. Its default and its example are as a user would write them."""

    type: str  # as HCL names it
    default: object
    description: str  # in Markdown
    example: object
    # Gives the value for `Settings`. Its ValueError completes "key = value ...".
    convert: Callable[[Any], object] = lambda value: value
    choices: tuple[str, ...] = ()  # if there are any, no other value is allowed
    range: tuple[int, int] | None = None  # the least and greatest, of a number or a list's entries


def _setting(type_: str, default: object, description: str, **details: Any) -> Any:
    """A field of `Settings`. `details` are the other fields of its `Declaration`."""
    declaration = Declaration(type_, default, description, **details)
    return field(default=declaration.convert(default), metadata={"declaration": declaration})


def _choice(*choices: str, description: str) -> Any:
    """A setting that is one of these words. The first is its default."""
    return _setting("string", choices[0], description, example=choices[-1], choices=choices)


def _gpu_ids(entries: list[str]) -> tuple[str, ...]:
    parsed = []
    for entry in entries:
        if not (selector := selectors.parse(entry)):
            raise ValueError(f"has {_show(entry)}, which is no UUID, UUID prefix or PCI address")
        parsed.append(selector)
    return tuple(parsed)


def _ignored_ids(entries: list[str]) -> tuple[str, ...]:
    """As `_gpu_ids`, but allows placeholders, such as "uuid1" in the sample of HashiCorp's plugin.

    A placeholder is kept in quotes, so that it matches no GPU and the plugin warns of it. An entry
    that looks meant for a real GPU is refused if it is malformed.
    """
    real = re.compile(r"\s*(gpu|mig|all\b|\d)|.*([:,*]|[0-9a-f]{8})", re.IGNORECASE | re.DOTALL)
    return tuple(_gpu_ids([entry])[0] if real.match(entry) else _show(entry) for entry in entries)


def _gpu_ids_or_all(entries: list[str]) -> tuple[str, ...]:
    if "all" not in (entry.strip().lower() for entry in entries):
        return _gpu_ids(entries)
    if len(entries) > 1:
        raise ValueError('has "all" beside other entries')
    return ("all",)


def _codes(entries: list[str], *, ignoring: bool = False) -> frozenset[str]:
    for entry in entries:
        # These are slow to import, and most configs have no entry.
        from difflib import get_close_matches

        from nomad_gpu.health import reasons

        if ignoring and not reasons.handling(entry).ignorable:
            raise ValueError(
                f"has {_show(entry)}, which keeps a GPU from being booked twice, or follows "
                "from an operator's command"
            )
        if entry not in reasons.TABLE:
            near = get_close_matches(entry.lower(), reasons.TABLE, 1)
            hint = f" (the nearest is {_show(near[0])})" if near else ""
            raise ValueError(f"has {_show(entry)}, which is no reason's code{hint}")
    return frozenset(entries)


def _whole_number(value: Any, least: int, most: int, subject: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", str(value)) or not least <= int(value) <= most:
        raise ValueError(f"{subject} not a whole number from {least} to {most}")
    return int(value)


def _path(text: str) -> Path:
    if not text.startswith("/") or "\0" in text:
        raise ValueError("is not an absolute path")
    return Path(text)


def _optional_path(text: str) -> Path | None:
    return _path(text) if text else None


def _device_type(text: str) -> str:
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_.-]*", text):
        raise ValueError("is not a word of letters, digits, dots, dashes and underscores")
    return text


def _group_name(text: str) -> str:
    if (
        len(text) > _MAX_NAME_LENGTH
        or not text.isprintable()
        or "|" in text
        or text != text.strip()
    ):
        raise ValueError(
            f'is not a name of up to {_MAX_NAME_LENGTH} printable characters, with no "|" and no '
            "space at either end"
        )
    return text


def _address(text: str) -> tuple[str, int] | None:
    if not text:
        return None
    match = re.fullmatch(r"(?:\[([0-9A-Za-z:.%]+)\]|([0-9A-Za-z.-]*)):([0-9]+)", text)
    if not match:
        raise ValueError("is not host:port")
    return match[1] or match[2], _whole_number(match[3], 1, 65535, "has a port that is")


@dataclass(frozen=True)
class Settings:
    # fmt: off
    enabled: bool = _setting(
        "bool", True, "Whether to look for GPUs. When false, NVML is never loaded.", example=False
    )
    ignored_gpu_ids: tuple[str, ...] = _setting(
        "list(string)", [],
        "GPUs to leave alone, by UUID, UUID prefix or PCI address. A GPU covers its MIG devices.",
        example=["GPU-fef8089b", "0000:3b:00.0"], convert=_ignored_ids,
    )
    fingerprint_period: float = _setting(
        "string", "1m",
        "How often to look for added or changed GPUs, as a Go duration. Health does not wait "
        "for it.",
        example="30s", convert=durations.parse,
    )
    nvml_library: Path | None = _setting(
        "string", "",
        "Path of `libnvidia-ml.so.1`. When empty, the plugin finds the system's driver.",
        example="/usr/lib/libnvidia-ml.so.1", convert=_optional_path,
    )
    state_dir: Path = _setting(
        "string", str(DEFAULT_STATE_DIR),
        "Directory for the control socket, remembered faults and grants. With another than the "
        "default, `nomad-gpu` needs `--state-dir`.",
        example="/srv/nomad-gpu", convert=_path,
    )
    access: str = _choice(
        "auto", "toolkit", "guarded",
        description='How a container gets its GPUs. `"auto"` works with the guard and without it. '
        '`"toolkit"` does without the guard, and isolates nothing. `"guarded"` works only with '
        "the guard, and lets a Docker job name the runtime `nomad-gpu`.",
    )
    cuda_visible_devices: bool | None = _setting(
        "bool", None,
        "Whether to set `CUDA_VISIBLE_DEVICES` to the UUIDs of every task's GPUs. When unset, each "
        "task gets what suits its driver.",
        example=True,
    )
    confine_raw_exec: bool = _setting(
        "bool", True,
        "Whether a `raw_exec` task may open only the GPUs that it reserved. That takes an agent "
        "that is root, on cgroup v2.",
        example=False,
    )
    fatal_xids: frozenset[int] = _setting(
        "list(number)", [],
        "Xid errors that make a GPU unhealthy, whatever the built-in table says.",
        example=[63, 94], convert=frozenset, range=_XID_RANGE,
    )
    ignored_xids: frozenset[int] = _setting(
        "list(number)", [],
        "Xid errors that never make a GPU unhealthy, whatever the built-in table says.",
        example=[109], convert=frozenset, range=_XID_RANGE,
    )
    fatal_reasons: frozenset[str] = _setting(
        "list(string)", [],
        "Codes of reasons that make a GPU unhealthy, where they would only degrade it.",
        example=["nvlinks-down"], convert=_codes,
    )
    ignored_reasons: frozenset[str] = _setting(
        "list(string)", [],
        "Codes of reasons that only degrade a GPU, where they would make it unhealthy.",
        example=["remap-failed"], convert=partial(_codes, ignoring=True),
    )
    placement: str = _choice(
        "auto", "best-linked", "scheduler",
        description='Who picks a job\'s GPUs on this node. With `"best-linked"` the plugin does, '
        'by their links, and jobs cannot pin a GPU by its UUID. With `"scheduler"` Nomad does. '
        '`"auto"` is `"best-linked"` for a group in which some GPUs are better linked than others.',
    )
    group_name: str = _setting(
        "string", "",
        "One group name for all whole GPUs, so that a task can have GPUs of several models. When "
        "empty, each model is a group.",
        example="mixed", convert=_group_name,
    )
    mig_type: str = _setting(
        "string", "gpu-mig",
        'Device type of MIG devices. With `"gpu"`, a job that asks for `nvidia/gpu` may get one.',
        example="gpu", convert=_device_type,
    )
    group_by: str = _choice(
        "model", "island",
        description='What makes a device group. With `"island"`, the GPUs of one `device` block '
        "are always well linked.",
    )
    island_by: str = _choice(
        "auto", "nvlink", "pcie_switch", "numa",
        description='The link that every two GPUs of an island share. `"auto"` is NVLink if there '
        "is any, and otherwise the NUMA node.",
    )
    replicas: int = _setting(
        "number", 1,
        "How many tasks may share one GPU, by time-slicing and with no memory limit.",
        example=4, range=(1, 128),
    )
    shared_gpu_ids: tuple[str, ...] = _setting(
        "list(string)", [],
        "The GPUs that `replicas` applies to, written like `ignored_gpu_ids`. When empty, all.",
        example=["GPU-fef8089b"], convert=_gpu_ids,
    )
    shared_type: str = _setting(
        "string", "gpu",
        'Device type of shared GPUs. Any but `"gpu"` keeps jobs that ask for `nvidia/gpu` '
        "off them.",
        example="gpu-shared", convert=_device_type,
    )
    memory_gpu_ids: tuple[str, ...] = _setting(
        "list(string)", [],
        "GPUs to offer by the GiB, as `nvidia/gpu-memory`: written like `ignored_gpu_ids`, or as "
        'the single entry `"all"`.',
        example=["all"], convert=_gpu_ids_or_all,
    )
    memory_on_demand: bool = _setting(
        "bool", False,
        "Whether every whole GPU also serves `nvidia/gpu-memory` jobs when they come, and is whole "
        "again when they have gone.",
        example=True,
    )
    memory_overrun: str = _choice(
        "kill", "warn",
        description="What happens to a task that uses more GPU memory than it reserved.",
    )
    metrics_address: tuple[str, int] | None = _setting(
        "string", "",
        "`host:port` on which to serve Prometheus metrics. When empty, nothing listens.",
        example="127.0.0.1:9445", convert=_address,
    )
    # fmt: on

    # Not a setting: the `config` block that these came from, so that another process can parse it.
    written: Mapping[str, object] = field(default_factory=dict, compare=False)

    @property
    def chooses_placement(self) -> bool:
        """Whether it is left to the links which GPUs are offered in slots."""
        return self.placement == "auto" and self.group_by != "island"


DECLARATIONS: dict[str, Declaration] = {
    setting.name: setting.metadata["declaration"]
    for setting in fields(Settings)
    if setting.metadata
}

# Nomad sends a number that has no exact binary form as a string.
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "string": (str,),
    "number": (int, float, str),
}


def parse(config: Mapping[str, object]) -> Settings:
    """Checks the plugin's `config` block, in which None means a missing key. Raises Error."""
    values: dict[str, Any] = {}
    for key, value in config.items():
        if key not in DECLARATIONS:
            raise Error(f"{_show(key)} is not a setting", f"they are {', '.join(DECLARATIONS)}")
        if value is not None:
            values[key] = _convert(key, value)
    settings = Settings(**values, written={key: config[key] for key in values})
    _check_together(settings)
    return settings


def _check_together(settings: Settings) -> None:
    """Refuses settings that are each valid, but contradict one another."""
    if settings.group_by == "island" and settings.placement == "best-linked":
        raise Error(
            'placement = "best-linked" chooses among all GPUs of a model, but group_by = "island" '
            "keeps them apart, so that larger jobs never place",
            "keep only one",
        )
    if settings.group_by == "island" and settings.group_name:
        raise Error(
            'group_name puts all whole GPUs in one group, but group_by = "island" makes one for '
            "each island",
            "keep only one",
        )
    if settings.memory_gpu_ids or settings.memory_on_demand:
        _check_memory_gpus(settings)
    if settings.mig_type == "gpu-memory":
        raise Error('mig_type = "gpu-memory" is the type of units of memory', 'use "gpu-mig"')
    if both := sorted(settings.fatal_xids & settings.ignored_xids):
        raise Error(f"fatal_xids and ignored_xids both have {both}", "keep each Xid in only one")
    if codes := sorted(settings.fatal_reasons & settings.ignored_reasons):
        raise Error(
            f"fatal_reasons and ignored_reasons both have {_show(codes)}", "keep each in only one"
        )


def _check_memory_gpus(settings: Settings) -> None:
    if settings.shared_type == "gpu-memory":
        raise Error('shared_type = "gpu-memory" is the type of units of memory', 'use "gpu-shared"')
    chosen = {entry.lower() for entry in settings.memory_gpu_ids}
    for key in ("ignored_gpu_ids", "shared_gpu_ids"):
        if both := [entry for entry in getattr(settings, key) if entry.lower() in chosen]:
            raise Error(
                f"memory_gpu_ids and {key} both have {_show(both)}", "keep each in only one"
            )
    whole_gpus = [
        entry for entry in settings.shared_gpu_ids if not entry.lower().startswith("mig-")
    ]
    if "all" in chosen and whole_gpus:
        raise Error(
            f'memory_gpu_ids = ["all"] leaves no GPU for shared_gpu_ids = {_show(whole_gpus)}',
            "list the GPUs that are to be offered by the GiB",
        )


def _convert(key: str, value: object) -> object:
    declaration = DECLARATIONS[key]
    try:
        if not _has_type(value, declaration.type):
            raise ValueError(f"is not a {declaration.type}")
        if declaration.choices and value not in declaration.choices:
            raise ValueError(f"is not one of {', '.join(map(_show, declaration.choices))}")
        if declaration.range and isinstance(value, list):
            subject = "has an entry that is"
            return declaration.convert(
                [_whole_number(entry, *declaration.range, subject) for entry in value]
            )
        if declaration.range:
            return declaration.convert(_whole_number(value, *declaration.range, "is"))
        return declaration.convert(value)
    except ValueError as problem:
        example = f"{key} = {_show(declaration.example)}"
        raise Error(f"{key} = {_show(value)} {problem}", f"a correct example: {example}") from None


def _has_type(value: object, type_: str) -> bool:
    if type_.startswith("list("):
        return isinstance(value, list) and all(_has_type(item, type_[5:-1]) for item in value)
    return type(value) in _PYTHON_TYPES[type_]


def _show(value: object) -> str:
    return json.dumps(value, default=repr)
