"""A job, as Nomad's API gives it."""

from typing import Any

from msgspec import Struct, field

from nomad_gpu.api.record import Record


class Constraint(Struct, rename="pascal", frozen=True):
    left: str = field(name="LTarget", default="")
    right: str = field(name="RTarget", default="")
    operand: str = "="

    def __str__(self) -> str:
        return f"{self.left} {self.operand} {self.right}".strip()


class DeviceRequest(Record):
    """A `device` block."""

    name: str
    count: int = 1
    constraints: list[Constraint] | None = None

    def __str__(self) -> str:
        return f"{self.count} x {self.name}"


class Port(Record):
    value: int = 0
    host_network: str = ""


class Network(Record):
    mode: str = ""
    reserved_ports: list[Port] | None = None
    dynamic_ports: list[Port] | None = None


class _Numa(Record):
    affinity: str = "none"


class TaskResources(Record):
    cpu: int = field(name="CPU", default=0)
    cores: int = 0
    memory_mb: int = field(name="MemoryMB", default=0)
    secrets_mb: int = field(name="SecretsMB", default=0)
    devices: list[DeviceRequest] | None = None
    networks: list[Network] | None = None
    numa: _Numa | None = field(name="NUMA", default=None)


class Lifecycle(Record):
    hook: str = ""
    sidecar: bool = False


class _Meta(Struct, frozen=True):
    nomad_gpu_rescue: str | None = None


class _Env(Struct, frozen=True):
    visible_devices: str | None = field(name="NVIDIA_VISIBLE_DEVICES", default=None)


class DriverConfig(Struct, frozen=True):
    """The servers do not check a task's `config`, so each value can be of any type."""

    runtime: Any = None
    privileged: Any = None
    devices: Any = None


class JobTask(Record):
    name: str = ""
    driver: str = ""
    config: DriverConfig | None = None
    env: _Env | None = None
    constraints: list[Constraint] | None = None
    lifecycle: Lifecycle | None = None
    resources: TaskResources | None = None
    meta: _Meta | None = None


class _Reschedule(Record):
    attempts: int = 0
    unlimited: bool = False


class _EphemeralDisk(Record):
    size_mb: int = field(name="SizeMB", default=0)


class _Volume(Record):
    type: str = "host"
    source: str = ""
    read_only: bool = False
    per_alloc: bool = False


class TaskGroup(Record):
    name: str
    count: int = 1
    tasks: list[JobTask] | None = None
    constraints: list[Constraint] | None = None
    networks: list[Network] | None = None
    volumes: dict[str, _Volume] | None = None
    ephemeral_disk: _EphemeralDisk | None = None
    meta: _Meta | None = None
    reschedule_policy: _Reschedule | None = None

    @property
    def requests(self) -> list[DeviceRequest]:
        resources = (task.resources for task in self.tasks or () if task.resources)
        return [request for resource in resources for request in resource.devices or ()]


class Job(Record):
    id: str = field(name="ID")
    namespace: str = "default"
    type: str = "service"
    priority: int = 50
    version: int | None = None
    status: str | None = None
    stop: bool | None = None
    datacenters: list[str] | None = None
    node_pool: str = ""
    constraints: list[Constraint] | None = None
    periodic: Record | None = None
    parameterized_job: Record | None = None
    dispatched: bool = False
    meta: _Meta | None = None
    task_groups: list[TaskGroup] | None = None

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.id

    @property
    def is_system(self) -> bool:
        """Whether it runs once on each node that suits it, and so has no count."""
        return self.type in ("system", "sysbatch")

    @property
    def is_parent(self) -> bool:
        """Whether only its children run, as with a periodic or parameterized job."""
        return not self.dispatched and (self.periodic, self.parameterized_job) != (None, None)

    def group(self, name: str) -> TaskGroup | None:
        return next((group for group in self.task_groups or () if group.name == name), None)


class JobVersions(Record):
    versions: list[Job] | None = None  # from the newest


class _DeploymentState(Record):
    desired_canaries: int = 0
    promoted: bool = False


class Deployment(Record):
    job_version: int = 0
    task_groups: dict[str, _DeploymentState] | None = None


class _Counts(Record):
    queued: int = 0


class JobSummary(Record):
    summary: dict[str, _Counts] | None = None
