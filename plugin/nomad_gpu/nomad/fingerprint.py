"""Makes the Fingerprint message, which tells Nomad of the groups and their devices' health."""

from typing import NamedTuple

from nomad_gpu.gpu.inventory import Inventory
from nomad_gpu.health.reasons import WAITING_FOR_GPU, Reason, codes, join
from nomad_gpu.node.listing_health import ReasonsByListing
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.nomad.proto import device_pb2 as pb
from nomad_gpu.pool.attributes import GroupAttribute, attributes, share_attributes
from nomad_gpu.pool.groups import VENDOR, DeviceGroup, ListedDevice, by_id
from nomad_gpu.pool.ids import description_with_uuid
from nomad_gpu.pool.listings import MEMORY_TYPE, Kind
from nomad_gpu.pool.share_groups import ShareGroup, ShareId


class FingerprintContents(NamedTuple):
    """The part of a snapshot that the message is made from."""

    groups: tuple[DeviceGroup, ...]
    inventory: Inventory
    unhealthy: ReasonsByListing
    share_groups: tuple[ShareGroup, ...]


def contents(snapshot: Snapshot) -> FingerprintContents:
    pool = snapshot.pool
    return FingerprintContents(
        pool.groups, snapshot.inventory, snapshot.unhealthy, pool.on_demand.groups
    )


def message(node: FingerprintContents) -> pb.FingerprintResponse:
    groups = [_group(group, node) for group in node.groups]
    groups += (_share_group(group, node.inventory) for group in node.share_groups)
    return pb.FingerprintResponse(device_group=groups)


def _group(group: DeviceGroup, node: FingerprintContents) -> pb.DeviceGroup:
    values = attributes(group, node.inventory, node.unhealthy)
    return pb.DeviceGroup(
        vendor=VENDOR,
        device_type=group.type,
        device_name=group.name,
        devices=[
            _device(device_id, listed, node.unhealthy.get(listed.key, ()))
            for device_id, listed in by_id(group.members).items()
        ],
        attributes={key: _attribute(value) for key, value in values.items()},
    )


def _device(device_id: str, listed: ListedDevice, reasons: tuple[Reason, ...]) -> pb.DetectedDevice:
    """A healthy slot says nothing of its GPU, so that GPUs can change places with no message."""
    text = _description(reasons)
    pci_address = listed.device.gpu.pci_address
    if listed.kind is Kind.SLOT:
        text, pci_address = text and description_with_uuid(listed.device.uuid, text), None
    return pb.DetectedDevice(
        id=device_id,
        healthy=not reasons,
        health_description=text,
        hw_locality=pb.DeviceLocality(pci_bus_id=pci_address),
    )


def _share_group(group: ShareGroup, inventory: Inventory) -> pb.DeviceGroup:
    values = share_attributes(group, inventory)
    return pb.DeviceGroup(
        vendor=VENDOR,
        device_type=MEMORY_TYPE,
        device_name=group.name,
        devices=[_share_device(device_id, each) for device_id, each in group.ids.items()],
        attributes={key: _attribute(value) for key, value in values.items()},
    )


def _share_device(device_id: str, share: ShareId) -> pb.DetectedDevice:
    """Even a healthy ID has a description, as nothing else tells the cluster's tools its GPU."""
    text = _description(share.reasons + (WAITING_FOR_GPU,) * share.waiting)
    if share.gpu_uuid:
        text = description_with_uuid(share.gpu_uuid, text or "1 GiB")
    return pb.DetectedDevice(id=device_id, healthy=not share.reasons, health_description=text)


def _description(reasons: tuple[Reason, ...]) -> str | None:
    return f"{join(reasons)} [{codes(reasons)}]" if reasons else None


def _attribute(attribute: GroupAttribute) -> pb.Attribute:
    match attribute.value:
        case bool(flag):
            return pb.Attribute(bool_val=flag)
        case int(number):
            return pb.Attribute(int_val=number, unit=attribute.unit)
        case float(number):
            return pb.Attribute(float_val=number, unit=attribute.unit)
        case text:
            return pb.Attribute(string_val=text)
