"""Whether the scheduler is sure to find room, for `rescue`. Whatever is in doubt counts as no."""

from msgspec.structs import replace

from nomad_gpu.api.jobs import TaskGroup
from nomad_gpu.api.models import NodeDeviceGroup
from nomad_gpu.cluster import shares
from nomad_gpu.cluster.scheduler import devices
from nomad_gpu.cluster.scheduler.device_constraints import IDS
from nomad_gpu.cluster.scheduler.needs import Needs, left_out
from nomad_gpu.cluster.scheduler.obstacles import free_choices, obstacles
from nomad_gpu.cluster.scheduler.room import Room


def doubt(needs: Needs, group: TaskGroup) -> str | None:
    """What the group uses, in words, that leaves it in doubt whether any node has room."""
    if any(distinct.constraint.operand == "distinct_property" for distinct in needs.distinct):
        return "distinct_property"
    # The scheduler judges one node for all of its class, though their IDs differ.
    constraints = (each for block in needs.blocks.values() for each in block.constraints or ())
    sides = (side for constraint in constraints for side in (constraint.left, constraint.right))
    if any(side == IDS or side.startswith("${device.attr.unique.") for side in sides):
        return "a constraint on device IDs"
    return left_out(group)


def surely_fits(needs: Needs, room: Room) -> bool:
    """For a group of which there is no `doubt`."""
    node = room.node.with_groups(each for each in room.node.groups if _is_backed(each, needs, room))
    room = replace(room, node=node)
    volumes = (feature.name for feature in needs.features if feature.kind.endswith("volume"))
    return (
        not obstacles(needs, room, ())
        and devices.always_fit(free_choices(needs, room))
        and not 0 < node.node_max_allocs <= len(room.uses)
        # A dynamic host volume has claims and access modes.
        and not any((node.host_volumes or {})[name].id for name in volumes)
    )


def _is_backed(group: NodeDeviceGroup, needs: Needs, room: Room) -> bool:
    """False for a spare group unless an idle GPU is left for it.

    It stays healthy for some seconds after a whole job has taken the last one, and the allocation
    may take that one itself.
    """
    if not shares.is_spare(group):
        return True
    held = room.held
    for gpus in shares.gpu_groups(room.node):
        idle = [
            each
            for each in shares.whole_gpus(gpus)
            if each.healthy and (gpus.key, each.id) not in held
        ]
        own = sum(each.count for each in needs.blocks.values() if devices.has_name(gpus, each.name))
        if shares.may_have_model(gpus, group.attribute("model")) and len(idle) > own:
            return True
    return False
