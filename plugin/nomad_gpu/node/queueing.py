"""The rules for a Reserve call that waits for a GPU on its node, under `memory_on_demand`.

A refusal can end a batch job for good: Nomad drops its one retry if that finds no room at once
(RescheduleTracker in nomad/structs/alloc.go). So most tasks wait for as long as it takes.
"""

from collections.abc import Collection
from math import inf
from typing import NamedTuple

from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import Reason
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.pool.holds import Task, calling_tasks
from nomad_gpu.pool.ids import share_number
from nomad_gpu.pool.pool import SERVER_DELAY_SECONDS
from nomad_gpu.pool.shares import Share, ShareKey, Stage, fault_of_all

# How long a task waits for a reason that usually passes. That is longer than eight GPUs take to
# attach, and than Nomad's default max_kill_timeout of 30 s.
WAIT_SECONDS = 60.0


class Delay(NamedTuple):
    """Why a call is not served yet, and how many seconds of that it takes to refuse it."""

    reason: Reason
    limit: float


_WITHDRAWING = Reason(
    "withdrawing", "its GPU is being withdrawn from whole jobs", "that takes about 15 s"
)
_OWN_ALLOCATION = Reason(
    "own-allocation",
    "no GPU is left for this share, since its own allocation holds one that it would need",
    "put the task in a group of its own, or run it on a node with more GPUs",
)
_TWO_CALLERS = Reason(
    "two-callers",
    "an allocation that was stopped had the same IDs, and has a task that has yet to start",
    "run the job again",
)
_NO_CALLER = Reason(
    "no-caller",
    "no task that waits for these IDs is in Nomad's state file",
    "see `nomad-gpu doctor`",
)


class Call:
    """One call of Reserve. Nomad does not say whose it is."""

    def __init__(self, device_ids: Collection[str]) -> None:
        self._device_ids = device_ids
        self._at_first: dict[tuple[str, str], Task] = {}  # the possible callers, as they were then
        self._kind_of_delay: tuple[str, bool] | None = None
        self._delayed_at = 0.0

    def tasks(self, snapshot: Snapshot) -> list[Task]:
        """Those that may be calling, newest first. One that was placed after the call is not."""
        tasks = calling_tasks(snapshot.tasks, self._device_ids)
        self._at_first = self._at_first or {(task.alloc_id, task.name): task for task in tasks}
        return [task for task in tasks if (task.alloc_id, task.name) in self._at_first]

    def shares(self, snapshot: Snapshot) -> list[Share]:
        """The shares that the call may be for. One that can start comes first, or else the newest.

        There are two if a stopped allocation has a poststop task, and its IDs have been given away.
        """
        on_demand, numbers = snapshot.pool.on_demand, set(map(share_number, self._device_ids))
        number = numbers.pop() if len(numbers) == 1 else None
        if number is None:
            return []
        keys = [ShareKey(task.alloc_id, task.name, number) for task in self.tasks(snapshot)]
        shares = [on_demand.shares[key] for key in keys if key in on_demand.shares]
        return sorted(shares, key=lambda share: not on_demand.can_start(share, shares))

    def share_delay(self, snapshot: Snapshot) -> Delay | None:
        """None if the call's share can start now."""
        if not (shares := self.shares(snapshot)):
            return Delay(snapshot.holders_unknown or _NO_CALLER, WAIT_SECONDS)
        on_demand, share = snapshot.pool.on_demand, shares[0]
        gpu = on_demand.gpus.get(share.gpu_uuid or "")
        # Only a share that was served before stays on a GPU that is out of service.
        if faults := gpu.reasons if gpu else fault_of_all(on_demand.gpus, share.group.model):
            return Delay(faults[0], min(self._limit(snapshot, inf), WAIT_SECONDS))
        if on_demand.can_start(share, shares):
            return None
        if share.stage is Stage.WITHDRAWING:
            return Delay(_WITHDRAWING, self._limit(snapshot, inf))
        delay = self.delay_for_room(snapshot)
        if len(shares) > 1 and any(each.stage is Stage.SERVED for each in shares):
            return Delay(_TWO_CALLERS, min(delay.limit, WAIT_SECONDS))
        if on_demand.waits_in_vain(share, snapshot.pool.holds or ()):
            return Delay(_OWN_ALLOCATION, min(delay.limit, WAIT_SECONDS))
        return delay

    def delay_for_room(self, snapshot: Snapshot) -> Delay:
        """For a call that waits for other tasks to end."""
        # A task that is always rescheduled loses nothing by a refusal, and another node may have
        # room for it. But it waits for a task that is being stopped, as that is often its own.
        is_ending = any(task.stopped and task.gpus for task in snapshot.tasks)
        if_rescheduled = WAIT_SECONDS if is_ending else SERVER_DELAY_SECONDS
        return Delay(reasons.WAITING_FOR_GPU, self._limit(snapshot, if_rescheduled))

    def _limit(self, snapshot: Snapshot, if_rescheduled: float) -> float:
        if not (tasks := self.tasks(snapshot)):  # a stop would go unseen
            return WAIT_SECONDS
        if tasks[0].stopped:  # if it was so from the start, it is a poststop task, and should run
            return WAIT_SECONDS if self._at_first[tasks[0].alloc_id, tasks[0].name].stopped else 0
        return if_rescheduled if tasks[0].always_rescheduled else inf

    def is_refused(self, delay: Delay, now: float) -> bool:
        """The time starts again whenever the reason changes, or a wait with no limit gets one."""
        kind = delay.reason.code, delay.limit == inf
        if kind != self._kind_of_delay:
            self._kind_of_delay, self._delayed_at = kind, now
        return now - self._delayed_at >= delay.limit
