"""Every GPU seen since boot. What was once read is kept when it can be read no longer."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from nomad_gpu.gpu.islands import Islands
from nomad_gpu.gpu.records import Driver, Gpu, Slice
from nomad_gpu.gpu.topology import bus_order

_Record = TypeVar("_Record", Driver, Gpu, Slice)


class Inventory(Struct, frozen=True):
    driver: Driver = Driver()
    gpus: tuple[Gpu, ...] = ()
    islands: Islands = Islands()


def update(
    before: Inventory, driver: Driver, seen: Iterable[Gpu], reserved: Collection[str]
) -> Inventory:
    gpus = {gpu.uuid: gpu for gpu in before.gpus}
    for gpu in seen:
        gpus[gpu.uuid] = _update_gpu(gpus[gpu.uuid], gpu, reserved) if gpu.uuid in gpus else gpu
    ordered = tuple(sorted(gpus.values(), key=bus_order))
    return Inventory(_fill_gaps(before.driver, driver), ordered, before.islands)


def _update_gpu(old: Gpu, new: Gpu, reserved: Collection[str]) -> Gpu:
    known = {part.uuid: part for part in old.slices}
    slices = {} if new.slices_complete else dict(known)
    for part in new.slices:
        was = known.get(part.uuid, part)
        slices[part.uuid] = replace(_fill_gaps(was, part), name=_name(was, part, reserved))
    # Links that are down, or that cannot be read, are still there.
    wiring = max(new, old, key=_nvlink_count)
    return replace(
        _fill_gaps(old, new),
        nvlinks=wiring.nvlinks,
        nvswitch_links=wiring.nvswitch_links,
        name=_name(old, new, reserved),
        slices=tuple(slices.values()),
        pcie_levels=old.pcie_levels | new.pcie_levels,
    )


def _nvlink_count(gpu: Gpu) -> int:
    return -1 if gpu.nvlinks is None else sum(gpu.nvlinks.values()) + (gpu.nvswitch_links or 0)


def _name(old: Gpu | Slice, new: Gpu | Slice, reserved: Collection[str]) -> str | None:
    """The name makes the group, and Nomad takes a busy GPU in a new group for a free one."""
    return old.name if old.name or old.uuid in reserved else new.name


def _fill_gaps(old: _Record, new: _Record) -> _Record:
    gaps = {key: getattr(old, key) for key, value in asdict(new).items() if value is None}
    return replace(new, **gaps)
