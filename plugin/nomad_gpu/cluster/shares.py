"""Reads a node that has `memory_on_demand`.

Each of its GPUs is listed once among the whole GPUs, whatever it serves. Its share groups are no
GPUs: only the description of a share's ID says which GPU is behind it, if any is.
"""

from collections import defaultdict
from collections.abc import Container

from nomad_gpu.api.models import DeviceId, DeviceInstance, NodeDeviceGroup, NomadNode
from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.ids import is_mig_device, uuid_of
from nomad_gpu.pool.listings import MEMORY_TYPE


def is_share_group(group: NodeDeviceGroup) -> bool:
    return group.key[:2] == (VENDOR, MEMORY_TYPE) and group.attribute("spare") is not None


def is_spare(group: NodeDeviceGroup) -> bool:
    """Whether it is the share group in which a placement turns an idle GPU over to shares."""
    return is_share_group(group) and group.attribute("spare") == "true"


def gpu_groups(node: NomadNode) -> list[NodeDeviceGroup]:
    """The groups that have each of the node's NVIDIA GPUs and MIG devices once."""
    return [each for each in node.groups if each.vendor == VENDOR and not is_share_group(each)]


def whole_gpus(group: NodeDeviceGroup) -> list[DeviceInstance]:
    """Only these can serve shares: no MIG device can, and no GPU that has several IDs."""
    instances = group.instances or ()
    return [
        each for each in instances if each.id == uuid_of(each.id) and not is_mig_device(each.id)
    ]


def by_gpu(node: NomadNode) -> dict[str, dict[DeviceId, DeviceInstance]]:
    """The IDs of shares, held or not, by the UUID of the GPU that is behind them."""
    found = defaultdict[str, dict[DeviceId, DeviceInstance]](dict)
    for group in filter(is_share_group, node.groups):
        for instance in group.instances or ():
            if uuid := instance.uuid:
                found[uuid][group.key, instance.id] = instance
    return dict(found)


def waiting_ids(node: NomadNode, held: Container[DeviceId] = ()) -> set[DeviceId]:
    """The IDs whose tasks are placed on the node, and wait there for a GPU.

    Given the `held` IDs, that includes a whole GPU which the servers gave out before they learnt
    that it has shares.
    """
    if node.status != "ready" or not any(map(is_share_group, node.groups)):
        return set()
    taken = {uuid for uuid, ids in by_gpu(node).items() if any(each in held for each in ids)}
    return {
        (group.key, instance.id)
        for group in node.groups
        for instance in group.instances or ()
        if instance.is_waiting or (instance.serves_shares and instance.uuid in taken)
    }


def may_have_model(group: NodeDeviceGroup, model: str | None) -> bool:
    """A group of several models has no attribute that names one."""
    return group.attribute("model") in (None, model)
