"""Reads Xids from the kernel's log, which has them while NVML hangs and keeps those we missed."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Iterator

from nomad_gpu.access import files
from nomad_gpu.gpu.records import LoggedXid
from nomad_gpu.node.node import Node

PATH = "/dev/kmsg"

_LOOK_SECONDS = 0.5
_LONGEST_RECORD = 8192
_MOST_READS = 200  # at a time, so that a storm cannot hold up the event loop
# Programs cannot write a priority below 8 (Documentation/ABI/testing/dev-kmsg), and the kernel
# escapes newlines. So a process's name, which comes later in the text, can forge nothing.
_XID = re.compile(
    rb"^[0-7],(\d{1,20}),[^;\n]*;NVRM: Xid \((?:PCI:)?"
    rb"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.\d)?"
    rb"(?: GPU-I:(\d{1,9}))?(?: GPU-CI:(\d{1,9}))?\): (\d{1,3})\b",
    re.MULTILINE,
)

log = logging.getLogger(__name__)


async def follow(node: Node) -> None:
    """What is in the log already came while the plugin was down."""
    try:
        with open(PATH, "rb", buffering=0, opener=_without_waiting) as file:  # noqa: ASYNC230
            backlog, rest = True, b""
            while True:
                data, caught_up = _take(file.fileno())
                records, _, rest = (rest + data).rpartition(b"\n")
                _hear(node, records, missed=backlog or node.release_order.active)
                backlog &= not caught_up
                await asyncio.sleep(_LOOK_SECONDS if caught_up else 0)
    except OSError as error:
        node.kernel_log_problem = files.explain(error)


def xids(records: bytes) -> Iterator[tuple[int, LoggedXid]]:
    """Each with its sequence number."""
    for found in _XID.finditer(records):
        sequence, slot, instance, compute, number = found.groups()
        scope = (None if one is None else int(one) for one in (instance, compute))
        yield int(sequence), LoggedXid(slot.decode().lower(), int(number), *scope)


def _hear(node: Node, records: bytes, *, missed: bool) -> None:
    state, now, changed = node.state, time.monotonic(), False
    for sequence, xid in xids(records):
        if sequence > node.state.kernel_log_position:
            node.state.kernel_log_position = sequence
            changed |= state.hearing.logged(xid, state.inventory.gpus, now, missed=missed)
    if changed:
        node.publish()


def _take(descriptor: int) -> tuple[bytes, bool]:
    """Some new records, and whether that was all."""
    parts = []
    for _ in range(_MOST_READS):
        try:
            parts.append(os.read(descriptor, _LONGEST_RECORD))
        except BlockingIOError:
            parts.append(b"")
        except BrokenPipeError:
            log.warning("the kernel's log overflowed, so only NVML can have told of some Xids")
            continue
        if not parts[-1]:
            return b"".join(parts), True
    return b"".join(parts), False


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)
