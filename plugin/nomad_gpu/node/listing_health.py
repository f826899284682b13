"""Gathers the reasons against one listing, and decides which of them are given."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from nomad_gpu.gpu import selectors
from nomad_gpu.gpu.model import Device
from nomad_gpu.health import reasons
from nomad_gpu.health.conditions import EXCLUSIVE_MODE
from nomad_gpu.health.reasons import Reason
from nomad_gpu.node.measurements import Measurements
from nomad_gpu.pool import listings
from nomad_gpu.pool.groups import ListedDevice
from nomad_gpu.pool.listings import Kind, ListingKey
from nomad_gpu.settings import Settings

ReasonsByListing = Mapping[ListingKey, tuple[Reason, ...]]


class Evidence(Struct, frozen=True):
    """What speaks against a listing, apart from the pool's reasons and the cordons."""

    faults: tuple[Reason, ...]  # what is wrong with the device, or with how it is set up
    # What the plugin does not know or cannot do. A fault often causes these, and they would only
    # hide it, so one is given only while nothing else makes the listing unhealthy.
    doubts: tuple[Reason, ...]


def gather(
    listed: ListedDevice,
    gpu_faults: Iterable[Reason],
    settings: Settings,
    measurements: Measurements,
    *,
    lacks_uvm: bool,
    cdi_problem: Reason | None,
    wrong_exec_nodes: Reason | None,
    slots_trusted: bool,
    grants_problem: Reason | None,
) -> Evidence:
    """Adds, to the faults of the hardware, what follows from this listing and from the node."""
    device, faults, doubts = listed.device, list(gpu_faults), []
    is_read = measurements.is_read(device)
    if len(listed.ids) > 1 and is_exclusive(device, measurements):
        faults.append(reasons.EXCLUSIVE)
    if is_read and isinstance(
        gib := listings.gib_to_offer(device, settings.memory_gpu_ids), Reason
    ):
        faults.append(gib)
    if lacks_uvm:
        faults.append(reasons.NO_UVM)
    faults += filter(None, (cdi_problem, wrong_exec_nodes))

    if grants_problem:
        doubts.append(grants_problem)
    if listed.kind is Kind.SLOT and not slots_trusted:
        doubts.append(reasons.SLOTS_UNKNOWN)
    if not device.gpu.pci_address and any(map(selectors.pci_address, settings.ignored_gpu_ids)):
        doubts.append(reasons.MAYBE_IGNORED)
    if not is_read:
        doubts.append(reasons.NOT_READ)
    return Evidence(tuple(faults), tuple(doubts))


def is_exclusive(device: Device, measurements: Measurements) -> bool:
    """Whether its compute mode lets only one process use it at a time."""
    health = measurements.health(device)
    return bool(health and health.compute_mode == EXCLUSIVE_MODE)


def reasons_for(
    evidence: Evidence, booking: Iterable[Reason], nvml_problem: Reason | None, settings: Settings
) -> list[Reason]:
    """The reasons to give for a listing, with the effects that the settings choose.

    `booking` has the pool's reasons and the cordons, which no setting overrides.
    """

    def overridden(some: Iterable[Reason]) -> list[Reason]:
        return reasons.apply_overrides(some, settings.ignored_reasons, settings.fatal_reasons)

    given = overridden([nvml_problem]) if nvml_problem else []
    if all(reason.degrades for reason in given):
        # `reset-health` clears both kinds, so a fault must not hide the need to drain.
        given += (*booking, *overridden(evidence.faults))
    elif nvml_problem not in (reasons.RELEASED, reasons.DISABLED):
        # A fault that has taken NVML down with it is what tells `rescue` that work is lost.
        given += overridden(fault for fault in evidence.faults if fault.handling.permanent)
    for doubt in overridden(evidence.doubts):
        if all(reason.degrades for reason in given):
            given.append(doubt)
    return given


def split(given: Mapping[ListingKey, list[Reason]]) -> tuple[ReasonsByListing, ReasonsByListing]:
    """The reasons that make each listing unhealthy, and those that only degrade it."""
    unhealthy: dict[ListingKey, tuple[Reason, ...]] = {}
    degraded: dict[ListingKey, tuple[Reason, ...]] = {}
    for key, every in given.items():
        for reason in every:
            side = degraded if reason.degrades else unhealthy
            side[key] = (*side.get(key, ()), reason)
    return unhealthy, degraded
