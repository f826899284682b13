"""Finds the holds in a Nomad client's `state.db`.

The format is private (client/state/db_bolt.go), so tests read a live file of each Nomad version.
The file is full of secrets. Only the fields named here are decoded, and no error quotes a value.
"""

from collections.abc import Iterator
from typing import TypeVar

import msgspec
from msgspec import Struct

from nomad_gpu.gpu.groups import VENDOR
from nomad_gpu.gpu.holds import Hold, Holder
from nomad_gpu.gpu.ids import is_slot, slot_variable
from nomad_gpu.node.bolt import Bucket, Contents, FormatError

_T = TypeVar("_T")
_VERSION = b"3"  # since Nomad 1.3


class _Record(Struct, rename="pascal"):
    """A field with no default must be there: one that Nomad renamed must not read as "free"."""


class _Device(_Record):
    vendor: str
    type: str
    name: str
    ids: list[str] | None = msgspec.field(name="DeviceIDs")


class _TaskResources(_Record):
    devices: list[_Device] | None


class _Resources(_Record):
    tasks: dict[str, _TaskResources] | None


class _Allocation(_Record):
    namespace: str
    task_group: str
    client_status: str
    allocated_resources: _Resources | None
    job_id: str = msgspec.field(name="JobID")
    id: str = msgspec.field(name="ID")


class _Entry(_Record):
    alloc: _Allocation


class _TaskState(_Record):
    state: str


class _Hook(_Record):
    prestart_done: bool
    env: msgspec.Raw = msgspec.Raw()  # decoded only in our own answer for a slot


class _LocalState(_Record):
    hooks: dict[str, _Hook | None] | None


def holds(database: Bucket) -> tuple[Hold, ...]:
    """Raises FormatError."""
    top = database.open().buckets
    meta = top[b"meta"].open().values if b"meta" in top else {}
    if bytes(meta.get(b"version", b"")) != _VERSION:
        raise FormatError(f"it is not a Nomad client's state of version {_VERSION.decode()}")
    if b"allocations" not in top:  # until the first one comes
        return ()
    allocations = top[b"allocations"].open().buckets.values()
    return tuple(hold for bucket in allocations for hold in _holds_of(bucket.open()))


def _holds_of(stored: Contents) -> Iterator[Hold]:
    # A task's late write can leave a bucket behind when its allocation has been deleted.
    if not (entry := _decode(stored, b"alloc", _Entry)):
        return
    allocation = entry.alloc
    resources = (allocation.allocated_resources and allocation.allocated_resources.tasks) or {}
    devices = [
        (task, device)
        for task, its in resources.items()
        for device in its.devices or ()
        if device.vendor == VENDOR
    ]
    if not devices:
        return
    buckets = {task: stored.buckets.get(f"task-{task}".encode()) for task in resources}
    tasks = {
        task: bucket.open() if bucket else Contents({}, {}) for task, bucket in buckets.items()
    }
    if all(_is_dead(task, allocation) for task in tasks.values()):
        return
    holder = Holder(allocation.namespace, allocation.job_id, allocation.task_group, allocation.id)
    for task, device in devices:
        answer = _answer(tasks[task])
        for one in device.ids or ():
            gpu = _gpu_in(answer, one) if answer and is_slot(one) else None
            yield Hold(holder, device.type, device.name, one, bool(answer), gpu)


def _is_dead(task: Contents, allocation: _Allocation) -> bool:
    if stored := _decode(task, b"task_state", _TaskState):
        return stored.state == "dead"
    # It has not begun. The servers' word is no better than that: "lost" tasks go on running.
    return allocation.client_status in ("complete", "failed")


def _answer(task: Contents) -> _Hook | None:
    stored = _decode(task, b"local_state", _LocalState)
    hook = stored.hooks.get("devices") if stored and stored.hooks else None
    return hook if hook and hook.prestart_done else None


def _gpu_in(answer: _Hook, slot: str) -> str:
    try:
        variables = msgspec.msgpack.decode(answer.env, type=dict[str, msgspec.Raw])
        return msgspec.msgpack.decode(variables[slot_variable(slot)], type=str)
    except (KeyError, ValueError, msgspec.DecodeError):
        raise FormatError(f"the reservation of {slot} names no GPU") from None


def _decode(stored: Contents, key: bytes, kind: type[_T]) -> _T | None:
    if key not in stored.values:
        return None
    try:
        return msgspec.msgpack.decode(stored.values[key], type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise FormatError(f"an entry named {key.decode()} is not as expected") from None
