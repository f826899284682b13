"""Polls the cluster, and stops the allocations that `rescue_rules` picks. Nomad replaces them."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from msgspec import Struct

from nomad_gpu.api.jobs import Job
from nomad_gpu.api.models import Allocation
from nomad_gpu.api.nomad import NomadClient, RefusedError, UnreadableError, in_parallel
from nomad_gpu.cluster import rescue_rules, rescue_waiting
from nomad_gpu.cluster.rescue_events import RescueEvent, on_failed_gpu, paused, while_waiting
from nomad_gpu.cluster.rescue_rules import (
    DeviceKey,
    FailedDevice,
    RescueCandidate,
    RescueDecision,
    RescueRules,
)
from nomad_gpu.cluster.rescue_waiting import NodeQueue, WaitingAllocation
from nomad_gpu.cluster.spare import Spare, loses_batch_jobs
from nomad_gpu.errors import Error

POLL_SECONDS = 3.0
_PLACEMENT_SECONDS = 5.0  # how long to wait for the scheduler, after a move that needs room
_ROOM_TAKEN = "its room was taken meanwhile, and the job may be shown as complete; run it again"
_MAY_BE_SUSPECT = (
    "it was moved before, and may be what made other GPUs fail, whose allocations Nomad has "
    "forgotten; cordon those GPUs if it is not"
)


class RescueOptions(Struct, frozen=True):
    moves_per_minute: int
    max_failed: int | None  # None chooses it by the number of GPUs in the cluster
    dry_run: bool


class _Unmoved(NamedTuple):
    """What became of the moves that were due, and were not made."""

    postponed: list[RescueCandidate]  # for a few seconds
    events: list[RescueEvent]


class Rescuer:
    """Calls `report` with each thing that it does, or cannot do."""

    def __init__(
        self, nomad: NomadClient, options: RescueOptions, report: Callable[[RescueEvent], None]
    ) -> None:
        self._nomad, self._options, self._report = nomad, options, report
        self._rules = RescueRules(options.moves_per_minute)
        self._spare, self._elsewhere = Spare(nomad), Spare(nomad, elsewhere=True)
        self._moved_waiting: set[str] = set()  # allocations' IDs, so that a dry run says each once
        self._nodes_index: str | None = None  # of the nodes that gave the next three
        self._failed: dict[DeviceKey, FailedDevice] = {}
        self._queues: dict[str, NodeQueue] = {}
        self._gpu_count = 0
        self._ongoing: set[RescueEvent] = set()  # reported once, and not again while they last
        self._is_watching = False
        self._is_held_back = False  # at the last poll, a move that was due could not be made
        self._has_more_to_move = False  # of the allocations that wait on their nodes
        self._has_lost_a_job = False

    def run_forever(self) -> NoReturn:
        """Outlasts outages of Nomad, and reports an error only when it differs from the last."""
        last_error = None
        while True:
            try:
                self._poll()
                last_error = None
            except Error as error:
                if str(error) != last_error:
                    last_error = str(error)
                    self._report(RescueEvent("trouble", last_error))
                self._is_watching, self._nodes_index = False, None
                self._rules.record_missed_poll()
                self._spare.look_again(())
                self._elsewhere.look_again(())
            time.sleep(POLL_SECONDS)

    def run_once(self) -> bool:
        """Polls until each present fault has either cleared or lasted long enough to act on.

        Returns whether every allocation that should be moved was moved.
        """
        deadline = time.monotonic() + rescue_rules.MIN_FAULT_SECONDS + 3 * POLL_SECONDS
        while (
            (postponed := self._poll()) or self._has_more_to_move
        ) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        for candidate in postponed:
            reason = "it is too early, or over the rate"
            self._report(on_failed_gpu("not-moved", candidate, "not yet moved", reason))
        return not (postponed or self._is_held_back or self._has_lost_a_job)

    def _poll(self) -> list[RescueCandidate]:
        """Reads the cluster and makes the moves that are due. Returns those that have to wait."""
        now = time.time()
        self._read_nodes()
        max_failed = self._options.max_failed or rescue_rules.default_max_failed(self._gpu_count)
        decision = self._rules.decide(self._failed, self._read_candidates(), max_failed, now)
        ongoing = [
            on_failed_gpu("left", candidate, "left", reason) for candidate, reason in decision.leave
        ]
        if decision.failed_at_once:
            ongoing.append(paused(decision.failed_at_once, max_failed))
        unmoved = self._make_moves(decision, now)
        has_unread_job = any(candidate.job is None for candidate, _ in decision.leave)
        self._is_held_back = bool(unmoved.events or decision.failed_at_once or has_unread_job)
        ongoing += unmoved.events
        # Tasks on failed GPUs have the first claim to the rate, and to any room.
        is_busy = decision.later or len(decision.move) > len(unmoved.events)
        ongoing += self._move_waiting(now, may_move=decision.moves_allowed > 0 and not is_busy)
        for event in ongoing:
            if event not in self._ongoing:
                self._report(event)
        self._ongoing = set(ongoing)
        return decision.later + unmoved.postponed

    def _read_nodes(self) -> None:
        """Reads the list of nodes, which can be large, only if a node has changed."""
        index = self._nomad.nodes_index()
        if not index or index != self._nodes_index:
            failed, queues, gpu_count = dict[DeviceKey, FailedDevice](), dict[str, NodeQueue](), 0
            for node in self._nomad.nodes():
                failed |= rescue_rules.failed_devices(node)
                queues |= rescue_waiting.queues(node)
                gpu_count += rescue_rules.gpu_count(node)
            self._nodes_index, self._failed, self._gpu_count = index, failed, gpu_count
            self._queues = queues
        if not self._is_watching:
            message = f"watching {self._gpu_count} GPUs"
            if not self._nomad.sees_every_job():
                message += "; the token may not see every namespace"
            self._report(RescueEvent("watching", message))
            self._is_watching = True

    def _read_candidates(self) -> list[RescueCandidate]:
        allocations = self._nomad.allocations_on({each.node_id for each in self._failed.values()})
        found = list(rescue_rules.find_candidates(self._failed, allocations))
        jobs = in_parallel(
            self._read_job, (each.allocation.job_key for each in found if each.allocation.is_wanted)
        )
        return [each._replace(job=jobs.get(each.allocation.job_key)) for each in found]

    def _read_job(self, key: tuple[str, str]) -> Job | None:
        """One job that cannot be read must not hold up the others."""
        try:
            return self._nomad.job(*key)
        except (RefusedError, UnreadableError):
            return None

    def _make_moves(self, decision: RescueDecision, now: float) -> _Unmoved:
        """A move that cannot be made does not count against the rate, so that a namespace which
        the token may not change cannot hold up the others."""
        batch = {
            each.allocation.id for each in decision.move if each.job and each.job.type == "batch"
        }
        need_room = batch if batch and loses_batch_jobs(self._nomad) else set()
        self._spare.look_again(need_room)
        moves_allowed, unmoved = decision.moves_allowed, _Unmoved([], [])
        # Those that need room go first, before the replacement of another can take it.
        for candidate in sorted(
            decision.move, key=lambda each: each.allocation.id not in need_room
        ):
            needs_room = candidate.allocation.id in need_room
            if moves_allowed <= 0:
                unmoved.postponed.append(candidate)
            elif self._may_move(candidate, needs_room, now, unmoved):
                try:
                    self._move(candidate, needs_room)
                    moves_allowed -= 1
                except RefusedError as error:
                    unmoved.events.append(
                        on_failed_gpu("not-moved", candidate, "cannot move", str(error))
                    )
                self._spare.look_again(need_room)
        return unmoved

    def _may_move(
        self, candidate: RescueCandidate, needs_room: bool, now: float, unmoved: _Unmoved
    ) -> bool:
        """The last checks, which take requests of their own. A "no" is added to `unmoved`."""
        may_move, reason = True, None
        if first := self._rules.earliest_known(candidate):
            placed_by = self._nomad.evaluation(first.namespace, first.eval_id)
            if placed_by and placed_by.triggered_by == "alloc-stop":
                may_move, reason = False, _MAY_BE_SUSPECT
        if may_move and needs_room and candidate.job:
            may_move, reason = self._spare.check(candidate.allocation, candidate.job, now)
        if reason:
            unmoved.events.append(on_failed_gpu("left", candidate, "left", reason))
        elif not may_move:
            unmoved.postponed.append(candidate)
        return may_move

    def _move(self, candidate: RescueCandidate, needs_room: bool) -> None:
        if self._options.dry_run:
            self._spare.pretend_moved(candidate.allocation)
            self._rules.record_move(candidate.allocation, time.time())
            self._report(on_failed_gpu("would-move", candidate, "would move"))
            return
        eval_id = self._nomad.stop(candidate.allocation)
        self._rules.record_move(candidate.allocation, time.time())
        self._rules.record_stop(candidate, time.time())
        self._report(on_failed_gpu("moved", candidate, "moved"))
        if needs_room and self._finds_no_room(candidate.allocation, eval_id):
            self._has_lost_a_job = True
            self._report(
                on_failed_gpu("not-replaced", candidate, "Nomad did not replace", _ROOM_TAKEN)
            )

    def _move_waiting(self, now: float, *, may_move: bool) -> list[RescueEvent]:
        """Moves at most one allocation that waits on its node for a GPU, and for which another node
        surely has room. Returns what it has to say of those that stay."""
        allocations = list(self._nomad.allocations_on(self._queues))
        found = list(rescue_waiting.find_waiting(self._queues, allocations, now))
        self._moved_waiting &= (alloc_ids := {each.allocation.id for each in found})
        self._elsewhere.look_again(alloc_ids)
        self._has_more_to_move, events = False, []
        jobs = in_parallel(self._read_job, (each.allocation.job_key for each in found))
        for waiting in (each for each in found if each.allocation.id not in self._moved_waiting):
            allocation, job = waiting.allocation, jobs[waiting.allocation.job_key]
            if reason := rescue_waiting.reason_to_leave(waiting, job):
                events.append(while_waiting("left", waiting, "left", reason))
            elif job and may_move:
                has_room, why_none = self._elsewhere.check(allocation, job, now)
                try:
                    if has_room:
                        self._stop_waiting(waiting, job)
                        may_move = False
                    self._has_more_to_move |= not why_none
                except RefusedError as error:
                    self._is_held_back = True
                    events.append(while_waiting("not-moved", waiting, "cannot move", str(error)))
        return events

    def _stop_waiting(self, waiting: WaitingAllocation, job: Job) -> None:
        allocation = waiting.allocation
        eval_id = None if self._options.dry_run else self._nomad.stop(allocation)
        self._moved_waiting.add(allocation.id)
        self._rules.record_move(allocation, time.time())
        if not eval_id:
            self._elsewhere.pretend_moved(allocation)
            self._report(while_waiting("would-move", waiting, "would move"))
            return
        self._report(while_waiting("moved", waiting, "moved"))
        is_unplaced = self._finds_no_room(allocation, eval_id)
        if is_unplaced and job.type == "batch" and loses_batch_jobs(self._nomad):
            self._has_lost_a_job = True
            self._report(
                while_waiting("not-replaced", waiting, "Nomad did not replace", _ROOM_TAKEN)
            )

    def _finds_no_room(self, allocation: Allocation, eval_id: str) -> bool:
        """Waits for the scheduler, so that the next move sees what room this one has taken."""
        deadline = time.monotonic() + _PLACEMENT_SECONDS
        with suppress(RefusedError):
            while time.monotonic() < deadline:
                evaluation = self._nomad.evaluation(allocation.namespace, eval_id)
                if evaluation and evaluation.status != "pending":
                    return allocation.task_group in (evaluation.failures or {})
                time.sleep(0.05)
        return False
