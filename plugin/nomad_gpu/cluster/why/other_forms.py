"""Statements on GPUs that serve in another form than the one that a task group asks for."""

from collections.abc import Collection, Iterator, Mapping

from nomad_gpu.api.jobs import DeviceRequest
from nomad_gpu.cluster import shares
from nomad_gpu.cluster.scheduler import devices
from nomad_gpu.cluster.scheduler.needs import Needs
from nomad_gpu.cluster.scheduler.obstacles import Check, obstacles
from nomad_gpu.cluster.scheduler.room import Room
from nomad_gpu.cluster.why import pool
from nomad_gpu.cluster.why.findings import Statement
from nomad_gpu.cluster.why.names import name_some
from nomad_gpu.cluster.why.remedies import is_by_the_gib, name_for_mig
from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.listings import MEMORY_TYPE


def idle_by_the_gib(needs: Needs, rooms: Collection[Room]) -> tuple[tuple[str, str], ...]:
    """`status` counts these GPUs as free, but a block for whole GPUs cannot have them."""
    if any(is_by_the_gib(request, room) for request in needs.blocks.values() for room in rooms):
        return ()
    return tuple(
        (room.node.id, group.name)
        for room in rooms
        for group in room.node.groups
        if not room.node.closed and pool.is_idle_by_the_gib(group, room)
    )


def only_by_the_gib(node_names: Collection[str]) -> str:
    subject = "1 free GPU is" if len(node_names) == 1 else f"{len(node_names)} free GPUs are"
    return (
        f"{subject} offered only by the GiB, on {name_some(node_names)}: "
        f'that takes `device "{VENDOR}/{MEMORY_TYPE}"`, whose count is GiB'
    )


def mig_devices(request: DeviceRequest, rooms: Collection[Room]) -> Iterator[str]:
    """A job that was written for `mig_type = "gpu"` may be waiting for these."""
    names = [(name, room.node.name) for room in rooms if (name := name_for_mig(request, room))]
    for name in sorted({name for name, _ in names}):
        nodes = name_some(node for other, node in names if other == name)
        yield (
            f'MIG devices on {nodes} would suit it, but only if it asks for "{name}", '
            'or their node sets mig_type = "gpu"'
        )


def in_the_pool(finding: Statement, needs: Needs, rooms: Mapping[str, Room]) -> Iterator[str]:
    """What `memory_on_demand` has to do with a block for which too little is free."""
    if finding.obstacle.check is not Check.FREE_DEVICES or finding.obstacle.block is None:
        return
    request = needs.blocks[finding.obstacle.block]
    pools = [rooms[node_id] for node_id in finding.node_ids if rooms[node_id].listed]
    if full := [
        room.node.name
        for room in pools
        if any(shares.is_share_group(each.group) for each in devices.matches(request, room.node))
    ]:
        yield f"no GPU that suits it is idle on {name_some(full)}, to be turned over to shares"
    elif serving := [room.node.name for room in pools for _ in _serving_shares(request, room)]:
        subject = "1 GPU serves" if len(serving) == 1 else f"{len(serving)} GPUs serve"
        yield (
            f"{subject} shares now, on {name_some(serving)}: such a GPU is whole again within 30 s "
            "of its last share's end, and no priority takes it sooner"
        )


def not_yet_offered(needs: Needs, rooms: Collection[Room]) -> str | None:
    """These nodes have room. This says why the servers see none, if that is so of all."""
    if not all(room.listed and obstacles(needs, pool.as_listed(room), rooms) for room in rooms):
        return None
    return (
        f"there is room on {name_some(room.node.name for room in rooms)}, but it is not offered "
        "yet: a GPU takes up to 30 s to pass between whole jobs and shares"
    )


def setting_would_help(needs: Needs, rooms: Collection[Room]) -> Iterator[str]:
    """For a group that fits nowhere. `memory_on_demand` helps where it would make room now, or
    where it would let a group that can never run have its turn."""

    def is_only_busy(room: Room) -> bool:
        found = obstacles(needs, room, rooms)
        return all(obstacle.check.rank >= Check.FREE_DEVICES.rank for obstacle in found)

    names = (request.name for request in needs.blocks.values())
    wants_gib = any(MEMORY_TYPE in name.split("/", 2)[:2] for name in names)
    idle = {node_id for node_id, _ in idle_by_the_gib(needs, rooms)}
    asked = (room for room in rooms if wants_gib or room.node.id in idle)
    changed = list(filter(None, map(pool.with_setting, asked)))
    setting = "the plugin's memory_on_demand = true"
    if not wants_gib:
        setting += ", and those GPUs out of memory_gpu_ids"
    effect = "so that any GPU serves whole jobs or shares, as they come"
    if fitting := [room.node.name for room in changed if not obstacles(needs, room, rooms)]:
        yield f"it would fit on {name_some(fitting)} with {setting}, {effect}"
    elif (busy := list(filter(is_only_busy, changed))) and not any(map(is_only_busy, rooms)):
        nodes = name_some(room.node.name for room in busy)
        yield f"it would have its turn on {nodes} with {setting}, {effect}"


def _serving_shares(request: DeviceRequest, room: Room) -> Iterator[str]:
    for match in devices.matches(request, room.node):
        for instance in match.group.instances or ():
            if instance.serves_shares and (match.group.key, instance.id) in match.healthy:
                yield instance.id
