"""Reads from Nomad what `status` and `why` need, and applies their rules to it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from nomad_gpu.api.jobs import Job
from nomad_gpu.api.models import Allocation, DeviceId, Evaluation, NomadNode
from nomad_gpu.api.nomad import NomadClient, RefusedError, UnreadableError, in_parallel
from nomad_gpu.cluster import shares, status, waiting
from nomad_gpu.cluster.scheduler.needs import needs_of
from nomad_gpu.cluster.scheduler.node_constraints import needs_whole_node
from nomad_gpu.cluster.scheduler.room import JobKey, Room, Use, uses_by_node
from nomad_gpu.cluster.status import ClusterGpu, StatsById
from nomad_gpu.cluster.waiting import WaitingGroup
from nomad_gpu.cluster.why import explain, steps
from nomad_gpu.cluster.why.explain import Explanation
from nomad_gpu.cluster.why.names import name_some
from nomad_gpu.errors import NotFoundError
from nomad_gpu.text import printable

_MAX_WAITING_JOBS = 500  # each takes three requests
_WITH_NAMESPACE = re.compile(r"([a-zA-Z0-9-]{1,128})/(.+)", re.DOTALL)


class ClusterReport(NamedTuple):
    gpus: list[ClusterGpu]
    waiting: list[WaitingGroup]  # oldest first
    warnings: list[str]


class JobReport(NamedTuple):
    job: Job
    explanations: list[tuple[str, Explanation]]  # each after the name of its task group
    warnings: list[str]


def cluster_report(nomad: NomadClient, *, with_stats: bool) -> ClusterReport:
    """`with_stats` costs one more request for each node that has a GPU.

    So does a token that cannot read every namespace.
    """
    nomad.nodes_index()  # so that a token that cannot read nodes is told of that first
    allocations = list(nomad.allocations())
    held = status.holders(allocations)
    nodes: Iterable[NomadNode] = (node for node in nomad.nodes() if node.groups)
    stats, warnings = dict[str, StatsById](), list[str]()
    if not (sees_all := nomad.sees_every_job()) or with_stats:
        stats = _stats(nomad, nodes := list(nodes))
    if not sees_all:
        by_node, warnings = _held_by_stats(nodes, stats)
        for node_id, device_ids in by_node.items():
            held[node_id] = {device_id: [] for device_id in device_ids} | held.get(node_id, {})
    gpus, on_nodes = list[ClusterGpu](), defaultdict[JobKey, list[tuple[str, Allocation]]](list)
    for node in nodes:
        gpus += status.gpus_on(node, held)
        for allocation in waiting.on_node(node, held.get(node.id, {})):
            on_nodes[allocation.job_key].append((node.name, allocation))
    gpus.sort(key=lambda gpu: (gpu.node, gpu.node_id))
    if with_stats:
        gpus = [status.with_stats(gpu, stats.get(gpu.node_id, {})) for gpu in gpus]
    groups, unread_jobs = _waiting_groups(nomad, allocations, on_nodes)
    if unread_jobs:
        warnings.append(f"{unread_jobs} more jobs wait, for GPUs or something else")
    return ClusterReport(gpus, groups, warnings)


def job_report(nomad: NomadClient, namespace: str, name: str) -> JobReport:
    """`name` is a job's ID in `namespace`, or else NAMESPACE/ID.

    For a periodic or parameterized job, the report is about a child that waits, if one does.
    """
    job, blocked = _find_job(nomad, namespace, name), list(nomad.waiting_evaluations())
    job = _waiting_child(nomad, job, blocked) or job
    evaluations, queued = nomad.evaluations(job), nomad.queued(job)
    rooms, warnings = _rooms(nomad, job)
    with_canaries = nomad.groups_with_canaries(job) if any(queued.values()) else set()
    progress = {
        group.name: explain.progress(
            job,
            group,
            rooms.values(),
            evaluations,
            queued.get(group.name, 0),
            has_canaries=group.name in with_canaries,
        )
        for group in job.task_groups or ()
    }
    explanations = list(explain.explain_job(job, rooms, progress))
    advice = (step for _, explanation in explanations for step in explanation.steps)
    rivals = {(evaluation.namespace, evaluation.job_id) for evaluation in blocked}
    rivals = rivals.union(*map(_jobs_that_wait_on, rooms.values())) - {job.key}
    if rivals and any(not isinstance(step, steps.JobStep | steps.Evaluate) for step in advice):
        names = name_some(map("/".join, rivals))
        warnings.append(printable(f"other jobs wait too, and may get the room first: {names}"))
    return JobReport(job, explanations, warnings)


def _find_job(nomad: NomadClient, namespace: str, name: str) -> Job:
    """A job's ID can have slashes of its own, as a dispatched job's does, so both are tried."""
    keys = [(namespace, name)] if name else []
    if parts := _WITH_NAMESPACE.fullmatch(name):
        keys.append((parts[1], parts[2]))
    refusals = []
    for key in keys:
        try:
            if job := nomad.job(*key):
                return job
        except RefusedError as error:
            if error.status != 403:
                raise
            refusals.append(error)
    if refusals and len(refusals) == len(keys):
        raise refusals[0]
    places = " or ".join(f'"{job_id}" in namespace "{place}"' for place, job_id in keys) or '""'
    raise NotFoundError(
        printable(f"there is no job {places}{' that the token may read' if refusals else ''}"),
        "give its whole ID, as NAMESPACE/ID if it is in another namespace",
    )


def _rooms(nomad: NomadClient, job: Job) -> tuple[dict[str, Room], list[str]]:
    """By ID, each node that has a device or an allocation of the job. Also any warnings."""
    uses = uses_by_node(nomad.allocations())
    with_job = {key for key, on_node in uses.items() if any(use.job == job.key for use in on_node)}
    nodes = [node for node in nomad.nodes() if node.groups or node.id in with_job]
    if _reads_whole_nodes(job):
        nodes = list(filter(None, in_parallel(nomad.node, (node.id for node in nodes)).values()))
    warnings = list[str]()
    if not nomad.sees_every_job():
        by_node, warnings = _held_by_stats(nodes, _stats(nomad, nodes))
        for node_id, device_ids in by_node.items():
            readable = uses.get(node_id, ())
            if hidden := frozenset(device_ids).difference(*(use.devices for use in readable)):
                uses[node_id] = (*readable, Use(job=None, devices=hidden))
    nodes.sort(key=lambda node: node.name)
    return {node.id: Room(node, uses.get(node.id, ())) for node in nodes}, warnings


def _jobs_that_wait_on(room: Room) -> set[JobKey]:
    ids = shares.waiting_ids(room.node)
    return {use.job for use in room.uses if use.job and use.devices & ids and not use.stopping}


def _reads_whole_nodes(job: Job) -> bool:
    """Whether it takes a request for each node to judge the job's constraints."""
    for needs in (needs_of(job, group) for group in job.task_groups or () if group.requests):
        in_blocks = (each for block in needs.blocks.values() for each in block.constraints or ())
        distinct = (each.constraint for each in needs.distinct)
        if any(map(needs_whole_node, (*needs.constraints, *in_blocks, *distinct))):
            return True
    return False


def _stats(nomad: NomadClient, nodes: Iterable[NomadNode]) -> dict[str, StatsById]:
    ready = (node.id for node in nodes if node.groups and node.status == "ready")
    return in_parallel(lambda node_id: nomad.stats(node_id).by_id, ready)


def _held_by_stats(
    nodes: Iterable[NomadNode], stats: Mapping[str, StatsById]
) -> tuple[dict[str, set[DeviceId]], list[str]]:
    """The held device IDs by node ID, and a warning if some nodes' stats do not say."""
    by_node, silent = {}, []
    for node in (node for node in nodes if node.id in stats):
        if (device_ids := status.held_by_stats(node, stats[node.id])) is None:
            silent.append(node.name)
        else:
            by_node[node.id] = device_ids
    warning = (
        f"the token may not read every namespace, and the stats of {name_some(silent)} do not say "
        "what is held, so GPUs that other namespaces hold there look free"
    )
    return by_node, [printable(warning)] if silent else []


def _waiting_groups(
    nomad: NomadClient,
    allocations: Iterable[Allocation],
    on_nodes: Mapping[JobKey, list[tuple[str, Allocation]]],
) -> tuple[list[WaitingGroup], int]:
    """The task groups that wait and ask for GPUs, and how many waiting jobs were left unread."""
    by_job: dict[JobKey, list[Evaluation]] = {key: [] for key in on_nodes}
    for evaluation in sorted(nomad.waiting_evaluations(), key=lambda each: each.create_time):
        by_job.setdefault((evaluation.namespace, evaluation.job_id), []).append(evaluation)
    placed = Counter((each.job_key, each.task_group) for each in allocations)

    def unplaced(job: Job) -> list[WaitingGroup]:
        groups = job.task_groups or ()
        if job.stop or not (by_job[job.key] and any(map(waiting.gpu_requests, groups))):
            return []
        if any(evaluation.is_queued for evaluation in by_job[job.key]):
            # The job's summary counts only what the scheduler has tried to place.
            queued = {each.name: max(each.count - placed[job.key, each.name], 0) for each in groups}
        else:
            queued = nomad.queued(job)
        return list(waiting.unplaced(job, queued, [*by_job[job.key], *nomad.evaluations(job)]))

    def read(key: JobKey) -> list[WaitingGroup] | None:
        try:
            job = nomad.job(*key)
            return [*waiting.placed(job, on_nodes.get(key, ())), *unplaced(job)] if job else []
        except RefusedError as error:
            return [] if error.status == 404 else None  # it may have been purged meanwhile
        except UnreadableError:
            return None

    answers = in_parallel(read, list(by_job)[:_MAX_WAITING_JOBS]).values()
    were_read = [groups for groups in answers if groups is not None]
    return waiting.oldest_first(chain.from_iterable(were_read)), len(by_job) - len(were_read)


def _waiting_child(nomad: NomadClient, job: Job, blocked: Collection[Evaluation]) -> Job | None:
    prefixes = f"{job.id}/periodic-", f"{job.id}/dispatch-"
    for evaluation in blocked if job.is_parent else ():
        if evaluation.namespace == job.namespace and evaluation.job_id.startswith(prefixes):
            return nomad.job(job.namespace, evaluation.job_id)
    return None
