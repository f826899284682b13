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
from nomad_gpu.pool.shares import Share, ShareKey, Stage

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
_NO_CALLER = Reason(
    "no-caller",
    "no task that waits for these IDs is in Nomad's state file",
    "see `nomad-gpu doctor`",
)


class Call:
    """One call of Reserve. Nomad does not say whose it is."""

    def __init__(self, device_ids: Collection[str]) -> None:
        self._device_ids = device_ids
        self._at_first: set[tuple[str, str]] = set()
        self._delay: tuple[float, float] | None = None  # its limit, and when it began

    def tasks(self, snapshot: Snapshot) -> list[Task]:
        """Those that may be calling, newest first. One that was placed after the call is not."""
        tasks = calling_tasks(snapshot.tasks, self._device_ids)
        self._at_first = self._at_first or {(task.alloc_id, task.name) for task in tasks}
        return [task for task in tasks if (task.alloc_id, task.name) in self._at_first]

    def shares(self, snapshot: Snapshot) -> list[Share]:
        """The shares that the call may be for, newest first."""
        shares, numbers = snapshot.pool.on_demand.shares, set(map(share_number, self._device_ids))
        number = numbers.pop() if len(numbers) == 1 else None
        if number is None:
            return []
        keys = (ShareKey(task.alloc_id, task.name, number) for task in self.tasks(snapshot))
        return [shares[key] for key in keys if key in shares]

    def share_delay(self, snapshot: Snapshot) -> Delay | None:
        """None if the call's share can start now."""
        if not (shares := self.shares(snapshot)):
            return Delay(snapshot.holders_unknown or _NO_CALLER, WAIT_SECONDS)
        on_demand, share = snapshot.pool.on_demand, shares[0]
        gpu = on_demand.gpus.get(share.gpu_uuid or "")
        if gpu and gpu.reasons:  # the share was served before, so it cannot move
            return Delay(gpu.reasons[0], WAIT_SECONDS)
        if on_demand.can_start(share):
            return None
        if share.stage is Stage.WITHDRAWING:
            return Delay(_WITHDRAWING, 0 if self.tasks(snapshot)[0].stopped else inf)
        delay = self.delay_for_room(snapshot)
        if on_demand.waits_in_vain(share, snapshot.pool.holds or ()):
            return Delay(_OWN_ALLOCATION, min(delay.limit, WAIT_SECONDS))
        return delay

    def delay_for_room(self, snapshot: Snapshot) -> Delay:
        """For a call that waits for other tasks to end."""
        if not (tasks := self.tasks(snapshot)):  # its being stopped would go unseen
            return Delay(reasons.WAITING_FOR_GPU, WAIT_SECONDS)
        if tasks[0].stopped:
            return Delay(reasons.WAITING_FOR_GPU, 0)
        # Such a task loses nothing by a refusal, and another node may have room for it.
        limit = SERVER_DELAY_SECONDS if tasks[0].always_rescheduled else inf
        return Delay(reasons.WAITING_FOR_GPU, limit)

    def is_refused(self, delay: Delay, now: float) -> bool:
        """The time starts again whenever the limit changes."""
        if not self._delay or self._delay[0] != delay.limit:
            self._delay = delay.limit, now
        return now - self._delay[1] >= delay.limit
