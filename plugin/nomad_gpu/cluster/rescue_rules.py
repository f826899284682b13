"""Decides which allocations `rescue` moves off failed GPUs.

The worst mistake is to stop a task that works, so whenever the facts may be stale the rules wait.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from nomad_gpu.api.jobs import Job
from nomad_gpu.api.models import Allocation, DeviceInstance, GroupKey, NomadNode
from nomad_gpu.cluster import shares
from nomad_gpu.cluster.rescue_history import MAX_MOVES, MoveHistory, PhysicalGpu
from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import Effect
from nomad_gpu.pool.ids import uuid_of

# The slot of a younger task may have been given another GPU than the servers yet know.
MIN_TASK_AGE_SECONDS = 15.0
# How long a fault that can clear by itself must last. The servers can show a short one for 10 s.
MIN_FAULT_SECONDS = 30.0
# For so long after its fault began, a GPU counts towards --max-failed even if it is idle.
RECENT_SECONDS = 600.0
RATE_WINDOW_SECONDS = 60.0
_CLOCK_SKEW_SECONDS = 60.0  # between this machine and the servers

_FATAL_CODES = {code for code, row in reasons.TABLE.items() if row.effect == Effect.FATAL}
_CODES_THAT_MOVE = {*_FATAL_CODES, reasons.EXEC_DEVICES_WRONG.code}

DeviceKey = tuple[str, GroupKey, str]  # a node's ID, a device group and a device ID


class FailedDevice(NamedTuple):
    """A GPU or MIG device with a fault that is fatal to running tasks, or to one of them."""

    node_id: str
    node: str
    uuid: str  # or a slot's ID, if its description names no GPU
    pci_address: str | None
    codes: tuple[str, ...]
    description: str

    @property
    def physical_gpu(self) -> PhysicalGpu:
        """A key that the MIG devices of one GPU share, so that the GPU counts once."""
        return self.node_id, self.pci_address or self.uuid

    @property
    def is_broken(self) -> bool:
        """Otherwise the GPU works, and only an `exec` task's device nodes are wrong."""
        return bool(_FATAL_CODES.intersection(self.codes))

    def harms(self, allocation: Allocation) -> bool:
        """The description of wrong device nodes has the short IDs of the allocations concerned."""
        return self.is_broken or allocation.id[:8] in self.description.replace(self.uuid, "")


class RescueCandidate(NamedTuple):
    """An allocation that has a failed device."""

    allocation: Allocation
    device: FailedDevice
    started: float | None  # when the device's task first ran. None if it is dead or has not run
    job: Job | None = None  # needed only if it `is_wanted`. None if it cannot be read


class RescueDecision(NamedTuple):
    move: list[RescueCandidate]
    moves_allowed: int  # how many of `move` the rate limit allows now
    leave: list[tuple[RescueCandidate, str]]  # never to be moved, each with the reason
    later: list[RescueCandidate]  # the task or the fault is still too new
    failed_at_once: int | None = None  # set if so many GPUs have failed that rescue is paused


def failed_devices(node: NomadNode) -> dict[DeviceKey, FailedDevice]:
    """Empty unless the node is ready: what the servers know of a node that is down is stale."""
    if node.status != "ready":
        return {}
    failed, share_ids = {}, shares.by_gpu(node)
    for group in shares.gpu_groups(node):
        for instance in group.instances or ():
            if instance.healthy or not _CODES_THAT_MOVE.intersection(instance.codes):
                continue
            device = FailedDevice(
                node_id=node.id,
                node=node.name,
                uuid=instance.uuid or instance.id,
                pci_address=_pci_address(instance),
                codes=tuple(instance.codes),
                description=instance.health_description,
            )
            for key, device_id in ((group.key, instance.id), *share_ids.get(device.uuid, ())):
                failed[node.id, key, device_id] = device
    return failed


def gpu_count(node: NomadNode) -> int:
    """The node's physical GPUs. One counts once, whatever its MIG devices and device IDs."""
    instances = (each for group in shares.gpu_groups(node) for each in group.instances or ())
    return len({_pci_address(instance) or uuid_of(instance.id) for instance in instances})


def default_max_failed(gpus: int) -> int:
    """How many of so many GPUs may fail at once before rescue pauses.

    With more, the cause is likelier a bad driver or a false alarm than so many broken GPUs.
    """
    return min(max(gpus // 10, 2), 16)


class RescueRules:
    """Remembers, from one poll to the next, when each fault began and which moves were made."""

    def __init__(self, moves_per_minute: int) -> None:
        self._moves_per_minute = moves_per_minute
        # When each physical GPU was first seen to have failed. None before the first poll.
        self._first_seen: dict[PhysicalGpu, float] | None = None
        # By node ID and UUID: since when a device has been failed at every poll, with none missed.
        self._failed_since: dict[tuple[str, str], float] = {}
        self._own_moves: dict[str, float] = {}  # when each was made, by allocation ID
        self._history = MoveHistory()
        self._polled_at = -math.inf
        self._sound_at: dict[PhysicalGpu, float] = {}  # the last poll before each one's fault
        self._unexplained = 0  # failed GPUs, not cordoned, of whose allocations nothing is known

    def decide(
        self,
        failed: Mapping[DeviceKey, FailedDevice],
        candidates: Collection[RescueCandidate],
        max_failed: int,
        now: float,
    ) -> RescueDecision:
        """Call it once for each poll. `now` is the Unix time at which `failed` was asked for."""
        keys = {(device.node_id, device.uuid) for device in failed.values()}
        self._failed_since = {key: self._failed_since.get(key, now) for key in keys}
        broken = [device for device in failed.values() if device.is_broken]
        self._remember(broken, [each for each in candidates if each.device.is_broken], now)
        move_times = self._move_times(candidates, now)
        live = [candidate for candidate in candidates if candidate.allocation.is_wanted]
        live.sort(key=lambda candidate: candidate.allocation.id)
        recent_moves = sum(now - moment < RATE_WINDOW_SECONDS for moment in move_times.values())
        decision = RescueDecision([], self._moves_per_minute - recent_moves, [], [])
        for candidate in live:
            if not candidate.started or candidate.allocation.id in move_times:
                continue
            if reason := self._reason_to_leave(candidate):
                decision.leave.append((candidate, reason))
            elif self._is_certain(candidate, now):
                decision.move.append(candidate)
            else:
                decision.later.append(candidate)
        on_broken = [candidate for candidate in live if candidate.device.is_broken]
        if (failed_at_once := self._failed_at_once(broken, on_broken, now)) > max_failed:
            return RescueDecision([], 0, decision.leave, [], failed_at_once)
        return decision

    def record_move(self, allocation: Allocation, now: float) -> None:
        self._own_moves[allocation.id] = now

    def record_stop(self, candidate: RescueCandidate, now: float) -> None:
        """For a move that was really made, which that of a dry run is not."""
        if candidate.device.is_broken:
            self._history.record(candidate.allocation, candidate.device.physical_gpu, now)

    def earliest_known(self, candidate: RescueCandidate) -> Allocation | None:
        """The first known allocation of its line, if forgotten moves could make it a suspect.

        Nomad forgets a service's stopped allocations after an hour. If this one replaced a stopped
        allocation too, each failed GPU with no known allocation may be the job's doing.
        """
        moved = self._history.predecessors(candidate.allocation)
        if len(moved) + self._unexplained < MAX_MOVES:
            return None
        return moved[0] if moved else candidate.allocation

    def record_missed_poll(self) -> None:
        """A fault may have cleared and returned unseen, so each must last its full time again."""
        self._failed_since.clear()

    def _remember(
        self, failed: Collection[FailedDevice], candidates: Collection[RescueCandidate], now: float
    ) -> None:
        self._sound_at = {
            gpu: self._sound_at.get(gpu, self._polled_at)
            for gpu in (device.physical_gpu for device in failed)
        }
        self._polled_at = now
        for allocation, device, *_ in candidates:
            # A drain marks an allocation in the same way, but may have done so before the fault.
            stopped_at = allocation.modify_time / 1e9
            after_fault = stopped_at >= self._sound_at[device.physical_gpu] - _CLOCK_SKEW_SECONDS
            # One that was stopped while it waited for a GPU has only the IDs of this one's shares.
            has_run = any(each.first_started for each in (allocation.task_states or {}).values())
            if allocation.desired_transition.migrate and after_fault and has_run:
                self._history.record(allocation, device.physical_gpu, stopped_at)
        self._history.forget_old({device.physical_gpu for device in failed}, now)
        known = self._history.gpus | {candidate.device.physical_gpu for candidate in candidates}
        unattended = (device for device in failed if reasons.CORDONED.code not in device.codes)
        self._unexplained = len({device.physical_gpu for device in unattended} - known)

    def _reason_to_leave(self, candidate: RescueCandidate) -> str | None:
        """Why the allocation must stay even on a failed GPU, or None if it may be moved."""
        if self._history.is_suspect(candidate.allocation, candidate.device.physical_gpu):
            return (
                "its job was stopped on two GPUs that have failed, and may be what makes them fail"
            )
        return job_forbids(candidate.allocation, candidate.job)

    def _move_times(self, candidates: Collection[RescueCandidate], now: float) -> dict[str, float]:
        """When each allocation was moved, by its ID. Forgets own moves that no longer matter.

        Nomad's record of a stop counts too, so that the rate holds across restarts of `rescue`,
        and with several copies of it.
        """
        allocations = {candidate.allocation.id: candidate.allocation for candidate in candidates}
        self._own_moves = {
            alloc_id: moment
            for alloc_id, moment in self._own_moves.items()
            if alloc_id in allocations or now - moment < RATE_WINDOW_SECONDS
        }
        recorded_by_nomad = {
            alloc_id: allocation.modify_time / 1e9
            for alloc_id, allocation in allocations.items()
            if allocation.desired_transition.migrate
        }
        return recorded_by_nomad | self._own_moves

    def _failed_at_once(
        self, failed: Collection[FailedDevice], live: Collection[RescueCandidate], now: float
    ) -> int:
        """How many physical GPUs count towards --max-failed.

        A failed GPU counts if it has an allocation to move. It also counts if it failed recently
        and is not cordoned.
        """
        gpus, earlier = {device.physical_gpu for device in failed}, self._first_seen
        if earlier is None:  # at the first poll, an idle GPU may have failed weeks ago
            idle = gpus - {candidate.device.physical_gpu for candidate in live}
            earlier = dict.fromkeys(idle, -math.inf)
        first_seen = self._first_seen = {gpu: earlier.get(gpu, now) for gpu in gpus}
        recent = {
            device.physical_gpu
            for device in failed
            if reasons.CORDONED.code not in device.codes
            and now - first_seen[device.physical_gpu] < RECENT_SECONDS
        }
        with_work_to_move = {
            candidate.device.physical_gpu
            for candidate in live
            if not self._reason_to_leave(candidate)
        }
        return len(recent | with_work_to_move)

    def _is_certain(self, candidate: RescueCandidate, now: float) -> bool:
        """Whether the task surely has this device, and the fault will not clear by itself."""
        device, started = candidate.device, candidate.started
        has_lasted = now - self._failed_since[device.node_id, device.uuid] >= MIN_FAULT_SECONDS
        is_old_enough = started is not None and now - started >= MIN_TASK_AGE_SECONDS
        return is_old_enough and (has_lasted or _is_permanent(device))


def find_candidates(
    failed: Mapping[DeviceKey, FailedDevice], allocations: Iterable[Allocation]
) -> Iterator[RescueCandidate]:
    """One for each allocation that has a failed device.

    Of several such devices, one whose task has started comes first, then one that failed for good.
    """
    for allocation in allocations:
        candidates = []
        for task, group, device_id in allocation.devices:
            device = failed.get((allocation.node_id, group, device_id))
            if device and device.harms(allocation):
                state = (allocation.task_states or {}).get(task)
                started = state.first_started if state and state.state != "dead" else None
                candidates.append(RescueCandidate(allocation, device, started))
        if candidates:
            yield max(
                candidates,
                key=lambda candidate: (bool(candidate.started), _is_permanent(candidate.device)),
            )


def job_forbids(allocation: Allocation, job: Job | None) -> str | None:
    """What in the job itself rules a move out."""
    group = job.group(allocation.task_group) if job else None
    if not (job and group):
        return "its job cannot be read"
    if job.type not in ("batch", "service"):
        return f"Nomad would not replace an allocation of a {job.type} job"
    # The group's value overrides the job's. Any one task can opt the whole allocation out.
    inherited = (meta.nomad_gpu_rescue for meta in (group.meta, job.meta) if meta)
    choices = [next((choice for choice in inherited if choice is not None), None)]
    choices += (task.meta.nomad_gpu_rescue for task in group.tasks or () if task.meta)
    if any(choice.strip().lower() not in ("true", "1") for choice in choices if choice is not None):
        return "its job opts out"
    policy = group.reschedule_policy
    if job.type == "batch" and not (policy and (policy.attempts or policy.unlimited)):
        return "its job forbids rescheduling"
    return None


def _pci_address(instance: DeviceInstance) -> str | None:
    return instance.locality.pci_bus_id if instance.locality else None


def _is_permanent(device: FailedDevice) -> bool:
    return any(reasons.handling(code).permanent for code in device.codes)
