"""An allocation that Nomad has placed, and that waits on its node for a GPU."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from nomad_gpu.cluster import shares
from nomad_gpu.cluster.scheduler.amounts import Amounts
from nomad_gpu.cluster.scheduler.needs import Needs
from nomad_gpu.cluster.scheduler.obstacles import obstacles
from nomad_gpu.cluster.scheduler.room import Room, Use
from nomad_gpu.cluster.why import findings, other_forms, pool, steps
from nomad_gpu.cluster.why.names import name_some
from nomad_gpu.cluster.why.remedies import make_room
from nomad_gpu.cluster.why.steps import Step
from nomad_gpu.pool.ids import model_of_share_group


class NodeWait(NamedTuple):
    statements: list[str]
    advice: list[Step]


def waiting_uses(needs: Needs, room: Room) -> list[Use]:
    own = (use for use in room.uses if (use.job, use.group) == (needs.job.key, needs.group))
    return [use for use in own if use.waits_for and not use.stopping]


def describe(needs: Needs, room: Room, rooms: Mapping[str, Room]) -> NodeWait:
    """For a node that has `waiting_uses`. The advice is for the first of them."""
    first, *others = uses = waiting_uses(needs, room)
    node, short_ids = room.node, name_some(use.alloc_id[:8] for use in uses)
    statements = [
        f"allocations {short_ids} are placed on {node.name}, and wait there for a GPU"
        if others
        else f"allocation {short_ids} is placed on {node.name}, and waits there for a GPU"
    ]
    without = replace(room, uses=tuple(use for use in room.uses if use is not first))
    gpu_needs, gpus = _only_gpus(needs, without, first)
    if not (found := obstacles(gpu_needs, gpus, ())):
        return NodeWait([*statements, "one has room now, so it should start within 30 s"], [])
    (finding,) = findings.gather(gpu_needs, [(gpus, found[0])])
    statements.append(findings.describe(finding, gpu_needs, {node.id: gpus}))
    statements += other_forms.in_the_pool(finding, gpu_needs, {node.id: gpus})
    cluster = [without, *(other for other in rooms.values() if other is not room)]
    if with_room := [
        other.node.name
        for other in cluster[1:]
        if not any(obstacles(needs, view, cluster) for view in (other, pool.as_listed(other)))
    ]:
        statements.append(f"there is room for it on {name_some(with_room)}")
        move = steps.MoveAllocation(needs.job.namespace, first.alloc_id, node.name)
        return NodeWait(statements, [move])
    return NodeWait(statements, make_room(gpu_needs, gpus, (), may_edit=True) or [])


def _only_gpus(needs: Needs, room: Room, waiting: Use) -> tuple[Needs, Room]:
    """The allocation has all else that it needs, and its share's model is settled."""
    models = {model_of_share_group(key[2]) for key, _ in waiting.waits_for}
    groups = (
        group
        for group in room.node.groups
        if not shares.is_share_group(group) or model_of_share_group(group.name) in models
    )
    node = replace(room.node.with_groups(groups), drain=False, scheduling_eligibility="eligible")
    gpu_needs = replace(needs, constraints=(), distinct=(), features=(), amounts=Amounts())
    gpu_needs = replace(gpu_needs, ports=frozenset(), datacenters=("*",), node_pool="")
    return gpu_needs, replace(room, node=node)
