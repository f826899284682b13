"""The messages between the plugin and `doctor/cdi_child.py`. Each is one JSON document.

After an upgrade, a plugin that is still running starts the new release's child. So the JSON must
not change.
"""

import os
from pathlib import Path

from msgspec import Struct

from nomad_gpu.files import Stamp

TOOLKIT_CONFIG = Path("/etc/nvidia-container-runtime/config.toml")


class CdiRequest(Struct, frozen=True):
    agent_pid: int
    access: str  # the plugin's setting
    # By each device's UUID: the name that NVIDIA's runtime is asked for, and its GPU's minor.
    devices: dict[str, tuple[str, int | None]]


class CdiReport(Struct, frozen=True):
    # By UUID, why containers cannot be given the device. None if only an engine that did not
    # answer could say whether the files are used.
    mistakes: dict[str, str] | None = {}
    sources: dict[str, Stamp] = {}  # the files that this rests on, as they were before being read
    complete: bool = True  # every engine answered


def stamp(path: str | Path) -> Stamp:
    """As `files.stamp`, but of the file that a link leads to."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
