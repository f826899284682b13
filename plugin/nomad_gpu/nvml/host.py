"""What the kernel says about the driver and the machine. Reading it does not hold the driver."""

import re
from contextlib import suppress
from pathlib import Path

_DRIVER = Path("/proc/driver/nvidia")
_VERSION = re.compile(r"\b\d{3,}\.\d+(?:\.\d+)?\b")


def module_version() -> str | None:
    """The version of the loaded kernel module."""
    return _version(_read(_DRIVER / "version"))


def library_version(library: Path) -> str | None:
    """The version in the name of the file that the library's link leads to now."""
    return _version(library.resolve().name)


def driver_signature() -> tuple[str | None, list[str]]:
    """Changes when the module is loaded or replaced, and when a GPU is added or removed."""
    with suppress(OSError):
        return module_version(), sorted(entry.name for entry in (_DRIVER / "gpus").iterdir())
    return module_version(), []


def numa_node(pci_address: str) -> int | None:
    text = _read(Path("/sys/bus/pci/devices", pci_address, "numa_node")).strip()
    return int(text) if text.isdecimal() else None  # -1 means none


def system_memory() -> tuple[int | None, int | None]:
    """Bytes used and in all. The page cache does not count as used."""
    sizes = dict(re.findall(r"^(Mem\w+): +(\d+) kB", _read(Path("/proc/meminfo")), re.MULTILINE))
    if not {"MemTotal", "MemAvailable"} <= sizes.keys():
        return None, None
    total = int(sizes["MemTotal"]) * 1024
    return total - int(sizes["MemAvailable"]) * 1024, total


def _version(text: str) -> str | None:
    match = _VERSION.search(text)
    return match[0] if match else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
