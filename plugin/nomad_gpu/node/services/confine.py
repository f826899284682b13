"""Keeps the device programs of `isolation/confinement.py` in step with the tasks and the driver."""

import asyncio
import logging
import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from nomad_gpu import files
from nomad_gpu.gpu.model import Gpu
from nomad_gpu.health.reasons import Reason
from nomad_gpu.isolation import confinement, nomad_cgroups
from nomad_gpu.isolation.current_numbers import CurrentNumbers, ProcGpu, identify, read_proc
from nomad_gpu.isolation.reservation import Reach
from nomad_gpu.node import events
from nomad_gpu.node.feed import Feed
from nomad_gpu.node.log_once import LogOnce
from nomad_gpu.node.services.driver_limits import DriverLimiter
from nomad_gpu.node.snapshot import Confinement, Snapshot
from nomad_gpu.pool.holds import Task
from nomad_gpu.tasks import processes
from nomad_gpu.tasks.reader import StateFile

_CHECK_SECONDS = 30.0  # between checks that every program is still in place
_CLOSED_CHECK_SECONDS = 2.0  # the same while NVML is closed, when the driver can be reloaded unseen
_PROC_SECONDS = 1.0  # through R580, a hung GPU's file in /proc blocks its reader
# How long the denial stays lifted for a task that got no program. By then Nomad has stored the
# response, and the task has processes or can be given its program.
_LIFTED_SECONDS = 60.0

_FAILED = Reason(
    "bpf-failed",
    "a device program cannot be attached ({error})",
    "give the agent CAP_SYS_ADMIN and a writable /sys/fs/cgroup, on Linux 4.15 or later",
)
_UNKNOWN_CALLER = Reason(
    "unknown-caller",
    "a task that could not be identified has reserved a GPU",
    "it comes back on by itself, soon after that task is identified or has ended",
)
_NO_NODES = Reason(
    "no-device-nodes",
    "a GPU has no device node of its own, as on WSL",
    "set confine_raw_exec = false to accept that",
)

log = logging.getLogger(__name__)


class Confiner:
    """It exists only where `nomad_cgroups.problem` is None."""

    def __init__(self, feed: Feed, state_file: StateFile, limiter: DriverLimiter) -> None:
        self._feed, self._state_file, self._limiter = feed, state_file, limiter
        self._turn = asyncio.Lock()
        self._gpus = _NumberedGpus()
        self._wanted = feed.snapshot.settings.enabled and feed.snapshot.settings.confine_raw_exec
        self._was_on = False
        self._lifted, self._lifted_until = _UNKNOWN_CALLER, -math.inf
        self._must_change: dict[Task, bool] = {}  # for each task that is kept open
        self._once = LogOnce(log)

    async def run(self) -> None:
        feed = self._feed
        with suppress(OSError):
            if confinement.is_uninstalled():  # and installed again since
                confinement.lift_denial()
        await feed.until(lambda snapshot: snapshot.announced)
        while True:
            async with self._turn:
                seen = _inputs(snapshot := feed.snapshot)
                try:
                    state = await self._update(snapshot)
                    if not snapshot.confinement:  # Nomad restores its tasks after the first report
                        await self._limiter.before_start(snapshot.tasks)
                    self._report(state)
                except OSError as error:
                    self._lift(_FAILED.about(error=files.explain(error)))
            often = snapshot.settings.enabled and not snapshot.driver.scanned
            seconds = _CLOSED_CHECK_SECONDS if often else _CHECK_SECONDS
            await feed.until(lambda later: _inputs(later) != seen, seconds)  # noqa: B023

    async def admit(self, callers: Collection[Task | None]) -> Reach:
        """Prepares the cgroup of each task that may be calling Reserve. It never fails."""
        reach = await self._let_open(callers)
        if self._wanted:
            await self._limiter.before_start([task for task in callers if task])
        return reach

    async def _let_open(self, callers: Collection[Task | None]) -> Reach:
        """Lets each task open its `gpus`. If one can get no program, the denial is lifted."""
        known = [task for task in callers if task and task.driver]
        bare = list(filter(nomad_cgroups.can_confine, known))
        if not self._wanted or (len(known) == len(callers) and not bare):
            return Reach.ANY
        async with self._turn:
            try:
                if len(known) == len(callers):
                    gpus = await self._gpus.of(self._feed.snapshot)
                    reach = await asyncio.to_thread(self._confine, bare, gpus)
                    return reach if bare[0] == known[0] else Reach.ANY
                self._lift(self._feed.snapshot.holders_unknown or _UNKNOWN_CALLER)
            except OSError as error:
                self._lift(_FAILED.about(error=files.explain(error)))
        return Reach.ANY_AFTER_ALL if self._was_on else Reach.ANY

    def _confine(self, tasks: Collection[Task], gpus: Collection[Gpu]) -> Reach:
        if not self._still_wanted():
            return Reach.ANY
        numbers = self._numbers(gpus)
        if not all(numbers.of([uuid]) for task in tasks for uuid in task.gpus):
            confinement.lift_denial()
            return Reach.ANY
        for task in tasks:
            confinement.confine(task, numbers)
        return Reach.ANY if numbers.ignored else Reach.OWN

    async def _update(self, snapshot: Snapshot) -> Confinement:
        unknown, tasks = snapshot.holders_unknown, snapshot.tasks
        if not snapshot.settings.enabled:  # tasks that were given indexes still need their programs
            state = await self._state_file.read()
            unknown, tasks = (state, ()) if isinstance(state, Reason) else (None, state.tasks)
        if not unknown:
            gpus = await self._gpus.of(snapshot)
            return await asyncio.to_thread(self._apply, snapshot, tasks, gpus)
        if not (self._still_wanted() and self._was_on):  # else it stays until a Reserve lifts it
            confinement.lift_denial()
        return Confinement(confinement.is_on(), unknown if self._wanted else None)

    def _apply(
        self, snapshot: Snapshot, tasks: Collection[Task], gpus: Collection[Gpu]
    ) -> Confinement:
        numbers = self._numbers(gpus)
        # On a node that offers no GPU, a denial would leave tasks with no way to get one.
        if not (self._still_wanted() and snapshot.pool.ledger.listed):
            confinement.turn_off(tasks, numbers)
            return Confinement()
        live = snapshot.driver.live if snapshot.driver.scanned else {}
        if any(gpu.uuid in live and not numbers.of([gpu.uuid]) for gpu in snapshot.gpus_in_use):
            confinement.turn_off(tasks, numbers)
            return Confinement(problem=_NO_NODES)
        if self._feed.now() < self._lifted_until:
            confinement.keep_indexes_true(tasks, numbers)
            return Confinement(problem=self._lifted)
        if any(task.gpus and not task.driver for task in tasks):  # so it can get no program
            confinement.lift_denial()
            confinement.keep_indexes_true(tasks, numbers)
            return Confinement(problem=_UNKNOWN_CALLER)
        confinement.turn_on(tasks, numbers)
        self._was_on, known = True, self._must_change
        self._must_change = {
            task: known[task] if task in known else _must_change(task, numbers)
            for task in confinement.kept_open(tasks)
        }
        names = (str(task) for task, must in self._must_change.items() if must)
        return Confinement(on=True, must_change=tuple(names))

    def _numbers(self, gpus: Collection[Gpu]) -> CurrentNumbers:
        ignored = self._feed.snapshot.settings.ignored_gpu_ids
        return CurrentNumbers(gpus, ignored, partial=self._gpus.partial)

    def _still_wanted(self) -> bool:
        self._wanted = self._wanted and not confinement.is_uninstalled()
        return self._wanted

    def _lift(self, reason: Reason) -> None:
        self._lifted, self._lifted_until = reason, self._feed.now() + _LIFTED_SECONDS
        with suppress(OSError):  # if no program can be detached, then none was attached
            self._still_wanted()
            confinement.lift_denial()
        self._report(Confinement(problem=reason if self._wanted else None))

    def _report(self, state: Confinement) -> None:
        if state.problem and not state.on:
            message = "raw_exec tasks are not confined to their GPUs"
            self._once.log(logging.WARNING, message, state.problem, reason=state.problem)
        for task in state.must_change:
            message = "a task from before confinement must change; see `nomad-gpu doctor`"
            self._once.log(logging.WARNING, message, task, task=task)
        if state != self._feed.snapshot.confinement:
            self._feed.send(events.ConfinementChanged(state))


class _NumberedGpus:
    """The GPUs with their minor numbers. Those are NVML's where it has any. /proc has them sooner
    after a reboot, and has those of ignored GPUs."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="proc")
        self._reading: asyncio.Future[list[ProcGpu]] | None = None
        self._in_proc: list[ProcGpu] = []
        self._read_beside: list[Gpu] | None = None  # NVML's GPUs at the last read of /proc
        self.partial = False  # the last result did without a read of /proc that it needed

    async def of(self, snapshot: Snapshot) -> list[Gpu]:
        driver, inventory = snapshot.driver, snapshot.inventory
        live = [gpu for gpu in driver.live.values() if driver.scanned and gpu.minor is not None]
        if not live or live != self._read_beside:
            # A read that is stuck is not waited for again. The numbers of the last one stand.
            if not self._reading or self._reading.done():
                job = self._thread.submit(read_proc, {gpu.pci_address for gpu in live})
                self._reading = asyncio.wrap_future(job)
                await asyncio.wait([self._reading], timeout=_PROC_SECONDS)
            if self._reading.done():
                self._in_proc, self._read_beside = self._reading.result(), live
            self.partial = not self._reading.done()
        else:
            self.partial = False
        return [*identify(self._in_proc, (*inventory.gpus, *inventory.earlier)), *live]


def _must_change(task: Task, numbers: CurrentNumbers) -> bool:
    """Whether a task that is kept open would not work as it is, once confined."""
    opened = processes.open_devices(nomad_cgroups.of_task(task))
    return bool(opened & numbers.of_others(task.gpus) or (task.gpus and task.sets_cuda_variable))


def _inputs(snapshot: Snapshot) -> object:
    driver, bare = snapshot.driver, list(filter(nomad_cgroups.can_confine, snapshot.tasks))
    offered = bool(snapshot.pool.ledger.listed)
    return bare, snapshot.holders_unknown, driver.scanned, driver.live, offered
