"""Shared memory in which the worker notes each NVML call while it lasts.

It is how the supervisor knows which GPU a hung or crashed worker was talking to.
"""

import mmap
import os
import struct
import time
from typing import NamedTuple, Self

# A slot is a GPU's index, or one of these.
SYSTEM, EVENTS = -1, -2
MAX_GPUS = 64

_SLOT = struct.Struct("=56sd")
_SIZE = _SLOT.size * (MAX_GPUS + 2)


class Call(NamedTuple):
    started: float
    slot: int
    name: str


class Board:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, _SIZE)

    @classmethod
    def create(cls) -> Self:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("nvml-calls")
        else:  # portable builds of Python leave it out
            import tempfile

            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, _SIZE)
        return cls(descriptor)

    def enter(self, slot: int, name: str) -> None:
        _SLOT.pack_into(self._memory, (slot + 2) * _SLOT.size, name.encode(), time.monotonic())

    def leave(self, slot: int) -> None:
        _SLOT.pack_into(self._memory, (slot + 2) * _SLOT.size, b"", 0.0)

    def calls(self) -> list[Call]:
        """Those in progress, oldest first."""
        # Read until two copies agree, so that a half-written slot is never believed.
        copy = b""
        while copy != (copy := self._memory[:]):
            pass
        return sorted(
            Call(started, slot, name.rstrip(b"\0").decode())
            for slot, (name, started) in enumerate(_SLOT.iter_unpack(copy), -2)
            if started
        )

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)
