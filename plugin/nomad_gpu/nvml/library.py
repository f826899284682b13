"""Finds and loads libnvidia-ml.so.1. pynvml then gets the loaded copy, by its soname."""

import ctypes
import os
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from nomad_gpu.health import reasons
from nomad_gpu.nvml.protocol import UnavailableError

SONAME = "libnvidia-ml.so.1"

_MULTIARCH = f"/usr/lib/{os.uname().machine}-linux-gnu"
USUAL_PLACES = (
    "/run/opengl-driver/lib",
    "/usr/lib/wsl/lib",
    _MULTIARCH,
    f"{_MULTIARCH}/nvidia/current",
    f"{_MULTIARCH}/nvidia",
    "/usr/lib64",
    "/usr/lib",
)
CANDIDATES = (SONAME, *(f"{place}/{SONAME}" for place in USUAL_PLACES))  # in the order to try them


def load(configured: str | None) -> Path:
    """Loads the library from the `configured` path, or else from the usual places.

    Returns the path that it was loaded from, with links unresolved. Raises UnavailableError.
    """
    invalidate_caches()
    if not find_spec("pynvml"):
        raise UnavailableError(reasons.NO_BINDING)
    if configured:
        try:
            return _open(configured)
        except (OSError, AttributeError) as error:
            remedy = f"install the NVIDIA driver, or set nvml_library to the path of {SONAME}"
            raise UnavailableError(
                reasons.BAD_LIBRARY.about(library="nvml_library", error=error, remedy=remedy)
            ) from None
    problem = reasons.NO_LIBRARY
    for candidate in CANDIDATES:
        try:
            return _open(candidate)
        except (OSError, AttributeError) as error:
            if Path(candidate).is_absolute() and Path(candidate).exists():
                remedy = "reinstall the NVIDIA driver"
                problem = reasons.BAD_LIBRARY.about(library=SONAME, error=error, remedy=remedy)
    raise UnavailableError(problem)


class _Origin(ctypes.Structure):
    """The Dl_info structure of dladdr(3), of which only the file name is wanted."""

    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def _open(name: str) -> Path:
    symbol, origin = ctypes.CDLL(name).nvmlInitWithFlags, _Origin()
    ctypes.CDLL("libdl.so.2").dladdr(symbol, ctypes.byref(origin))
    return Path(os.fsdecode(origin.file))
