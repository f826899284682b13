"""Decides which allocations `rescue` may move because they wait on their node for a GPU."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from nomad_gpu.api.jobs import Job
from nomad_gpu.api.models import Allocation, DeviceId, NomadNode
from nomad_gpu.cluster import shares
from nomad_gpu.cluster.rescue_rules import job_forbids

# The servers can show an ID as waiting for some seconds after its task has a GPU.
MIN_AGE_SECONDS = 30.0
# A stop frees the allocation's IDs, so the scheduler may put its replacement on the same ones.
MAX_RETURNS = 3


class NodeQueue(NamedTuple):
    node: str
    ids: set[DeviceId]  # those whose tasks wait


class WaitingAllocation(NamedTuple):
    allocation: Allocation
    node: str
    returns: int  # how many that it stands in for were stopped on this node before they started


def queues(node: NomadNode) -> dict[str, NodeQueue]:
    """By the node's ID. Empty if no task waits there."""
    ids = shares.waiting_ids(node)
    return {node.id: NodeQueue(node.name, ids)} if ids else {}


def find_waiting(
    by_node: Mapping[str, NodeQueue], allocations: Collection[Allocation], now: float
) -> Iterator[WaitingAllocation]:
    """Oldest first, and only those that a stop would cost no work. `allocations` has ended ones
    too, and all have their task states."""
    unstarted = [each for each in allocations if each.node_id in by_node and not _has_begun(each)]
    stops = Counter(_line(each) for each in unstarted if each.desired_transition.migrate)
    for allocation in sorted(unstarted, key=lambda each: each.create_time):
        queue = by_node[allocation.node_id]
        if (
            allocation.is_wanted
            and now - allocation.create_time / 1e9 >= MIN_AGE_SECONDS
            and any((group, device_id) in queue.ids for _, group, device_id in allocation.devices)
        ):
            yield WaitingAllocation(allocation, queue.node, stops[_line(allocation)])


def reason_to_leave(waiting: WaitingAllocation, job: Job | None) -> str | None:
    if waiting.returns >= MAX_RETURNS:
        return f"Nomad has placed it there again after each of {waiting.returns} stops"
    return job_forbids(waiting.allocation, job)


def _line(allocation: Allocation) -> tuple[object, ...]:
    return allocation.node_id, allocation.job_key, allocation.name


def _has_begun(allocation: Allocation) -> bool:
    """Whether a main task has ever started, or any task that has a device."""
    resources = allocation.allocated_resources
    lifecycles = (resources and resources.task_lifecycles) or {}
    with_devices = {task for task, _, _ in allocation.devices}
    return any(
        state.first_started and (task in with_devices or not lifecycles.get(task))
        for task, state in (allocation.task_states or {}).items()
    )
