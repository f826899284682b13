"""Sets the driver's memory limit on raw_exec tasks, and finds out which tasks have one.

The guard sets it on containers. `memory_limits.py` watches every task, whether it has one or not.
A task that is to have none may have inherited one, which `driver_limits.clear` explains.
"""

import asyncio
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from nomad_gpu.gpu.model import GIB
from nomad_gpu.isolation import LIMIT_SECONDS, nomad_cgroups
from nomad_gpu.isolation.grants import Grants
from nomad_gpu.node import events
from nomad_gpu.node.feed import Feed
from nomad_gpu.node.snapshot import DriverLimits, Snapshot
from nomad_gpu.nvml.protocol import LimitRequest
from nomad_gpu.pool import memory
from nomad_gpu.pool.holds import Task
from nomad_gpu.pool.ids import is_mig_device, uuid_of
from nomad_gpu.pool.listings import Kind

_FIRST_BRANCH = 615
_CALL_SECONDS = 10.0  # a task waits for less, and may then get its limit just after its start
_RETRY_SECONDS = 60.0
_WARN = 'memory_overrun is "warn"'

log = logging.getLogger(__name__)


def why_none(snapshot: Snapshot) -> str | None:
    """Why the driver is to hold no task on this node."""
    return _WARN if snapshot.settings.memory_overrun == "warn" else _unsupported(snapshot)


def sizes(snapshot: Snapshot, grants: Grants) -> dict[str, int | None]:
    """What `Grants.sizes` is to be, for the guard."""
    if why_none(snapshot):
        return {}
    listings = (*(each.listing for each in snapshot.pool.listed), *snapshot.pool.ledger.reserved)
    granted = {*chain(*grants.device_ids.values(), *grants.tasks.values())}
    return {
        key: GIB if listing.kind.is_gib else None
        for listing in listings
        if listing.kind.is_gib or _may_have_served_shares(snapshot, listing.kind, listing.uuid)
        for key in sorted(granted.intersection(listing.ids))
    }


class _Limit(NamedTuple):
    """What one task's cgroup should have on one GPU."""

    cgroup: str
    uuid: str
    hard_bytes: int | None  # None if it is to have no limit
    inode: int  # a cgroup that is made again has lost its limit
    ours_to_set: bool


class DriverLimiter:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._asked, self._next_pass = asyncio.Event(), asyncio.Event()
        self._failures: dict[_Limit, str | None] = {}  # of each that was tried; None if it holds
        self._try_again: set[_Limit] = set()
        self._opening: object = None  # of the driver, in which those were tried
        self._cleared: set[_Limit] = set()
        self._lifted = False

    async def run(self) -> None:
        feed = self._feed
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._make_passes())
            while True:
                seen = _inputs(feed.snapshot)
                self._asked.set()
                seconds = _RETRY_SECONDS if any(_reserved(feed.snapshot)) else None
                await feed.until(lambda later: _inputs(later) != seen, seconds)  # noqa: B023

    async def before_start(self, tasks: Collection[Task]) -> None:
        """Waits a moment at most for the limits of these tasks, whose cgroups have been made."""
        snapshot = self._feed.snapshot
        names = {(task.alloc_id, task.name) for task in filter(nomad_cgroups.can_confine, tasks)}
        concerned = [task for task, _, _ in _reserved(snapshot)]
        concerned += (task for task, _ in _whole(snapshot))
        waiting = ((task.alloc_id, task.name) in names for task in concerned)
        if not why_none(snapshot) and any(waiting):
            await self.catch_up(LIMIT_SECONDS)

    async def catch_up(self, seconds: float) -> bool:
        """Whether, within this time, the latest snapshot has been acted on and no call is left."""
        self._asked.set()
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._next_pass.wait(), seconds)
        return False

    async def _make_passes(self) -> None:
        """One at a time, so that a burst of tasks shares a child process."""
        while True:
            await self._asked.wait()
            self._asked.clear()
            done, self._next_pass = self._next_pass, asyncio.Event()
            state = await self._update(self._feed.snapshot)
            done.set()
            self._report(state)

    async def _update(self, snapshot: Snapshot) -> DriverLimits:
        if _unsupported(snapshot):
            return DriverLimits(why_none(snapshot))
        places = {each[:2]: _limit_for(snapshot, *each) for each in _reserved(snapshot)}
        wanted = [limit for limit in places.values() if isinstance(limit, _Limit)]
        library = str(path) if (path := snapshot.settings.nvml_library) else None
        if why_none(snapshot):
            if not self._lifted and snapshot.mode == "serving" and not snapshot.holders_unknown:
                # The tasks from before the setting changed. Some GPUs may have yet to be read.
                self._lifted = not snapshot.driver.pending
                await asyncio.to_thread(_lift, wanted, library)
            return DriverLimits(_WARN)
        # The driver drops a GPU's limits when nobody has it open (memacctRemoveGpu).
        opening = _opening(snapshot)
        known = self._failures if opening == self._opening else {}
        failures = {each: known[each] for each in {*wanted} & known.keys() - self._try_again}
        self._try_again = set()
        if new := [limit for limit in wanted if limit not in failures]:
            found, self._try_again = await asyncio.to_thread(_apply, new, library)
            failures |= found
        self._failures, self._opening = failures, opening
        outcomes: dict[str, str | None] = {}
        unlimited = [*_whole(snapshot)]
        for (task, uuid), limit in places.items():
            why = failures[limit] if isinstance(limit, _Limit) else limit
            if task.alloc_dir:  # it has started
                outcomes[str(task)] = outcomes.get(str(task)) or why
            if why and limit not in self._try_again:
                unlimited.append((task, uuid))
        if not os.geteuid():
            await self._clear([_find(snapshot, *each, None) for each in unlimited], library)
        return DriverLimits(None, outcomes)

    async def _clear(self, found: Iterable[_Limit | str], library: str | None) -> None:
        wanted = {each for each in found if isinstance(each, _Limit)}
        if new := [*wanted - self._cleared]:
            wanted -= await asyncio.to_thread(_clear, new, library)
        self._cleared = wanted

    def _report(self, state: DriverLimits) -> None:
        before = self._feed.snapshot.driver_limits
        if state == before:
            return
        for task, why in state.tasks.items() - (before.tasks if before else {}).items():
            if why:
                message = "the driver does not limit a task's GPU memory, so only the plugin does"
                log.info(message, extra={"task": task, "reason": why})
        self._feed.send(events.DriverLimitsChecked(state))


def _unsupported(snapshot: Snapshot) -> str | None:
    """The version spares older drivers a process for each task. Only a call proves support."""
    branch = (snapshot.inventory.driver.version or "").partition(".")[0]
    if not branch.isdecimal():
        return "the driver's version is not known"
    if int(branch) < _FIRST_BRANCH:
        return f"the driver is older than R{_FIRST_BRANCH}"
    return nomad_cgroups.NOT_V2.what if nomad_cgroups.problem() == nomad_cgroups.NOT_V2 else None


def _reserved(snapshot: Snapshot) -> Iterator[tuple[Task, str, int]]:
    """Each task that has memory of a GPU, with the GPU's UUID and the bytes."""
    tasks = {(task.alloc_id, task.name): task for task in snapshot.tasks}
    for uuid, by_owner in memory.reserved_bytes(snapshot.pool.holds or ()).items():
        for owner, size in by_owner.items():
            if task := tasks.get((owner.holder.alloc_id, owner.task or "")):
                yield task, uuid, size


def _whole(snapshot: Snapshot) -> Iterator[tuple[Task, str]]:
    """Each task that has all of a GPU which may have served shares, with the GPU's UUID."""
    tasks = {(task.alloc_id, task.name): task for task in snapshot.tasks}
    for hold in snapshot.pool.holds or ():
        task, uuid = tasks.get((hold.holder.alloc_id, hold.task)), uuid_of(hold.id)
        if task and _may_have_served_shares(snapshot, hold.kind, uuid):
            yield task, uuid


def _may_have_served_shares(snapshot: Snapshot, kind: Kind, uuid: str) -> bool:
    is_whole_gpu = kind in (Kind.WHOLE, Kind.SLOT) and not is_mig_device(uuid)
    return is_whole_gpu and snapshot.settings.memory_on_demand


def _limit_for(snapshot: Snapshot, task: Task, uuid: str, size: int) -> _Limit | str:
    """The limit to set or to look for, or else why there is none."""
    if task.container_id or (_confines(snapshot) and nomad_cgroups.can_confine(task)):
        return _find(snapshot, task, uuid, size)
    return "it is neither a container nor a confined raw_exec task"


def _find(snapshot: Snapshot, task: Task, uuid: str, size: int | None) -> _Limit | str:
    """This size on the task's cgroup, or else why the driver cannot be asked about that now."""
    history = snapshot.stored.faults.get(uuid)
    is_read = snapshot.mode == "serving" and uuid in snapshot.driver.live
    if not is_read or (history and history.quarantined):
        return "the plugin is not reading its GPU now"
    if task.container_id:
        paths = (path for path, owner in snapshot.cgroups.tasks.items() if owner == task)
        # Under systemd, crun puts the container's processes one level down.
        cgroups = [nomad_cgroups.ROOT / f"{p[1:]}{n}" for p in paths for n in ("/container", "")]
    else:
        cgroups = [nomad_cgroups.of_task(task)]
    for cgroup in cgroups:
        with suppress(OSError):
            return _Limit(str(cgroup), uuid, size, cgroup.stat().st_ino, not task.container_id)
    return "its cgroup was not found"


def _confines(snapshot: Snapshot) -> bool:
    return snapshot.settings.confine_raw_exec and not nomad_cgroups.problem()


def _apply(
    limits: list[_Limit], library: str | None
) -> tuple[dict[_Limit, str | None], set[_Limit]]:
    """Why each limit is not in force, and those that are worth another try."""
    from nomad_gpu.isolation import driver_limits  # loads ctypes

    failures, try_again = {}, set()
    for act, ours in ((driver_limits.hold, True), (driver_limits.check, False)):
        if some := [limit for limit in limits if limit.ours_to_set == ours]:
            results = act(_requests(some), library, _CALL_SECONDS)
            for limit, failure in zip(some, results, strict=True):
                failures[limit] = failure.what if failure else None
                if failure and failure.may_pass:
                    try_again.add(limit)
    return failures, try_again


def _clear(limits: list[_Limit], library: str | None) -> set[_Limit]:
    """Gives those that are worth another try."""
    from nomad_gpu.isolation import driver_limits

    requests = _requests(limits)
    again = driver_limits.clear(requests, library, _CALL_SECONDS)
    return {limit for limit, request in zip(limits, requests, strict=True) if request in again}


def _lift(limits: list[_Limit], library: str | None) -> None:
    if limits:
        from nomad_gpu.isolation import driver_limits

        driver_limits.lift(_requests(limits), library, _CALL_SECONDS)


def _requests(limits: Iterable[_Limit]) -> list[LimitRequest]:
    return [LimitRequest(limit.cgroup, limit.uuid, limit.hard_bytes) for limit in limits]


def _opening(snapshot: Snapshot) -> object:
    """Changes whenever the worker may have closed the driver."""
    return snapshot.mode, snapshot.worker_restarts, snapshot.inventory.driver


def _inputs(snapshot: Snapshot) -> object:
    tasks = snapshot.pool.holds, snapshot.tasks
    return _opening(snapshot), [*snapshot.driver.live], snapshot.driver.pending, tasks
