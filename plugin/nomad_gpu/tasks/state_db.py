"""Reads the allocations in a Nomad client's `state.db`, at a cost that follows what is needed.

An allocation's record has its whole job, and can be of any size, so it is read again only if its
size has changed. The small entries of its tasks are read each time, until those have ended.

`nomad operator client-state` would not do, because it leaves out tasks that died without starting.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack
from msgspec.structs import replace

from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.holds import Task
from nomad_gpu.pool.ids import gpu_variable, names_gpus, uuid_of
from nomad_gpu.tasks import records
from nomad_gpu.tasks.allocations import StoredAllocation, StoredTask, is_stopped
from nomad_gpu.tasks.bolt import Database, FormatError
from nomad_gpu.tasks.cgroups import ANY_CGROUP

_VERSION = b"3"  # since Nomad 1.3
_ALLOCATIONS = b"allocations"  # Nomad makes this bucket with the first allocation


class _Record(NamedTuple):
    """What is kept of an allocation's record. Nomad changes nothing of this but the status."""

    size: int  # in bytes, which a new status changes, since it comes with a description
    record: records.AllocationRecord
    tasks: list[Task]  # with only what the record says of them
    cgroup_overrides: tuple[str, ...]


class AllocationReader:
    def __init__(self) -> None:
        self._records: dict[bytes, _Record] = {}  # these two by the allocation's ID
        self._final: set[bytes] = set()

    def read(self, database: Database) -> list[StoredAllocation]:
        """The allocations that have a live task. Raises FormatError and OSError."""
        if database.value(b"meta", b"version") != _VERSION:
            raise FormatError(f"it is not a Nomad client's state of version {_VERSION.decode()}")
        keys = set(database.keys(_ALLOCATIONS))
        self._final &= keys
        self._records = {key: record for key, record in self._records.items() if key in keys}
        live = []
        for key in sorted(keys - self._final):
            allocation = self._read_allocation(database, key)
            if allocation and allocation.is_final:
                self._final.add(key)
                del self._records[key]
            elif allocation and allocation.live_tasks:
                live.append(allocation)
        return live

    def _read_allocation(self, database: Database, key: bytes) -> StoredAllocation | None:
        """None if there is no record. A task's late write leaves such a bucket behind."""
        known = self._records.get(key)
        if not known or known.size != database.size(_ALLOCATIONS, key, b"alloc"):
            known = self._read_record(database, key)
        if not known:
            return None
        tasks = tuple(_read_task(database, key, task) for task in known.tasks)
        return StoredAllocation(known.record, tasks, known.cgroup_overrides)

    def _read_record(self, database: Database, key: bytes) -> _Record | None:
        if (data := database.value(_ALLOCATIONS, key, b"alloc")) is None:
            return None
        record = records.decode(data, records.AllocEntry).alloc
        try:
            groups = records.decode(data, records.JobEntry).alloc.job.task_groups
            overrides = []
        except FormatError:
            groups, overrides = [], [ANY_CGROUP]
        own = [group for group in groups if group.name == record.task_group]
        in_job = {task.name: task for group in own for task in group.tasks}
        overrides += (path for task in in_job.values() for path in _cgroup_overrides(task))
        tasks = [_described(record, name, in_job.get(name)) for name in record.task_resources]
        if any(group.reschedule_policy and group.reschedule_policy.unlimited for group in own):
            tasks = [replace(task, always_rescheduled=True) for task in tasks]
        self._records[key] = _Record(len(data), record, tasks, tuple(overrides))
        return self._records[key]


def _described(
    record: records.AllocationRecord, name: str, in_job: records.TaskInJob | None
) -> Task:
    resources = record.task_resources[name]
    blocks = (block for block in resources.devices or () if block.vendor == VENDOR)
    task = Task(
        record.id,
        name,
        job=f"{record.namespace}/{record.job_id}",
        has_cores=bool(resources.cpu and resources.cpu.reserved_cores),
        stopped=is_stopped(record),
        create_index=record.create_index,
        device_ids=tuple(device_id for block in blocks for device_id in block.ids or ()),
    )
    if not in_job:
        return task
    runtime = in_job.config.runtime if in_job.config and in_job.driver == "docker" else None
    return replace(
        task,
        driver=in_job.driver,
        runtime=str(runtime) if runtime else None,
        overrides_cgroup=bool(in_job.config and in_job.config.cgroup_v2_override),
        sets_cuda_variable=bool(in_job.env and in_job.env.cuda_visible_devices),
        picks_gpus=_picks_gpus(in_job),
    )


def _picks_gpus(task: records.TaskInJob) -> bool:
    if not (requests := task.resources):
        return False
    blocks = requests.devices or ()
    rules = (rule for b in blocks for rule in (*(b.constraints or ()), *(b.affinities or ())))
    by_id = any(names_gpus(rule.left) or names_gpus(rule.right) for rule in rules)
    return by_id or bool(requests.numa and requests.numa.devices)


def _read_task(database: Database, key: bytes, task: Task) -> StoredTask:
    bucket = _ALLOCATIONS, key, f"task-{task.name}".encode()
    # In this order: a task that is dead at the first read and complete at the second is both.
    stored, local = database.value(*bucket, b"task_state"), database.value(*bucket, b"local_state")
    state = records.decode(stored, records.TaskStateEntry).state if stored else None
    local_state = records.decode(local, records.LocalState) if local else records.LocalState({})
    # Nomad calls Reserve in a task's `devices` hook, and stores the hook's result.
    hook = (local_state.hooks or {}).get("devices")
    response = hook if hook and hook.prestart_done else None
    begun, dead = bool(stored or local), state == "dead"
    task = replace(task, awaits_reserve=begun and not (dead or response))
    variables = _variables(response) if response and task.device_ids else {}
    named_gpus = _named_gpus(variables, task.device_ids) if response else {}
    if response:
        uuids = (named_gpus.get(device_id) or uuid_of(device_id) for device_id in task.device_ids)
        indexes = str(variables.get("CUDA_VISIBLE_DEVICES")).startswith("0")
        task = replace(task, gpus=tuple(dict.fromkeys(uuids)), given_indexes=indexes)
    task = _with_handle(task, local) if local else task
    # Between two runs a task is pending again, and keeps the handle of the last.
    running = state == "running" or (state == "pending" and bool(task.alloc_dir))
    return StoredTask(
        replace(task, running=running),
        begun=begun,
        dead=dead if stored else None,
        run_complete=local_state.run_complete,
        reserved=bool(response),
        named_gpus=named_gpus,
    )


def _variables(response: records.HookState) -> dict[str, str]:
    """Another plugin's response is among them, and may have anything in it."""
    with suppress(TypeError, ValueError):
        return dict(msgpack.unpackb(bytes(response.env), unicode_errors="replace"))
    return {}


def _named_gpus(variables: dict[str, str], device_ids: tuple[str, ...]) -> dict[str, str]:
    named = {}
    for device_id in device_ids:
        if variable := gpu_variable(device_id):
            if not isinstance(uuid := variables.get(variable), str):
                raise FormatError(f"the reservation of {device_id} names no GPU")
            named[device_id] = uuid
    return named


def _with_handle(task: Task, local_state: bytes) -> Task:
    """Adds where the task runs, as far as its driver's handle says. Each has its own format."""
    with suppress(TypeError, ValueError):
        if handle := records.decode(local_state, records.HandleEntry).task_handle:
            if config := handle.config:
                nodes = tuple(node.host_path for node in config.devices or ())
                task = replace(task, alloc_dir=config.alloc_dir, device_nodes=nodes)
            # Nomad writes bytes as a string, which msgspec would take for text.
            driver_state = msgpack.unpackb(bytes(handle.driver_state), raw=True)
            container_id = records.decode(driver_state, records.ContainerState).id
            if re.fullmatch("[0-9a-f]{64}", container_id):
                task = replace(task, container_id=container_id)
    return task


def _cgroup_overrides(task: records.TaskInJob) -> Iterator[str]:
    """The cgroups that a task chose for itself, which only raw_exec allows."""
    if task.driver != "raw_exec" or not task.config:
        return
    # Under v1 there is a path for each controller, in a list of maps.
    values: list[Any] = [task.config.cgroup_v1_override, task.config.cgroup_v2_override]
    while values:
        if isinstance(value := values.pop(), list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif value:
            yield str(value)
