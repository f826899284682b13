"""Asks the kernel which device numbers are NVIDIA's. A job chooses paths, but not numbers."""

# ruff: noqa: PTH114, PTH116, PTH119, PTH123, PTH208
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from nomad_gpu.access.guard.spec import Devices, Number
from nomad_gpu.access.nodes import Claim

_GPU_MAJOR = 195  # fixed, so known even before the driver is loaded
_DRIVER_GPUS = "/proc/driver/nvidia/gpus"


def numbers(paths: Iterable[str]) -> dict[str, Number]:
    """For those paths that lead to a character device."""
    found = {}
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            if stat.S_ISCHR(status.st_mode):
                found[path] = os.major(status.st_rdev), os.minor(status.st_rdev)
    return found


def nvidia_devices() -> Devices:
    registered = re.findall(r"(?m)^ *(\d+) nvidia", _text("/proc/devices"))
    paths = [path for path in _children("/dev") if path.startswith("/dev/nvidia")]
    nodes = numbers(p for p in paths + _children("/dev/nvidia-caps") if not os.path.islink(p))
    majors = {_GPU_MAJOR, *map(int, registered), *(major for major, _ in nodes.values())}
    # These share their majors with other drivers.
    singles = {*numbers(["/dev/dxg"]).values(), *(number for _, number in _drm_nodes())}
    return Devices(majors, singles)


def drm_numbers(claims: Collection[Claim]) -> set[Number]:
    """The /dev/dri nodes of those claims that are whole GPUs."""
    whole = {claim.minor for claim in claims if claim.gpu_instance is None} - {None}
    return {number for minor, number in _drm_nodes() if minor in whole}


def _drm_nodes() -> Iterator[tuple[int | None, Number]]:
    """Each with its GPU's minor number."""
    for gpu in _children(_DRIVER_GPUS):
        minor = re.search(r"Device Minor:\s*(\d+)", _text(f"{gpu}/information"))
        for node in _children(f"/sys/bus/pci/devices/{os.path.basename(gpu)}/drm"):
            if number := re.match(r"(\d+):(\d+)", _text(f"{node}/dev")):
                yield int(minor[1]) if minor else None, (int(number[1]), int(number[2]))


def _children(folder: str) -> list[str]:
    with suppress(OSError):
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    return []


def _text(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
