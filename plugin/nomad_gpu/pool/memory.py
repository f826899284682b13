"""The rules for GPUs that are offered by the GiB: who uses how much, and whom to kill for it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu.gpu.model import GIB, MIB, Gpu, GpuProcess
from nomad_gpu.pool.holds import Hold, Holder, Task
from nomad_gpu.pool.ids import is_share, uuid_of

GRACE_SECONDS = 1.5  # so that one sample never decides. With samples 2 s apart, a kill takes 4 s
SHOWN_SECONDS = 3600.0  # how long an overrun is shown after its allocation has ended
MOST_SHOWN = 64  # overruns, for each GPU

_VOLTA = 7.0
_SKEW_BYTES = 256 * MIB  # the GPU's figure and its process list are read a moment apart
_DRIVERS_OWN_BYTES = GIB  # in use with no process. Before R510 that includes the driver's reserve


class Owner(NamedTuple):
    """Those who have one limit on a GPU. Processes of no holder have the owner None."""

    holder: Holder
    # A task that reserved memory. None is for the rest of the allocation's processes, which may
    # use what its tasks leave unused.
    task: str | None


class OwnedProcess(NamedTuple):
    """A GPU process, with what is known of whose it is."""

    process: GpuProcess
    task: Task | None  # the task whose cgroup it is in, which is proof
    guess: str | None = None  # without proof, the allocation that it appears to belong to
    named_as_mps: bool = False  # it has the name of MPS's server, though any process can take that


Owned = Mapping[Owner | None, list[OwnedProcess]]


class MemoryReservation(Struct, frozen=True):
    """What all tasks of one allocation have of one GPU."""

    holder: Holder
    reserved_bytes: int
    used_bytes: int | None = None
    spared: str | None = None  # why its processes would not be killed for an overrun


class Overrun(Struct, frozen=True):
    """The latest time that a task of one holder used more of one GPU than it reserved."""

    holder: Holder
    reserved_bytes: int
    used_bytes: int
    time: float  # in Unix time
    spared: str | None  # why its processes were not killed; None if they were
    count: int = 1  # how many times it has happened
    task: str | None = None  # None for processes of tasks that reserved nothing, or of unknown ones


class MemoryUsage(Struct, frozen=True):
    """One GPU's memory, as `nomad-gpu list --json` shows it under these keys."""

    units: int  # the GiB that are offered
    shares: tuple[MemoryReservation, ...] = ()
    overruns: tuple[Overrun, ...] = ()
    others_bytes: int | None = None  # in use, but not by a holder as far as is known
    measured: bool = True  # false if the driver gives no true figure for some process
    unlisted_bytes: int = 0  # the part of `others_bytes` that the process list does not explain


class OverLimit:
    """Tracks how long each owner on one GPU has been over its memory limit."""

    def __init__(self) -> None:
        self.since: dict[Owner | None, float] = {}
        # Why an owner was reported and not killed. The entry lasts until it is within its limit.
        self.reported: dict[Owner | None, str] = {}
        self._proven: set[Owner] = set()

    def lasting(
        self, owned: Owned, over: Collection[Owner | None], now: float
    ) -> list[Owner | None]:
        """Takes in who is over in one sample, and gives those who have been for the grace period.

        A task that was not killed is given again each time, since the reason not to kill it may
        end. The processes that reserved nothing are given only until they are reported.
        """
        proven = {o for o, group in owned.items() if o and any(p.task for p in group)}
        for owner in proven - self._proven:  # time that passed on a mere guess does not count
            self.since.pop(owner, None)
        self._proven = proven
        self.since = {owner: self.since.get(owner, now) for owner in over}
        self.reported = {owner: text for owner, text in self.reported.items() if owner in over}
        due = (owner for owner, since in self.since.items() if now - since >= GRACE_SECONDS)
        return [owner for owner in due if owner or owner not in self.reported]

    def start_over(self, owner: Owner) -> None:
        self.since.pop(owner, None)
        self.reported.pop(owner, None)


def reserved_bytes(holds: Iterable[Hold]) -> dict[str, Counter[Owner]]:
    """The bytes that each task has reserved, by the GPU's UUID."""
    by_gpu = defaultdict[str, Counter[Owner]](Counter)
    for hold in holds:
        if hold.kind.is_gib and not is_share(hold.id):  # such a share has no GPU yet
            by_gpu[uuid_of(hold.id)][Owner(hold.holder, hold.task)] += GIB
    return dict(by_gpu)


def by_holder(sizes: Iterable[tuple[Owner, int]]) -> Counter[Holder]:
    total = Counter[Holder]()
    for owner, size in sizes:
        total[owner.holder] += size
    return total


def with_other_devices(holds: Iterable[Hold]) -> set[Owner]:
    """The owners that also hold a whole GPU, a MIG device or a replica."""
    others = (hold for hold in holds if not hold.kind.is_gib)
    return {Owner(hold.holder, task) for hold in others for task in (hold.task, None)}


def credible(running: Iterable[GpuProcess], in_use: int | None) -> list[GpuProcess]:
    """The processes, with an unknown size for any that is above the bytes in use on the GPU."""
    return [
        replace(process, memory_bytes=None)
        if in_use is not None and (process.memory_bytes or 0) > in_use + _SKEW_BYTES
        else process
        for process in running
    ]


def by_owner(processes: Collection[OwnedProcess], owners: Collection[Owner]) -> Owned:
    """Sorts processes among these tasks, the rest of their allocations, and None.

    A guess counts only for an allocation that has no proven process. So a process from outside
    can never add to the figure that a kill goes by.
    """
    rests = {owner.holder.alloc_id: Owner(owner.holder, None) for owner in owners}
    owned: Owned = {owner: [] for owner in (*owners, *rests.values(), None)}
    proven = {process.task.alloc_id for process in processes if process.task}
    for process in processes:
        task, guess = process.task, None if process.guess in proven else process.guess
        rest = rests.get((task.alloc_id if task else guess) or "")
        own = Owner(rest.holder, task.name) if rest and task else rest
        owned[own if own in owned else rest].append(process)
    return owned


def exceeded_limits(
    owned: Owned, reserved: Mapping[Owner, int], in_use: int | None
) -> dict[Owner | None, int]:
    """The limit in bytes of each owner that is over it.

    If the processes' sizes add up to more than is in use, some size is too high. An owner is then
    over only if it would be with all of that error taken from its own figure.
    """
    used = {owner: used_bytes(group) for owner, group in owned.items()}
    error = 0 if in_use is None else max(sum(used.values()) - in_use, 0)
    unused = by_holder((owner, max(size - used[owner], 0)) for owner, size in reserved.items())
    limits = {o: reserved.get(o, unused[o.holder]) if o else 0 for o in owned}
    return {owner: limit for owner, limit in limits.items() if used[owner] - error > limit}


def unlisted_bytes(listed_bytes: int, in_use: int | None) -> int:
    """The memory in use that no process explains, if that is more than the driver's own."""
    unlisted = (in_use or 0) - listed_bytes
    return unlisted if unlisted > _DRIVERS_OWN_BYTES else 0


def used_bytes(processes: Iterable[OwnedProcess]) -> int:
    """Bytes that these processes use. An unknown size counts as 0, so this is a lower bound."""
    return sum(owned.process.memory_bytes or 0 for owned in processes)


def reason_not_to_kill(
    processes: Collection[OwnedProcess],
    *,
    holds_other_devices: bool,
    cgroup_overridden: bool,
    mps_on_gpu: bool,
) -> str | None:
    """Why these processes must not be killed, even if they are over their owner's limit."""
    if cgroup_overridden:
        return "a job on this node overrides its cgroup"
    if not all(owned.task for owned in processes):
        return "its processes are not in a cgroup that is known to be its own"
    if any(p.process.mps is not False or (p.named_as_mps and mps_on_gpu) for p in processes):
        return "it uses MPS, or may, and to kill it could kill its neighbours"
    if holds_other_devices and processes:
        return "it also holds a GPU that is not offered by the GiB"
    return None


def may_have_mps(gpu: Gpu, running: Iterable[GpuProcess]) -> bool:
    """Before Volta the driver lists only MPS's server, and none of its clients (nvml.h)."""
    return (gpu.compute_capability or 0) < _VOLTA or any(p.mps is not False for p in running)


def remember(earlier: Collection[Overrun], new: Overrun, *, ongoing: bool) -> tuple[Overrun, ...]:
    """Replaces the holder's earlier overrun. One that is `ongoing` is not counted again."""
    count = sum(overrun.count for overrun in earlier if overrun.holder == new.holder)
    count = max(count, 1) if ongoing else count + 1
    others = [overrun for overrun in earlier if overrun.holder != new.holder]
    return (*others, replace(new, count=count))[-MOST_SHOWN:]


def still_shown(
    overruns: Iterable[Overrun], holders: Collection[Holder], now: float
) -> tuple[Overrun, ...]:
    """A kill often ends the allocation, so its overrun stays a while for people and scrapes."""
    return tuple(o for o in overruns if o.holder in holders or now - o.time < SHOWN_SECONDS)
