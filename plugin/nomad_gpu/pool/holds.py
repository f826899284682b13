"""Who has which device. A hold lasts from placement until its task can no longer run."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from nomad_gpu.pool.listings import GPU_TYPE, Kind, Listing
from nomad_gpu.text import printable


class Holder(Struct, frozen=True, order=True):
    """An allocation that holds a device."""

    namespace: str
    job_id: str
    task_group: str
    alloc_id: str

    def describe(self) -> str:
        return f"held by {self}"

    def __str__(self) -> str:
        return printable(f"{self.namespace}/{self.job_id}, allocation {self.alloc_id[:8]}")


class Hold(Struct, frozen=True):
    """One device ID that a task has, with the group that it was in when Nomad placed it."""

    holder: Holder
    type: str
    name: str
    id: str
    kind: Kind
    reserved: bool = False  # Reserve has responded for this ID, so a task may have the device open
    gpu_uuid: str | None = None  # for a slot or a share: the GPU that the response named
    task: str = ""  # the task's name
    begun: bool = True  # the client has started on the task, so it may be the caller of a Reserve
    create_index: int = 0  # the servers placed an allocation with a higher one later


class Task(Struct, frozen=True):
    """A task of an allocation on this node."""

    alloc_id: str
    name: str
    container_id: str | None = None  # if Docker or Podman runs the task
    alloc_dir: str | None = None  # known once the task has started
    running: bool = False  # or waiting to restart
    device_nodes: tuple[str, ...] = ()  # the paths that its latest start was given

    # From its job. If that cannot be decoded, the driver is None.
    job: str = ""  # with its namespace
    driver: str | None = None
    runtime: str | None = None  # the Docker runtime that it names
    has_cores: bool = False
    overrides_cgroup: bool = False
    sets_cuda_variable: bool = False  # its `env` has CUDA_VISIBLE_DEVICES
    picks_gpus: bool = False  # it chooses them by ID, by island or by NUMA node
    always_rescheduled: bool = False  # its group's reschedule policy is unlimited

    stopped: bool = False  # the servers want its allocation to end
    create_index: int = 0  # as in `Hold`
    device_ids: tuple[str, ...] = ()  # of all its `device` blocks, as Nomad has them
    awaits_reserve: bool = False  # it has begun, and no response of Reserve is stored for it
    # From the stored response.
    gpus: tuple[str, ...] = ()  # UUIDs, of GPUs or MIG devices
    given_indexes: bool = False  # CUDA_VISIBLE_DEVICES counts the GPUs that it can open

    def __str__(self) -> str:
        return printable(f'{self.job}, allocation {self.alloc_id[:8]}, task "{self.name}"')


def is_like_hashicorps(each: Hold | Listing) -> bool:
    """Whether it has the only type and kind of ID that HashiCorp's plugin gives."""
    return (each.type, each.kind) == (GPU_TYPE, Kind.WHOLE)


def holders(holds: Iterable[Hold]) -> tuple[Holder, ...]:
    return tuple(sorted({hold.holder for hold in holds}))


def possible_callers(holds: Iterable[Hold], device_id: str) -> tuple[str, ...]:
    """The IDs of the allocations that may be calling Reserve for this ID. Nomad does not say."""
    return tuple(sorted({h.holder.alloc_id for h in holds if h.id == device_id and h.begun}))


def calling_tasks(tasks: Iterable[Task], device_ids: Collection[str]) -> list[Task]:
    """The tasks that may be calling Reserve for these IDs, newest first. There is a second only if
    the servers have given that one up."""
    waiting = (t for t in tasks if t.awaits_reserve and set(device_ids) <= set(t.device_ids))
    return sorted(waiting, key=lambda task: -task.create_index)


def name_allocations(holds: Iterable[Hold]) -> str:
    """The holders, for a health description. It gives no job's name, because everyone who may
    read the node can read its health."""
    first, *others = holders(holds)
    return f"allocation {first.alloc_id[:8]}" + (f" and {len(others)} more" if others else "")
