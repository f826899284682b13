"""The parts of a Nomad client's `state.db` that the plugin decodes, under Nomad's field names.

The format is private (client/state/db_bolt.go), so tests read a live file of each Nomad version.
The file is full of secrets. Nothing but the fields named here is ever decoded.
"""

from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from nomad_gpu.tasks import nesting
from nomad_gpu.tasks.bolt import FormatError

_T = TypeVar("_T")


def decode(data: bytes, kind: type[_T]) -> _T:
    """Raises FormatError, whose message never quotes the data."""
    try:
        try:
            return msgspec.msgpack.decode(data, type=kind)
        except RecursionError:
            return msgspec.msgpack.decode(nesting.cut(data), type=kind)
    except (ValueError, msgspec.DecodeError):
        raise FormatError(f"a record of type {kind.__name__} is not as expected") from None


class _Record(Struct, rename="pascal"):
    """A field with no default must be there, so that one which Nomad has renamed is an error, and
    never reads as a free GPU."""


class _Devices(_Record):
    vendor: str
    type: str
    name: str
    ids: list[str] | None = field(name="DeviceIDs")


class _Cpu(_Record):
    reserved_cores: list[int] | None = None


class _TaskResources(_Record):
    devices: list[_Devices] | None
    cpu: _Cpu | None = None


class _Resources(_Record):
    tasks: dict[str, _TaskResources] | None


class AllocationRecord(_Record):
    namespace: str
    task_group: str
    client_status: str
    desired_status: str
    create_index: int
    allocated_resources: _Resources | None
    job_id: str = field(name="JobID")
    id: str = field(name="ID")

    @property
    def task_resources(self) -> dict[str, _TaskResources]:
        """By the task's name. Every task has an entry."""
        return (self.allocated_resources and self.allocated_resources.tasks) or {}


class AllocEntry(_Record):
    """The entry `alloc` of an allocation's bucket."""

    alloc: AllocationRecord


class TaskStateEntry(_Record):
    """The entry `task_state` of a task's bucket."""

    state: str


class HookState(_Record):
    prestart_done: bool
    env: Raw = Raw()  # decoded only for the hook `devices`, whose variables are Reserve's response


class LocalState(_Record):
    """The entry `local_state` of a task's bucket, as far as holds need it."""

    hooks: dict[str, HookState | None] | None
    run_complete: bool = False  # Nomad has had it since 1.3.4


# The rest says how and where tasks run. If it cannot be decoded, holders are still known.


class _DriverConfig(Struct):
    cgroup_v1_override: Any = None
    cgroup_v2_override: Any = None
    runtime: Any = None


class _Variables(Struct):
    cuda_visible_devices: Raw = field(name="CUDA_VISIBLE_DEVICES", default=Raw())


class _Rule(_Record):
    """A constraint or an affinity."""

    left: str = field(name="LTarget", default="")
    right: str = field(name="RTarget", default="")


class _DeviceRequest(_Record):
    constraints: list[_Rule] | None = None
    affinities: list[_Rule] | None = None


class _Numa(_Record):
    devices: list[str] | None = None  # those that must be on the task's NUMA node


class _Requests(_Record):
    devices: list[_DeviceRequest] | None = None
    numa: _Numa | None = field(name="NUMA", default=None)


class TaskInJob(_Record):
    name: str
    driver: str
    config: _DriverConfig | None
    env: _Variables | None = None
    resources: _Requests | None = None


class _ReschedulePolicy(_Record):
    unlimited: bool = False


class _TaskGroup(_Record):
    name: str
    tasks: list[TaskInJob]
    reschedule_policy: _ReschedulePolicy | None = None


class _Job(_Record):
    task_groups: list[_TaskGroup]


class _AllocationWithJob(_Record):
    job: _Job


class JobEntry(_Record):
    """The entry `alloc` again, for the job in it."""

    alloc: _AllocationWithJob


class _DeviceNode(_Record):
    host_path: str


class _TaskConfig(_Record):
    alloc_dir: str
    devices: list[_DeviceNode] | None


class _TaskHandle(_Record):
    config: _TaskConfig | None
    driver_state: Raw


class HandleEntry(_Record):
    """The entry `local_state` again, for the task driver's handle in it."""

    task_handle: _TaskHandle | None


class ContainerState(Struct):
    """The Docker and Podman drivers both keep this in their `driver_state`."""

    id: str = field(name="ContainerID", default="")
