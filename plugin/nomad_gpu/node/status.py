"""The node as the control socket, the commands and the metrics show it.

The field names of `DeviceStatus` are the keys of `nomad-gpu list --json`, so they cannot change.
"""

import os
from collections.abc import Iterator

from msgspec import Struct, field

import nomad_gpu
from nomad_gpu.gpu.inventory import Inventory
from nomad_gpu.gpu.measures import Readings
from nomad_gpu.gpu.model import Gpu, GpuProcess, HealthReadings, Kernel
from nomad_gpu.health.reasons import Reason, join
from nomad_gpu.node.measurements import Measurements
from nomad_gpu.node.snapshot import Confinement, DriverLimits, Mode, Snapshot
from nomad_gpu.node.stored import Release
from nomad_gpu.pool import auto_slots
from nomad_gpu.pool.attributes import attributes
from nomad_gpu.pool.groups import DeviceGroup, ListedDevice
from nomad_gpu.pool.holds import Holder
from nomad_gpu.pool.ids import uuid_of
from nomad_gpu.pool.listings import Kind
from nomad_gpu.pool.memory import MemoryUsage
from nomad_gpu.pool.outdated_jobs import OutdatedJob
from nomad_gpu.pool.pool import PoolView
from nomad_gpu.pool.shares import Stage


class DeviceStatus(Struct, frozen=True):
    """A device, under one listing."""

    uuid: str
    gpu_uuid: str  # for a MIG device, that of its GPU
    model: str
    pci_address: str | None
    group: str
    ids: tuple[str, ...]
    healthy: bool
    memory_bytes: int | None
    power_limit_mw: int | None
    readings: Readings
    processes: tuple[GpuProcess, ...] | None
    reasons: tuple[Reason, ...] = ()  # why it is unhealthy
    holders: tuple[Holder, ...] | None = None  # None if holders are unknown
    booked: bool = True  # it is held, or may be for all that is known
    degraded: tuple[Reason, ...] = ()
    vitals: HealthReadings = HealthReadings()  # of the whole GPU, as the next two are
    nvlinks_up: int | None = None
    nvlinks_expected: int | None = None
    memory_account: MemoryUsage | None = None  # if it is offered by the GiB, or has shares
    # Under memory_on_demand it serves tasks by the GiB now, and Nomad places no whole job on it.
    serves_shares: bool = False

    @property
    def reason(self) -> str | None:
        """Why the device is unhealthy, in words."""
        return join(self.reasons)


class WaitingTask(Struct, frozen=True):
    """A task that was placed on this node, and has no GPU that it could start on."""

    holder: Holder
    task: str
    gib: int | None  # None for a whole GPU, on which shares came first
    gpu_uuid: str | None  # the GPU that it waits for, if it has one


class GroupStatus(Struct, frozen=True):
    key: str
    attributes: dict[str, str | int | float | bool]


class Status(Struct, frozen=True):
    version: str
    pid: int
    mode: Mode
    config: dict[str, object]  # the settings that were given, as written
    release: Release
    inventory: Inventory  # with ignored GPUs, and with the GPUs that MIG devices are part of
    groups: tuple[GroupStatus, ...]
    devices: tuple[DeviceStatus, ...]
    xid_counts: dict[str, dict[int, int]]  # by the GPU's UUID and the Xid, since the plugin started
    worker_restarts: int
    nvml_problem: Reason | None = field(name="obstacle")  # why no GPU is being read
    unidentified_gpus: dict[int, Reason] = field(name="troubles")  # those with no UUID, by index
    holders_unknown: Reason | None = None
    unoffered: dict[str, Reason] = {}  # GPUs that offer no device: by UUID, or else PCI address
    kernel: Kernel = Kernel()
    kernel_log_problem: str | None = None
    live: tuple[Gpu, ...] = ()  # the GPUs of the last scan, with only the NVLinks that are up
    unmatched: tuple[tuple[str, str], ...] = ()  # a setting, and an entry of it that names no GPU
    limits_problem: Reason | None = None  # why no overrun of memory can be killed
    confinement: Confinement | None = None  # None if no plugin runs
    driver_limits: DriverLimits | None = None  # likewise
    outdated_jobs: tuple[OutdatedJob, ...] = ()
    # Nomad picks, without regard to links, among GPUs whose links differ.
    slots_would_help: bool = False
    waiting: tuple[WaitingTask, ...] = ()

    @property
    def problem(self) -> str | None:
        """`nvml_problem`, in words."""
        return str(self.nvml_problem) if self.nvml_problem else None

    @property
    def unidentified(self) -> dict[int, str]:
        """`unidentified_gpus`, in words."""
        return {index: str(reason) for index, reason in self.unidentified_gpus.items()}


def status_of(snapshot: Snapshot, measurements: Measurements, now: float) -> Status:
    groups, xid_counts = snapshot.pool.groups, measurements.xid_counts
    return Status(
        version=nomad_gpu.__version__,
        pid=os.getpid(),
        mode=snapshot.mode,
        config=dict(snapshot.settings.written),
        release=snapshot.release,
        inventory=snapshot.inventory,
        groups=tuple(_group(snapshot, group) for group in groups),
        devices=tuple(
            _device(snapshot, measurements, group, member, now)
            for group in groups
            for member in group.members
        ),
        xid_counts={g.uuid: dict(xid_counts.get(g.uuid, {})) for g in snapshot.inventory.gpus},
        worker_restarts=snapshot.worker_restarts,
        nvml_problem=snapshot.driver.problem,
        unidentified_gpus=dict(snapshot.driver.unidentified),
        holders_unknown=snapshot.holders_unknown,
        unoffered=snapshot.unoffered,
        kernel=snapshot.driver.kernel,
        kernel_log_problem=snapshot.kernel_log_problem,
        live=tuple(snapshot.driver.live.values()),
        unmatched=tuple(snapshot.unmatched),
        limits_problem=measurements.limits_problem if measurements.memory_usage else None,
        confinement=snapshot.confinement,
        driver_limits=snapshot.driver_limits,
        outdated_jobs=snapshot.outdated_jobs,
        slots_would_help=_slots_would_help(snapshot),
        waiting=tuple(dict.fromkeys(_waiting(snapshot.pool))),
    )


def _waiting(pool: PoolView) -> Iterator[WaitingTask]:
    for share in pool.on_demand.shares.values():
        if share.stage in (Stage.WAITING, Stage.WITHDRAWING):
            yield WaitingTask(share.holder, share.key.task, share.gib, share.gpu_uuid)
    with_shares = {key.uuid for key, booking in pool.bookings.items() if booking.has_shares}
    for hold in pool.holds or ():
        if hold.kind is not Kind.SHARE and (uuid := uuid_of(hold.id)) in with_shares:
            yield WaitingTask(hold.holder, hold.task, None, uuid)


def _slots_would_help(snapshot: Snapshot) -> bool:
    staying = (listed.listing for listed in snapshot.pool.listed if not listed.withdrawing)
    nvswitches = snapshot.driver.kernel.nvswitches
    return bool(auto_slots.choose(staying, snapshot.inventory.gpus, nvswitches))


def _group(snapshot: Snapshot, group: DeviceGroup) -> GroupStatus:
    values = attributes(group, snapshot.inventory, snapshot.unhealthy)
    return GroupStatus(group.key, {key: attribute.value for key, attribute in values.items()})


def _device(
    snapshot: Snapshot,
    measurements: Measurements,
    group: DeviceGroup,
    listed: ListedDevice,
    now: float,
) -> DeviceStatus:
    device, booking = listed.device, snapshot.pool.bookings[listed.key]
    fresh = measurements.readings(device, now)
    links = snapshot.driver.nvlink_counts.get(device.gpu.uuid)
    against = snapshot.out_of_service.get(listed.key, ())
    return DeviceStatus(
        uuid=device.uuid,
        gpu_uuid=device.gpu.uuid,
        model=device.model,
        pci_address=device.gpu.pci_address,
        group=group.key,
        ids=listed.ids,
        healthy=not against,
        memory_bytes=device.own.memory_bytes,
        power_limit_mw=device.gpu.power_limit_mw,
        readings=fresh[0] if fresh else Readings(),
        processes=measurements.processes(device, now),
        reasons=against,
        holders=booking.holders,
        booked=booking.reserved,
        degraded=snapshot.degraded.get(listed.key, ()),
        vitals=measurements.health(device) or HealthReadings(),
        nvlinks_up=links.up if links else None,
        nvlinks_expected=links.expected if links else None,
        memory_account=measurements.memory_usage.get(device.uuid),
        serves_shares=snapshot.pool.serves_shares(listed.key),
    )
