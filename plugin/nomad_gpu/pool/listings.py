"""Listings: the ways in which a device can be offered to Nomad.

This module says which listings the settings want, and which listings exclude each other.
"""

from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from nomad_gpu.gpu import model, selectors
from nomad_gpu.gpu.islands import Islands
from nomad_gpu.gpu.model import GIB, Device, Gpu
from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import Reason
from nomad_gpu.pool import ids

GPU_TYPE = "gpu"
MEMORY_TYPE = "gpu-memory"
ALL_GPUS = "all"  # as an entry of memory_gpu_ids

MOST_GIB = 1024  # far above any GPU's memory, so a driver that reports more is not believed


class Kind(StrEnum):
    """What one ID of a listing stands for. The values are stored."""

    WHOLE = "whole"  # all of a GPU or MIG device, under its UUID
    SLOT = "slot"  # all of a GPU, under the ID of a slot
    REPLICAS = "replicas"  # one of several places on a device that tasks take turns on
    MEMORY = "memory"  # one GiB of a GPU's memory
    SHARE = "share"  # one GiB of a GPU that is whole at other times. It is held, but never listed

    @property
    def is_gib(self) -> bool:
        return self in (Kind.MEMORY, Kind.SHARE)


class ListingKey(NamedTuple):
    """A device has at most one listing of each kind."""

    uuid: str
    kind: Kind


class Listing(Struct, frozen=True):
    """One way to offer one device: a group of Nomad's, and the device's IDs in that group."""

    type: str  # the group is nvidia/TYPE/NAME
    name: str
    ids: tuple[str, ...]  # stable IDs, so a slot's listing is the same in whichever slot it is
    uuid: str
    gpu_uuid: str | None = field(name="card")  # None for a MIG device that NVML has never shown
    kind: Kind

    @property
    def key(self) -> ListingKey:
        return ListingKey(self.uuid, self.kind)


class Layout(Struct, frozen=True):
    """The settings that decide how devices are listed. The defaults are HashiCorp's plugin's."""

    replicas: int = 1
    shared_gpu_ids: tuple[str, ...] = ()  # empty means all
    shared_type: str = GPU_TYPE
    by_island: bool = False
    group_name: str = ""
    mig_type: str = GPU_TYPE
    memory_gpu_ids: tuple[str, ...] = ()


class Hardware:
    """The devices that exist now, ignored ones included."""

    def __init__(self, gpus: Collection[Gpu] = ()) -> None:
        self.uuids = {device.uuid for device in model.devices(gpus)}
        self.mig_capable = {gpu.uuid for gpu in gpus if gpu.mig is not None}
        self.gpu_uuids = {mig.uuid: gpu.uuid for gpu in gpus for mig in gpu.mig_devices}
        self.gpu_uuids |= {gpu.uuid: gpu.uuid for gpu in gpus}


def excludes(
    earlier: Listing, later: Listing, hardware: Hardware, *, seen_together: bool = False
) -> bool:
    """Whether a task that holds `earlier` may be using hardware that `later` would give out.

    `seen_together` says that both devices are known to have existed at the same time.
    """
    if earlier.uuid == later.uuid:
        return True
    if seen_together or earlier.uuid in hardware.uuids:
        return False  # two devices that exist at once never overlap
    # The earlier device is gone, as after a change of MIG mode. It may be any part of its GPU.
    if earlier.gpu_uuid:
        return earlier.gpu_uuid == later.gpu_uuid
    return later.gpu_uuid in hardware.mig_capable


def wanted(devices: Collection[Device], islands: Islands, layout: Layout) -> list[Listing]:
    """The listing that the settings give each of these devices, before any is put in a slot."""
    numbers = islands.numbers
    short_uuids = selectors.short(device.gpu.uuid for device in devices)
    return [
        _by_the_gib(device, short_uuids[device.gpu.uuid], layout)
        or _as_a_gpu(device, numbers[device.gpu.uuid], layout)
        for device in devices
    ]


def as_hashicorps(device: Device) -> Listing:
    """The listing that HashiCorp's plugin gives the device."""
    return _as_a_gpu(device, 0, Layout())


def is_whole_gpu(listing: Listing) -> bool:
    """Whether it offers all of a physical GPU under its UUID. Only those can go in slots."""
    return listing.kind is Kind.WHOLE and listing.uuid == listing.gpu_uuid


def in_slot(listing: Listing) -> Listing:
    """A whole GPU's listing, as one in a slot. Any other is unchanged."""
    if not is_whole_gpu(listing):
        return listing
    return replace(listing, ids=(ids.behind_slot(listing.uuid),), kind=Kind.SLOT)


def kind_of(group_type: str, group_name: str, device_id: str) -> Kind:
    """The kind behind an ID that comes with no listing, as those in Nomad's own records do."""
    uuid = ids.uuid_of(device_id)
    if ids.is_share(device_id):
        return Kind.SHARE
    if ids.is_slot(device_id) or device_id == ids.behind_slot(uuid):
        return Kind.SLOT
    if device_id == uuid:
        return Kind.WHOLE
    # The type alone cannot tell, since shared_type may be any word.
    last_word = group_name.rpartition(" ")[2]
    names_gpu = uuid.startswith(last_word) and last_word.startswith(uuid[: selectors.SHORTEST])
    return Kind.MEMORY if group_type == MEMORY_TYPE and names_gpu else Kind.REPLICAS


def gpu_of(uuid: str, gpu_uuids: Mapping[str, str | None]) -> str | None:
    """The UUID of a device's GPU. None for a MIG device that is not among `gpu_uuids`."""
    return gpu_uuids.get(uuid) or (None if ids.is_mig_device(uuid) else uuid)


def by_key(listings: Iterable[Listing]) -> dict[ListingKey, Listing]:
    return {listing.key: listing for listing in listings}


def gib_to_offer(device: Device, memory_gpu_ids: Collection[str]) -> int | Reason | None:
    """How many whole GiB the driver leaves to programs, or why the device cannot be offered by
    the GiB. None if `memory_gpu_ids` does not name the device."""
    gpu = device.gpu
    if not (memory_gpu_ids and (ALL_GPUS in memory_gpu_ids or device.named_by(memory_gpu_ids))):
        return None
    if device.mig_device:
        cause = "it is in MIG mode"
    elif gpu.system_memory:
        cause = "its memory is the system's own"
    elif gpu.memory_bytes is None or gpu.memory_bytes > MOST_GIB * GIB:
        cause = "its memory is unknown"
    elif (gib := (gpu.memory_bytes - (gpu.reserved_bytes or 0)) // GIB) < 1:
        cause = "it has less than 1 GiB"
    else:
        return gib
    return reasons.NOT_BY_THE_GIB.about(cause=cause)


def _by_the_gib(device: Device, short_uuid: str, layout: Layout) -> Listing | None:
    """Each such GPU is a group of its own, so that Nomad takes all of a task's GiB from one."""
    gib = gib_to_offer(device, layout.memory_gpu_ids)
    if not isinstance(gib, int):
        return None
    uuid, name = device.uuid, f"{device.model} {short_uuid}"
    return Listing(MEMORY_TYPE, name, ids.numbered_ids(uuid, gib), uuid, uuid, Kind.MEMORY)


def _as_a_gpu(device: Device, island: int, layout: Layout) -> Listing:
    group_type = layout.mig_type if device.mig_device else GPU_TYPE
    name = device.model if device.mig_device else layout.group_name or device.model
    if layout.by_island:
        name += f" island {island}"
    device_ids: tuple[str, ...]
    if layout.replicas > 1 and (
        not layout.shared_gpu_ids or device.named_by(layout.shared_gpu_ids)
    ):
        kind, device_ids = Kind.REPLICAS, ids.numbered_ids(device.uuid, layout.replicas)
        if layout.shared_type not in (GPU_TYPE, group_type):
            group_type = layout.shared_type
        elif layout.shared_gpu_ids:
            name += " shared"  # of two groups with one type and name, Nomad schedules only the last
    else:
        kind, device_ids = Kind.WHOLE, (device.uuid,)
    return Listing(group_type, name, device_ids, device.uuid, device.gpu.uuid, kind)
