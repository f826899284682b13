"""Models a node that has `memory_on_demand` as one that offers each GPU in both forms at once.

What such a node lists changes with every job, so it cannot show what would fit if a job ended. In
the model each GPU has its whole ID and a group of GiB, and whoever holds either holds the other.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from nomad_gpu.api.models import DeviceAttribute, DeviceId, DeviceInstance, NodeDeviceGroup
from nomad_gpu.cluster import shares
from nomad_gpu.cluster.scheduler.room import Room, Use
from nomad_gpu.pool import ids
from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.listings import GPU_TYPE, MEMORY_TYPE

_DRIVERS_MIB = 1024  # more than the driver keeps of a GPU's memory


def modelled(room: Room) -> Room:
    """A node with no share group is unchanged."""
    node = room.node
    if not any(map(shares.is_share_group, node.groups)):
        return room
    spares, behind = list(filter(shares.is_spare, node.groups)), shares.by_gpu(node)
    groups = [_without_shares(each) for each in node.groups if not shares.is_share_group(each)]
    overlaps: dict[DeviceId, frozenset[DeviceId]] = {}
    in_model: dict[DeviceId, frozenset[DeviceId]] = {}  # what each held share stands for
    held = room.held
    for group, gpu in _whole_gpus(room):
        whole, own = (group.key, gpu.id), behind.get(gpu.uuid or "", {})
        models = {ids.model_of_share_group(key[2]) for key, _ in own}
        in_gib = [
            _in_gib(gpu, spare)
            for spare in spares
            if shares.may_have_model(group, spare.attribute("model"))
            and (not models or ids.model_of_share_group(spare.name) in models)
        ]
        groups += in_gib
        gib = [(each.key, instance.id) for each in in_gib for instance in each.instances or ()]
        overlaps |= {whole: frozenset(gib)} | dict.fromkeys(gib, frozenset([whole]))
        for number, share in enumerate(each for each in own if each in held):
            in_model[share] = frozenset([whole, *gib[number : number + 1]])
    waiting = shares.waiting_ids(node, held)
    also = overlaps | in_model
    uses = tuple(_use(use, also, waiting) for use in room.uses)
    return replace(room, node=node.with_groups(groups), uses=uses, overlaps=overlaps, listed=node)


def as_listed(room: Room) -> Room:
    """The node as the servers know it, with the allocations of `room`."""
    return replace(room, node=room.listed, overlaps={}, listed=None) if room.listed else room


def with_setting(room: Room) -> Room | None:
    """The model of the node if it had `memory_on_demand`, and its idle GPUs were not in
    `memory_gpu_ids`. None if it has the setting, or another plugin."""
    ours = [group for group in shares.gpu_groups(room.node) if group.attribute("healthy_count")]
    if room.listed or not ours:
        return None
    groups = {group.key: group for group in room.node.groups}
    for group in (group for group in ours if is_idle_by_the_gib(group, room)):
        whole = replace(group, type=GPU_TYPE, name=group.attribute("model") or group.name)
        gpu = DeviceInstance(id=ids.uuid_of((group.instances or [])[0].id), healthy=True)
        whole = groups.get(whole.key, replace(whole, instances=[]))
        groups[whole.key] = replace(whole, instances=[*(whole.instances or ()), gpu])
        del groups[group.key]
    changed = replace(room, node=room.node.with_groups(groups.values()))
    spares = {spare.key: spare for group, _ in _whole_gpus(changed) if (spare := _spare(group))}
    if not spares:
        return None
    return modelled(replace(room, node=room.node.with_groups((groups | spares).values())))


def is_idle_by_the_gib(group: NodeDeviceGroup, room: Room) -> bool:
    """Whether it is the group of a GPU in `memory_gpu_ids` that is sound, and that nobody holds."""
    return (
        group.key[:2] == (VENDOR, MEMORY_TYPE)
        and not shares.is_share_group(group)
        and bool(group.instances)
        and all(instance.healthy for instance in group.instances or ())
        and not any(key == group.key for use in room.uses for key, _ in use.devices)
    )


def _whole_gpus(room: Room) -> Iterator[tuple[NodeDeviceGroup, DeviceInstance]]:
    for group in shares.gpu_groups(room.node):
        yield from ((group, gpu) for gpu in shares.whole_gpus(group))


def _without_shares(group: NodeDeviceGroup) -> NodeDeviceGroup:
    instances = [replace(each, healthy=each.is_sound) for each in group.instances or ()]
    return replace(group, instances=instances)


def _in_gib(gpu: DeviceInstance, spare: NodeDeviceGroup) -> NodeDeviceGroup:
    """Its IDs begin with the GPU's own, so that a step which mends the GPU mends them too."""
    like = replace(gpu, healthy=gpu.is_sound)
    gib = range(int(spare.attribute("gib") or 0))
    instances = [replace(like, id=ids.stable_id(ids.share_id(0, n), gpu.id)) for n in gib]
    attributes = (spare.attributes or {}) | {"spare": DeviceAttribute(flag=not gpu.serves_shares)}
    return replace(spare, instances=instances, attributes=attributes)


def _use(use: Use, also: Mapping[DeviceId, frozenset[DeviceId]], waiting: set[DeviceId]) -> Use:
    devices = use.devices.union(*(also.get(each, ()) for each in use.devices))
    return replace(use, devices=devices, waits_for=use.devices & waiting)


def _spare(group: NodeDeviceGroup) -> NodeDeviceGroup | None:
    """The spare that the plugin would list for these whole GPUs, or a slightly smaller one."""
    attributes = group.attributes or {}
    if "memory" not in attributes or group.attribute("unified_memory") == "true":
        return None
    gib = (int(attributes["memory"].number or 0) - _DRIVERS_MIB) // 1024
    return NodeDeviceGroup(
        vendor=VENDOR,
        type=MEMORY_TYPE,
        name=ids.share_group_name(group.attribute("model") or group.name, 0),
        attributes=attributes
        | {"spare": DeviceAttribute(flag=True), "gib": DeviceAttribute(integer=gib)},
    )
