"""The task groups that wait for a GPU, and since when."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu.api.jobs import DeviceRequest, Job, TaskGroup
from nomad_gpu.api.models import Allocation, Evaluation, NomadNode, moment
from nomad_gpu.cluster import shares
from nomad_gpu.cluster.status import NodeHolders
from nomad_gpu.pool.groups import VENDOR


class WaitingGroup(Struct, frozen=True):
    """Allocations of one task group that have no GPU yet. `status --json` shows these fields."""

    namespace: str
    job_id: str
    task_group: str
    allocations: int
    wants: list[str]  # its `device` blocks, such as "2 x nvidia/gpu"
    devices: dict[str, int]  # what all of these allocations ask for, by the blocks' names
    priority: int
    since: datetime
    node: str | None = None  # where they are placed and wait. None if Nomad has not placed them


def unplaced(
    job: Job, queued: Mapping[str, int], evaluations: Collection[Evaluation]
) -> Iterator[WaitingGroup]:
    """The job's task groups that wait and ask for a GPU, even if they wait for something else.

    One of `evaluations` must be blocked or queued.
    """
    for group in job.task_groups or ():
        if (count := queued.get(group.name)) and gpu_requests(group):
            yield _waiting(job, group, count, _waits_since(group, evaluations))


def on_node(node: NomadNode, held: NodeHolders) -> list[Allocation]:
    """The allocations that are placed on the node, and wait there for a GPU."""
    holders = (each for key in shares.waiting_ids(node, held) for each in held.get(key, ()))
    return list({each.id: each for each in holders if each.is_wanted}.values())


def placed(job: Job, allocations: Iterable[tuple[str, Allocation]]) -> Iterator[WaitingGroup]:
    """`allocations` are those of the job that wait on a node, each after that node's name."""
    times = defaultdict(list)
    for node, allocation in allocations:
        times[allocation.task_group, node].append(allocation.create_time)
    for (name, node), created in sorted(times.items()):
        if group := job.group(name):
            yield replace(_waiting(job, group, len(created), min(created)), node=node)


def gpu_requests(group: TaskGroup) -> list[DeviceRequest]:
    return [
        request
        for request in group.requests
        if "gpu" in request.name.lower() or VENDOR in request.name.lower()
    ]


def oldest_first(groups: Iterable[WaitingGroup]) -> list[WaitingGroup]:
    return sorted(groups, key=lambda group: group.since)


def _waiting(job: Job, group: TaskGroup, count: int, since: int) -> WaitingGroup:
    requests, devices = gpu_requests(group), dict[str, int]()
    for request in requests:
        devices[request.name] = devices.get(request.name, 0) + count * request.count
    wants = list(map(str, requests))
    return WaitingGroup(
        job.namespace, job.id, group.name, count, wants, devices, job.priority, moment(since)
    )


def _waits_since(group: TaskGroup, evaluations: Collection[Evaluation]) -> int:
    """When the scheduler first failed to place the group, since it last placed all of it.

    The blocked evaluation's own time would not do: each new evaluation of the job replaces it.
    """

    def has_failed(evaluation: Evaluation) -> bool:
        return group.name in (evaluation.failures or {})

    successes = (each for each in evaluations if each.status == "complete" and not has_failed(each))
    placed_at = max((each.modify_index for each in successes), default=0)
    return min(
        each.create_time
        for each in evaluations
        if each.is_waiting or (has_failed(each) and each.create_index > placed_at)
    )
