"""A program that sets and reads the driver's limits on cgroups' memory. `limits.py` runs it.

    limits_child.py LIBRARY... -- [CGROUP UUID BYTES]...

It loads the first LIBRARY that it can. For each cgroup it sets a hard limit, unless BYTES is empty,
and prints a line: the hard limit that the driver then reports, or what failed. A plugin that is
still running after an upgrade starts the new release's copy, so that must not change.

A task waits for this program, so it imports little. It does without pynvml, whose oldest allowed
release lacks these calls.
"""

import ctypes
import os
import signal
import sys
from ctypes import byref, c_char_p, c_ulonglong

NO_LIMIT = 2**64 - 1

_INIT_FLAG_NO_ATTACH = 2
# What a cgroup with no limit gives: the first under misc (memacct.c), the second in nvml.h.
_NOT_SUPPORTED, _NOT_FOUND = 3, 6
_LIFETIME_SECONDS = 30  # if a call hangs and the parent has died, nobody else would end this


class MemoryLimits(ctypes.Structure):
    """nvmlGetMemoryLimits_v1_t. The struct for setting them is the same without `used`."""

    _fields_ = (
        ("cgroup", c_char_p),
        ("soft", c_ulonglong),
        ("hard", c_ulonglong),
        ("used", c_ulonglong),
    )


class _NvmlError(Exception):
    pass


def _open(candidates: list[str]) -> ctypes.CDLL:
    for candidate in candidates:
        try:
            nvml = ctypes.CDLL(candidate)
        except OSError:
            continue
        _call(nvml, "nvmlInitWithFlags", _INIT_FLAG_NO_ATTACH)
        return nvml
    raise _NvmlError(f"{candidates[0]} cannot be loaded")


def _call(nvml: ctypes.CDLL, name: str, *arguments: object, accept: tuple[int, ...] = ()) -> int:
    if not hasattr(nvml, name):
        raise _NvmlError(f"the driver's library lacks {name}")
    code: int = nvml[name](*arguments)
    if code and code not in accept:
        nvml.nvmlErrorString.restype = c_char_p
        raise _NvmlError(f"{name} gave error {code}, {nvml.nvmlErrorString(code).decode()}")
    return code


def _set_and_read(nvml: ctypes.CDLL, cgroup: bytes, uuid: bytes, size: bytes) -> int:
    gpu = ctypes.c_void_p()
    _call(nvml, "nvmlDeviceGetHandleByUUID", uuid, byref(gpu))
    if size:
        # Under dmem a soft limit is added to every ancestor's dmem.min, and stays there when the
        # cgroup is removed ("MPS v3 Memory Partitioning"). So it is 0.
        _call(nvml, "nvmlDeviceSetMemoryLimits_v1", gpu, byref(MemoryLimits(cgroup, 0, int(size))))
    found, unset = MemoryLimits(cgroup), (_NOT_SUPPORTED, _NOT_FOUND)
    code = _call(nvml, "nvmlDeviceGetMemoryLimits_v1", gpu, byref(found), accept=unset)
    return NO_LIMIT if code else int(found.hard)


def _main(arguments: list[str]) -> None:
    signal.alarm(_LIFETIME_SECONDS)
    output = os.dup(1)
    os.dup2(2, 1)  # libraries print to stdout
    split, nvml = arguments.index("--"), None
    words = [os.fsencode(word) for word in arguments[split + 1 :]]
    for first in range(0, len(words), 3):
        try:
            nvml = nvml or _open(arguments[:split])
            line = str(_set_and_read(nvml, *words[first : first + 3]))
        except _NvmlError as error:
            line = " ".join(str(error).split())
        os.write(output, os.fsencode(f"{line}\n"))
    os._exit(0)  # without nvmlShutdown, which can hang


if __name__ == "__main__":
    _main(sys.argv[1:])
