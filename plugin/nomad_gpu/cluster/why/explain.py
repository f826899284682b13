"""Explains each task group of a job: its cause, the findings behind that, and the advice."""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from nomad_gpu.api.jobs import Job, TaskGroup
from nomad_gpu.api.models import Evaluation, PlacementFailure
from nomad_gpu.cluster.scheduler.needs import Needs, left_out, needs_of
from nomad_gpu.cluster.scheduler.obstacles import Check, Obstacle, obstacles
from nomad_gpu.cluster.scheduler.room import Room
from nomad_gpu.cluster.why import findings, on_node, other_forms, pool, steps, unreserved, updates
from nomad_gpu.cluster.why.advice import advise
from nomad_gpu.cluster.why.findings import Statement
from nomad_gpu.cluster.why.names import name_some
from nomad_gpu.cluster.why.steps import Step

WaitCause = Literal[
    "no-device-block",
    "no-such-device",
    "constraint-never-holds",
    "constraint-fails",
    "too-many",
    "unhealthy",
    "busy",
    "not-together",
    "nodes-unavailable",
    "not-the-gpus",
    "queued",
    "waiting-for-gpu",
    "placed",
    "not-running",
    "fits",
]
# For any other check, the cause is "not-the-gpus".
_CAUSES: dict[Check, WaitCause] = {
    Check.DEVICE_NAME: "no-such-device",
    Check.DEVICE_CONSTRAINT: "constraint-fails",
    Check.DEVICE_COUNT: "too-many",
    Check.DEVICES_TOGETHER: "not-together",
    Check.DATACENTER: "nodes-unavailable",
    Check.NODE_POOL: "nodes-unavailable",
    Check.CLOSED: "nodes-unavailable",
    Check.HEALTH: "unhealthy",
    Check.FREE_DEVICES: "busy",
    Check.FREE_TOGETHER: "not-together",
}
_MAX_FINDINGS = 6
_QUEUED = "the scheduler has yet to look at it, as while it is in its node pool's batch queue"
_NO_CHILD_WAITS = "none of its children waits, so this is what a new one would meet"
_IF_NOT_OFFERED = (
    "wait; if this lasts, see `nomad-gpu doctor` there, since shares need known holders and a GPU "
    "that is not in exclusive compute mode"
)
_UPDATES = {
    "rolling": "its older version still runs, and gives up its room one allocation at a time",
    "canaries": "its older version still runs, and a canary needs room beside that",
}


class Progress(NamedTuple):
    """How far Nomad has come with a task group."""

    placed: int
    waiting: int
    failure: PlacementFailure | None  # the scheduler's account of those that wait
    is_queued: bool  # the scheduler has yet to look at the job
    update: str | None = None  # a key of `_UPDATES`. The counts are then of the new version


class Explanation(Struct, frozen=True):
    cause: WaitCause
    statements: tuple[str, ...]
    remedy: str | None = None
    device: str | None = None  # the `device` block, if the cause concerns only one
    steps: tuple[Step, ...] = ()  # what `remedy` says, as data
    # The rest is what `statements` say, as data.
    placed: int = 0
    findings: tuple[Statement, ...] = ()
    idle_by_the_gib: tuple[tuple[str, str], ...] = ()  # each GPU's node ID and group name


def progress(
    job: Job,
    group: TaskGroup,
    rooms: Collection[Room],
    evaluations: Collection[Evaluation],
    queued: int,
    *,
    has_canaries: bool,
) -> Progress:
    """`queued` is the job summary's count of the group's waiting allocations."""
    own = updates.own_uses(job, group, rooms)
    old = updates.outdated(job, own) if queued else []
    update = ("canaries" if has_canaries else "rolling") if old else None
    placed = len(own) - len(old)
    is_queued = any(evaluation.is_queued for evaluation in evaluations)
    # A system job need not have a blocked evaluation, so its latest of any status counts.
    relevant = (each for each in evaluations if each.status == "blocked" or job.is_system)
    latest = max(relevant, key=lambda evaluation: evaluation.modify_index, default=None)
    failure = ((latest and latest.failures) or {}).get(group.name)
    if job.is_system:
        waiting = int(bool(failure and failure.dimension_exhausted) or not placed)
    elif is_queued or job.is_parent or (update == "rolling" and job.type == "service"):
        waiting = max(group.count - placed, 0)
    else:
        waiting = queued
    failure = failure if waiting and not is_queued else None
    return Progress(placed, waiting, failure, is_queued, update)


def explain_job(
    job: Job, rooms: Mapping[str, Room], by_group: Mapping[str, Progress]
) -> Iterator[tuple[str, Explanation]]:
    """Each explanation, after the name of its task group."""
    rooms = {node_id: pool.modelled(room) for node_id, room in rooms.items()}
    advised = dict(rooms)  # each group's advice leaves alone the room that earlier groups will take
    for group in job.task_groups or ():
        state, needs = by_group[group.name], needs_of(job, group)
        on_nodes = _waiting_on_nodes(needs, rooms, state)
        yield from ((group.name, each) for each in on_nodes)
        if explanation := _not_waiting(job, group, state):
            if not on_nodes:
                yield group.name, explanation
            continue
        if state.update:
            advice, advised = updates.advise_update(
                job, group, advised, state.waiting, canaries=state.update == "canaries"
            )
        else:
            advice, advised = advise(needs, advised, state.waiting, state.placed)
        seen = updates.rooms_for_next(job, group, rooms) if state.update == "rolling" else rooms
        yield from ((group.name, each) for each in _explain_waiting(needs, seen, state, advice))


def _not_waiting(job: Job, group: TaskGroup, state: Progress) -> Explanation | None:
    if job.stop or (job.status == "dead" and not (state.failure or state.is_queued)):
        return Explanation(
            "not-running", ("the job has been stopped, or has ended",), "run it again"
        )
    if not group.requests:
        remedy = 'to reserve one, add `device "nvidia/gpu" {}` to a task\'s resources'
        return Explanation("no-device-block", unreserved.describe(group), remedy)
    if state.waiting:
        return None
    if state.placed:
        remedy = "if a task does not start, see its events in `nomad alloc status`"
        return Explanation("placed", ("it has its devices",), remedy, placed=state.placed)
    details = "none of its allocations runs, or waits for a node"
    return Explanation("not-running", (details,), "see how they ended in `nomad job status`")


def _waiting_on_nodes(
    needs: Needs, rooms: Mapping[str, Room], state: Progress
) -> list[Explanation]:
    """One for each of the first few nodes on which allocations of the group wait for a GPU."""
    nodes = [room for room in rooms.values() if on_node.waiting_uses(needs, room)]
    return [
        Explanation(
            "waiting-for-gpu", tuple(said), _words(advice), None, tuple(advice), state.placed
        )
        for said, advice in (on_node.describe(needs, room, rooms) for room in nodes[:_MAX_FINDINGS])
    ]


def _explain_waiting(
    needs: Needs, rooms: Mapping[str, Room], state: Progress, advice: list[Step]
) -> list[Explanation]:
    by_room = [
        (room, obstacles(needs, room, rooms.values()))
        for room in rooms.values()
        if room.node.groups
    ]
    if not by_room:
        remedy = "run `nomad-gpu doctor` on a node that has a GPU"
        return [Explanation("no-such-device", ("no node has any device",), remedy)]
    if with_room := [room for room, found in by_room if not found]:
        return [_has_room(needs, with_room, state, advice)]
    if state.update and not advice and updates.fits_without_old(needs, rooms):
        advice = [steps.RunAgain()]
    if any(_goes_unnoticed(step, needs.job) for step in advice):
        advice = _with_evaluation(advice, needs.job)
    # Each block that is wrong in itself gets an explanation, and the last one has all the advice.
    lists = [first for number in needs.blocks if (first := _never_served(number, by_room))]
    *others, last = lists or [[(room, found[0]) for room, found in by_room]]
    return [
        *(_from_obstacles(needs, rooms, state, first, []) for first in others),
        _from_obstacles(needs, rooms, state, last, advice),
    ]


def _goes_unnoticed(step: Step, job: Job) -> bool:
    """Whether the scheduler may not look at the job again by itself after this step.

    It does when an allocation ends, unless the job is a system job. It does not for every change to
    a node: a new host volume goes unnoticed, and so can the end of a drain.
    """
    if job.is_parent:  # no child waits, and Nomad refuses to evaluate the parent
        return False
    is_end = isinstance(step, steps.EndJob | steps.AwaitUnreadable)
    return job.is_system if is_end else isinstance(step, steps.NodeStep)


def _with_evaluation(advice: list[Step], job: Job) -> list[Step]:
    """It comes after all steps but the wait for the job's own allocations."""
    return sorted([*advice, steps.Evaluate(job.key)], key=lambda s: isinstance(s, steps.AwaitOwn))


def _never_served(
    block: int, by_room: Collection[tuple[Room, list[Obstacle]]]
) -> list[tuple[Room, Obstacle]] | None:
    """Each node's obstacle, if none could serve this block even when idle and healthy."""
    lasting = [
        (room, obstacle)
        for room, found in by_room
        for obstacle in found
        if obstacle.block == block and obstacle.check.rank <= Check.DEVICE_COUNT.rank
    ]
    return lasting if len(lasting) == len(by_room) else None


def _from_obstacles(
    needs: Needs,
    rooms: Mapping[str, Room],
    state: Progress,
    first_obstacles: list[tuple[Room, Obstacle]],
    advice: list[Step],
) -> Explanation:
    """The cause is the obstacle of the nodes that come nearest to taking an allocation."""
    nearest, *others = findings.gather(needs, first_obstacles)
    # That a node has other kinds of device is worth saying only if all have.
    others = [each for each in others if each.obstacle.check is not Check.DEVICE_NAME]
    shown = (nearest, *others[: _MAX_FINDINGS - 1])
    cause = _CAUSES.get(nearest.obstacle.check, "not-the-gpus")
    if findings.mistake(nearest, needs, rooms.values()):
        cause = "constraint-never-holds"
    sentences = [
        *_so_far(needs.job, state),
        *(findings.describe(each, needs, rooms) for each in shown),
    ]
    sentences += other_forms.in_the_pool(nearest, needs, rooms)
    if idle := other_forms.idle_by_the_gib(needs, rooms.values()):
        sentences.append(
            other_forms.only_by_the_gib([rooms[node_id].node.name for node_id, _ in idle])
        )
    if nearest.obstacle.block is not None:
        sentences += other_forms.mig_devices(needs.blocks[nearest.obstacle.block], rooms.values())
    sentences += other_forms.setting_would_help(needs, rooms.values())
    group = needs.job.group(needs.group)
    if group and (unchecked := left_out(group)) and nearest.holders:
        sentences.append(f"it uses {unchecked}, which may also stop it; check that first")
        sentences += _recorded(state.failure)
    block = nearest.obstacle.block
    device = None if block is None else str(needs.blocks[block])
    return Explanation(
        cause, tuple(sentences), _words(advice), device, tuple(advice), state.placed, shown, idle
    )


def _has_room(
    needs: Needs, with_room: list[Room], state: Progress, advice: list[Step]
) -> Explanation:
    """Nothing that `scheduler` knows of keeps one more allocation off these nodes."""
    if not_yet := other_forms.not_yet_offered(needs, with_room):
        said = (*_so_far(needs.job, state), not_yet)
        remedy = _words(advice) or _IF_NOT_OFFERED
        return Explanation("busy", said, remedy, None, tuple(advice), state.placed)
    free = f"enough GPUs are free for one more on {name_some(room.node.name for room in with_room)}"
    sentences = [*_so_far(needs.job, state), free]
    if not state.failure:
        cause: WaitCause = "queued" if state.is_queued else "fits"
        return Explanation(
            cause, tuple(sentences), _words(advice), None, tuple(advice), state.placed
        )
    sentences += _recorded(state.failure)
    advice = _with_evaluation(advice, needs.job)
    remedy = f"{_words(advice)}; if it still waits, see to what the scheduler reports"
    return Explanation("not-the-gpus", tuple(sentences), remedy, None, tuple(advice), state.placed)


def _recorded(failure: PlacementFailure | None) -> Iterator[str]:
    """The scheduler's own account, if it gave one."""
    failure = failure or PlacementFailure()
    filtered, exhausted = failure.constraint_filtered or {}, failure.dimension_exhausted or {}
    recorded = [f"{count} ruled out by {constraint}" for constraint, count in filtered.items()]
    recorded += [f"{count} short of {dimension}" for dimension, count in exhausted.items()]
    recorded += [f"the quota is spent ({limit})" for limit in failure.quota_exhausted or ()]
    if recorded:
        yield f"of the nodes that the scheduler last tried: {'; '.join(recorded)}"


def _so_far(job: Job, state: Progress) -> Iterator[str]:
    if job.is_parent:
        yield _NO_CHILD_WAITS
    if state.update:
        yield _UPDATES[state.update]
    if state.is_queued:
        yield _QUEUED
    if state.placed:
        verbs = "is placed and holds" if state.placed == 1 else "are placed and hold"
        yield f"{state.placed} of {state.placed + state.waiting} {verbs} GPUs"


def _words(advice: Collection[Step]) -> str | None:
    texts = list(map(str, advice))
    if len(texts) > 1:
        texts = [f"({number}) {text}" for number, text in enumerate(texts, 1)]
    return "; ".join(texts) or None
