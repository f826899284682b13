"""Nodes, allocations, evaluations and stats, as Nomad's API gives them."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from msgspec import Struct, field
from msgspec.structs import replace

from nomad_gpu.api.jobs import Lifecycle, Network, Port
from nomad_gpu.api.record import Record
from nomad_gpu.health import reasons
from nomad_gpu.pool.ids import is_share, is_slot, uuid_in_description, uuid_of

GroupKey = tuple[str, str, str]  # vendor, type and name
DeviceId = tuple[GroupKey, str]
# The client statuses in which an allocation has its devices, even if the servers want it stopped.
LIVE_STATUSES = ("pending", "running", "unknown")


def moment(unix_nanoseconds: int) -> datetime:
    """One of Nomad's times, to the microsecond."""
    return datetime.fromtimestamp(unix_nanoseconds / 1e9, UTC)


class DeviceAttribute(Record):
    """A typed value. Exactly one of its first four fields is set."""

    integer: int | None = field(name="Int", default=None)
    decimal: float | None = field(name="Float", default=None)
    text: str | None = field(name="String", default=None)
    flag: bool | None = field(name="Bool", default=None)
    unit: str = ""

    @property
    def number(self) -> float | None:
        return self.decimal if self.integer is None else self.integer

    def __str__(self) -> str:
        if self.flag is not None:
            return str(self.flag).lower()
        return f"{self.number} {self.unit}".strip() if self.text is None else self.text


class Locality(Record):
    pci_bus_id: str = field(name="PciBusID", default="")


class DeviceInstance(Record):
    """One device ID of a group: a GPU, MIG device, slot, replica or GiB of GPU memory."""

    id: str = field(name="ID")
    healthy: bool
    health_description: str = ""
    locality: Locality | None = None

    @property
    def codes(self) -> list[str]:
        """The reason codes with which nomad-gpu ends a device's description.

        Other plugins give none.
        """
        suffix = re.search(r" \[([a-z0-9,-]+)\]\Z", self.health_description)
        return suffix[1].split(",") if suffix else []

    @property
    def uuid(self) -> str | None:
        """Of its GPU or MIG device. None for a healthy slot, and for a share that has no GPU."""
        if is_slot(self.id) or is_share(self.id):
            return uuid_in_description(self.health_description)
        return uuid_of(self.id)

    @property
    def serves_shares(self) -> bool:
        """Whether it is a whole GPU that has shares, or is passing to or from them."""
        return reasons.BY_THE_GIB.code in self.codes

    @property
    def is_waiting(self) -> bool:
        """Whether its task waits on the node for a GPU."""
        return reasons.WAITING_FOR_GPU.code in self.codes

    @property
    def is_sound(self) -> bool:
        """Whether it takes new work, if only as shares."""
        return self.healthy or self.codes == [reasons.BY_THE_GIB.code]

    @property
    def is_changing(self) -> bool:
        """Whether it is unhealthy only because it waits for a new group or ID."""
        codes = set(self.codes) - {reasons.BY_THE_GIB.code}
        return bool(codes) and codes <= reasons.CHANGING


class NodeDeviceGroup(Record):
    vendor: str
    type: str
    name: str
    instances: list[DeviceInstance] | None = None
    attributes: dict[str, DeviceAttribute] | None = None

    @property
    def key(self) -> GroupKey:
        return self.vendor, self.type, self.name

    def attribute(self, name: str) -> str | None:
        """Its value, as text."""
        value = (self.attributes or {}).get(name)
        return None if value is None else str(value)


class _Cpu(Record):
    cpu_shares: int = 0  # in MHz
    total_cpu_cores: int = 0
    reservable_cpu_cores: list[int] | None = None  # of a node
    reserved_cpu_cores: list[int] | None = None  # that a node keeps for itself
    reserved_cores: list[int] | None = None  # of a task


class _Memory(Record):
    memory_mb: int = field(name="MemoryMB", default=0)


class _Disk(Record):
    disk_mb: int = field(name="DiskMB", default=0)
    ports: list[Port] | None = None  # of an allocation


class _Amounts(Record):
    cpu: _Cpu = field(default_factory=_Cpu)
    memory: _Memory = field(default_factory=_Memory)
    disk: _Disk = field(default_factory=_Disk)


class _Address(Record):
    alias: str = ""  # the name of its host network


class _NodeNetwork(Record):
    addresses: list[_Address] | None = None


class NodeResources(_Amounts):
    node_networks: list[_NodeNetwork] | None = None
    devices: list[NodeDeviceGroup] | None = None
    networks: list[Network] | None = None


class _ReservedNetworks(Record):
    reserved_host_ports: str = ""  # such as "22,8000-8010"


class ReservedResources(_Amounts):
    networks: _ReservedNetworks = field(default_factory=_ReservedNetworks)


class _Driver(Record):
    detected: bool = False
    healthy: bool = False


class _HostVolume(Record):
    id: str = field(name="ID", default="")  # only a dynamic host volume has one
    read_only: bool = False


class NomadNode(Record):
    id: str = field(name="ID")
    name: str
    status: str = "ready"
    scheduling_eligibility: str = "eligible"
    drain: bool = False
    datacenter: str = ""
    node_pool: str = ""
    node_class: str = ""
    node_resources: NodeResources | None = None
    reserved_resources: ReservedResources | None = None
    drivers: dict[str, _Driver | None] | None = None
    host_volumes: dict[str, _HostVolume] | None = None
    # Lists of nodes leave out the rest.
    attributes: dict[str, str] | None = None
    meta: dict[str, str] | None = None
    node_max_allocs: int = 0

    @property
    def groups(self) -> list[NodeDeviceGroup]:
        return (self.node_resources and self.node_resources.devices) or []

    def with_groups(self, groups: Iterable[NodeDeviceGroup]) -> "NomadNode":
        resources = replace(self.node_resources or NodeResources(), devices=list(groups))
        return replace(self, node_resources=resources)

    @property
    def closed(self) -> str | None:
        """The state in which the node gets no new work, such as "draining". None if it does."""
        if self.status != "ready":
            return self.status
        if self.drain:
            return "draining"
        return None if self.scheduling_eligibility == "eligible" else "ineligible"


class _AllocatedDevices(Record):
    vendor: str
    type: str
    name: str
    ids: list[str] | None = field(name="DeviceIDs", default=None)


class _AllocatedTask(_Amounts):
    devices: list[_AllocatedDevices] | None = None


class AllocatedResources(Record):
    tasks: dict[str, _AllocatedTask] | None = None
    task_lifecycles: dict[str, Lifecycle | None] | None = None
    shared: _Disk = field(default_factory=_Disk)


class _TaskEvent(Record):
    type: str
    time: int  # in Unix nanoseconds


class TaskState(Record):
    state: str
    started_at: datetime | None = None
    events: list[_TaskEvent] | None = None

    @property
    def first_started(self) -> float | None:
        """The Unix time of the earliest start that Nomad still reports.

        The latest start would not do: a task on a failed GPU may restart over and over.
        """
        times = [event.time / 1e9 for event in self.events or () if event.type == "Started"]
        if self.started_at and self.started_at.year > 1:  # Go writes "never" as the year 1
            times.append(self.started_at.timestamp())
        return min(times, default=None)


class _Transition(Record):
    migrate: bool | None = None


class Allocation(Record):
    id: str = field(name="ID")
    node_id: str = field(name="NodeID")
    job_id: str = field(name="JobID")
    namespace: str = "default"
    task_group: str = ""
    name: str = ""  # such as "train.main[0]". A replacement has the same
    job_version: int = 0
    eval_id: str = field(name="EvalID", default="")  # of the evaluation that placed it
    client_status: str = "running"
    desired_status: str = "run"
    desired_transition: _Transition = field(default_factory=_Transition)
    create_time: int = 0  # in Unix nanoseconds, as is the next
    modify_time: int = 0
    allocated_resources: AllocatedResources | None = None
    task_states: dict[str, TaskState] | None = None

    @property
    def job_key(self) -> tuple[str, str]:
        return self.namespace, self.job_id

    @property
    def is_wanted(self) -> bool:
        """Whether it has not ended, and nobody has asked Nomad to stop it."""
        is_stopped = self.desired_status != "run" or self.desired_transition.migrate
        return not is_stopped and self.client_status in LIVE_STATUSES

    @property
    def devices(self) -> Iterator[tuple[str, GroupKey, str]]:
        """The task's name, the device group and the device ID, for each ID that it was given."""
        tasks = (self.allocated_resources and self.allocated_resources.tasks) or {}
        for task, resources in tasks.items():
            for given in resources.devices or ():
                key = given.vendor, given.type, given.name
                yield from ((task, key, device_id) for device_id in given.ids or ())


class PlacementFailure(Record):
    """The scheduler's account of a task group that it could not place."""

    constraint_filtered: dict[str, int] | None = None
    dimension_exhausted: dict[str, int] | None = None
    quota_exhausted: list[str] | None = None


class Evaluation(Record):
    id: str = field(name="ID")
    job_id: str = field(name="JobID")
    namespace: str = "default"
    status: str = ""
    triggered_by: str = ""
    create_index: int = 0
    modify_index: int = 0
    create_time: int = 0  # in Unix nanoseconds
    failures: dict[str, PlacementFailure] | None = field(name="FailedTGAllocs", default=None)

    @property
    def is_queued(self) -> bool:
        """Whether it is for a submitted job that the scheduler has yet to look at.

        That lasts while the job is in a node pool's batch queue, from Nomad 2.1. See
        `IsBatchQueue` in nomad/structs/eval.go.
        """
        return self.status == "pending" and self.triggered_by == "job-register"

    @property
    def is_waiting(self) -> bool:
        return self.status == "blocked" or self.is_queued


class _ServerTags(Struct):
    region: str = ""
    build: str = ""  # its version


class _Server(Record):
    status: str = ""
    tags: _ServerTags = field(default_factory=_ServerTags)


class Servers(Record):
    server_region: str = ""  # of the server that answered
    members: list[_Server] | None = None  # of all regions


class DeviceStat(Record):
    amount: int | None = field(name="IntNumeratorVal", default=None)
    text: str | None = field(name="StringVal", default=None)


class _Stats(Record):
    attributes: dict[str, DeviceStat] | None = None


class _InstanceStats(Record):
    stats: _Stats | None = None


class _GroupStats(Record):
    instance_stats: dict[str, _InstanceStats | None] | None = None


class NodeStats(Record):
    device_stats: list[_GroupStats] | None = None

    @property
    def by_id(self) -> dict[str, dict[str, DeviceStat]]:
        """For each device ID, its stats by name."""
        return {
            device_id: instance.stats.attributes or {}
            for group in self.device_stats or ()
            for device_id, instance in (group.instance_stats or {}).items()
            if instance and instance.stats
        }
