"""A `Status` as Prometheus metrics, in base units. What is unknown is absent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from nomad_gpu import settings
from nomad_gpu.gpu.measures import MEASURES
from nomad_gpu.gpu.model import GIB, Gpu
from nomad_gpu.health import reasons, xids
from nomad_gpu.health.conditions import SLOWDOWNS
from nomad_gpu.node.status import DeviceStatus, Status
from nomad_gpu.pool.holds import Hold, Holder
from nomad_gpu.pool.ids import is_slot, uuid_of
from nomad_gpu.pool.listings import Kind
from nomad_gpu.tasks.cgroups import memory_by_allocation

_DEVICE = ["uuid", "gpu_uuid", "model"]
_HOLDER = ["alloc_id", "namespace", "job_id", "task_group"]


def families(status: Status, holds: Iterable[Hold] = ()) -> Iterator[Metric]:
    """`holds` are under their stable IDs."""
    yield from _plugin(status)
    yield from _health(status)
    yield _slots(status.devices)
    yield from _xids(status)
    yield from _health_readings(status.devices)
    yield from _holders(status)
    yield _parts_held(status, holds)
    yield from _memory(status.devices)
    yield from _shares(status)
    yield from _readings(status.devices)
    memory = _gauge("allocation_memory_bytes", "Memory that an allocation holds.", "alloc_id")
    for device in status.devices:
        for allocation, size in memory_by_allocation(device.processes or ()).items():
            if allocation and size is not None:
                memory.add_metric([*_labels(device), allocation], size)
    yield memory


def _plugin(status: Status) -> Iterator[Metric]:
    labels = ["version", "driver_version", "mode"]
    info = GaugeMetricFamily("nomad_gpu_plugin_info", "Always 1.", labels=labels)
    info.add_metric([status.version, status.inventory.driver.version or "", status.mode], 1)
    yield info
    yield CounterMetricFamily(
        "nomad_gpu_worker_restarts", "Failures of the NVML worker.", status.worker_restarts
    )


def _health(status: Status) -> Iterator[Metric]:
    healthy = _gauge("healthy", "1 if the device takes new work.")
    unhealthy = _gauge("unhealthy_info", "1 while the device is unhealthy.", "reason", "code")
    degraded = _gauge("degraded_info", "1 while the device has this fault, and serves.", "code")
    for device in status.devices:
        healthy.add_metric(_labels(device), device.healthy)
        if device.reason:
            unhealthy.add_metric(
                [*_labels(device), device.reason, reasons.codes(device.reasons)], 1
            )
        for code in dict.fromkeys(reason.code for reason in device.degraded if device.healthy):
            degraded.add_metric([*_labels(device), code], 1)
    unoffered = GaugeMetricFamily(
        "nomad_gpu_unoffered_info", "1 while a GPU has nothing to offer.", labels=["card", "code"]
    )
    for name, reason in status.unoffered.items():
        unoffered.add_metric([name, reason.code], 1)
    yield from (healthy, unhealthy, degraded, unoffered)


def _slots(devices: tuple[DeviceStatus, ...]) -> Metric:
    slots = _gauge("slot_info", "1 while the GPU is behind this slot.", "slot")
    for device in devices:
        for slot in filter(is_slot, device.ids):
            slots.add_metric([*_labels(device), slot], 1)
    return slots


def _xids(status: Status) -> Iterator[Metric]:
    """Prometheus's increase() sees no rise in a series that begins at 1. So the series of likely
    Xids begin at 0, and the total shows a rise in any other."""
    each = CounterMetricFamily("nomad_gpu_xid_errors", "Xids seen.", labels=["gpu_uuid", "xid"])
    total = CounterMetricFamily("nomad_gpu_xids", "Xids seen, of any number.", labels=["gpu_uuid"])
    likely = xids.COMMON | xids.FATAL.keys() | settings.parse(status.config).fatal_xids
    for uuid, counts in status.xid_counts.items():
        for xid in sorted(likely | counts.keys()):
            each.add_metric([uuid, str(xid)], counts.get(xid, 0))
        total.add_metric([uuid], sum(counts.values()))
    yield from (each, total)


def _health_readings(devices: tuple[DeviceStatus, ...]) -> Iterator[Metric]:
    ecc = CounterMetricFamily(
        "nomad_gpu_ecc_uncorrected_errors", "Uncorrected ECC errors.", labels=_DEVICE
    )
    rows = _gauge("remapped_rows", "Memory rows that were remapped, in the GPU's life.", "cause")
    slowdown = _gauge("slowdown", "1 while the clocks are held down for this cause.", "cause")
    up = _gauge("nvlinks_up", "NVLinks that are up.")
    expected = _gauge("nvlinks_expected", "NVLinks that should be up.")
    for device in devices:
        health, clocks = device.vitals, device.vitals.clock_reasons
        values: list[tuple[GaugeMetricFamily | CounterMetricFamily, list[str], int | None]] = [
            (ecc, [], health.ecc_uncorrected),
            (rows, ["correctable"], health.remapped_correctable),
            (rows, ["uncorrectable"], health.remapped_uncorrectable),
            (up, [], device.nvlinks_up),
            (expected, [], device.nvlinks_expected),
            *(
                (slowdown, [cause], clocks and bool(clocks & bit))
                for cause, bit in SLOWDOWNS.items()
            ),
        ]
        for family, more, value in values:
            if value is not None:
                family.add_metric([*_labels(device), *more], value)
    yield from (ecc, rows, slowdown, up, expected)


def _holders(status: Status) -> Iterator[Metric]:
    held = _gauge("held", "1 for each allocation that holds the device.", *_HOLDER)
    for device in status.devices:
        for holder in device.holders or ():
            held.add_metric(_labels(device, holder), 1)
    yield held
    yield GaugeMetricFamily(
        "nomad_gpu_holders_known", "1 if holders can be read.", not status.holders_unknown
    )


def _parts_held(status: Status, holds: Iterable[Hold]) -> Metric:
    ratio = _gauge("held_ratio", "The part of the whole GPU's memory that it holds.", *_HOLDER)
    gpus = {gpu.uuid: gpu for gpu in status.inventory.gpus}
    devices = {device.uuid: device for device in status.devices if device.gpu_uuid in gpus}
    parts = defaultdict[tuple[str, Holder], float](float)
    for hold in holds:
        device = devices.get(uuid_of(hold.id))
        if device and (part := _part_of_id(hold.kind, device, gpus[device.gpu_uuid])):
            parts[device.uuid, hold.holder] += part
    for (uuid, holder), part in parts.items():
        ratio.add_metric(_labels(devices[uuid], holder), part)
    return ratio


def _part_of_id(kind: Kind, device: DeviceStatus, gpu: Gpu) -> float | None:
    """The part of the GPU's memory that one device ID stands for."""
    if kind.is_gib:
        return gpu.memory_bytes and GIB / gpu.memory_bytes
    part = 1.0 if device.uuid == gpu.uuid else _part_of_mig_device(gpu, device.uuid)
    return part / len(device.ids) if part and kind is Kind.REPLICAS else part


def _part_of_mig_device(gpu: Gpu, uuid: str) -> float | None:
    """The compute instances of one GPU instance each report all of its memory."""
    own = next((each for each in gpu.mig_devices if each.uuid == uuid), None)
    if not (own and own.memory_bytes and gpu.memory_bytes) or own.gpu_instance is None:
        return None
    sharing = sum(each.gpu_instance == own.gpu_instance for each in gpu.mig_devices)
    return own.memory_bytes / sharing / gpu.memory_bytes


def _memory(devices: tuple[DeviceStatus, ...]) -> Iterator[Metric]:
    offered = _gauge("offered_memory_bytes", "Memory that is offered by the GiB.")
    others = _gauge("unreserved_memory_used_bytes", "Memory in use, but by no known holder.")
    held = _gauge("held_memory_bytes", "Memory that an allocation reserved.", *_HOLDER)
    size = _gauge("memory_overrun_bytes", "What it used at its latest overrun.", *_HOLDER)
    when = _gauge("memory_overrun_timestamp_seconds", "When that was.", *_HOLDER)
    overruns = CounterMetricFamily(
        "nomad_gpu_memory_overruns", "Times that it went over.", labels=[*_DEVICE, *_HOLDER]
    )
    for device in devices:
        if not (usage := device.memory_account):
            continue
        if usage.units:
            offered.add_metric(_labels(device), usage.units * GIB)
        if usage.others_bytes is not None:
            others.add_metric(_labels(device), usage.others_bytes)
        counts = {
            reservation.holder: 0 for reservation in usage.shares
        }  # so that increase() sees the first
        for reservation in usage.shares:
            held.add_metric(_labels(device, reservation.holder), reservation.reserved_bytes)
        for overrun in usage.overruns:
            counts[overrun.holder] = overrun.count
            size.add_metric(_labels(device, overrun.holder), overrun.used_bytes)
            when.add_metric(_labels(device, overrun.holder), overrun.time)
        for holder, count in counts.items():
            overruns.add_metric(_labels(device, holder), count)
    yield from (offered, others, held, overruns, size, when)


def _shares(status: Status) -> Iterator[Metric]:
    serving = _gauge("serves_shares", "1 while a whole GPU is kept for tasks by the GiB.")
    for device in status.devices:
        serving.add_metric(_labels(device), device.serves_shares)
    waiting = GaugeMetricFamily("nomad_gpu_waiting_tasks", "Placed tasks that wait for a GPU.")
    if not status.holders_unknown:
        waiting.add_metric([], len({(each.holder, each.task) for each in status.waiting}))
    yield from (serving, waiting)


def _readings(devices: tuple[DeviceStatus, ...]) -> Iterator[Metric]:
    by_name: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
    for key, measure in MEASURES.items():
        name, description, counter, location = measure.metric
        more = {"location": location} if location else {}
        kind = CounterMetricFamily if counter else GaugeMetricFamily
        if name not in by_name:
            by_name[name] = kind(f"nomad_gpu_{name}", description, labels=[*_DEVICE, *more])
        for device in devices:
            if (value := getattr(device.readings, key)) is not None:
                labels = [*_labels(device), *more.values()]
                by_name[name].add_metric(labels, value / measure.unit.per_base_unit)
    limit = _gauge("power_limit_watts", "Power limit of the whole GPU.")
    for device in devices:
        if device.power_limit_mw is not None:
            limit.add_metric(_labels(device), device.power_limit_mw / 1000)
    yield from (*by_name.values(), limit)


def _gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"nomad_gpu_{name}", description, labels=[*_DEVICE, *labels])


def _labels(device: DeviceStatus, holder: Holder | None = None) -> list[str]:
    holder_labels = [getattr(holder, name) for name in _HOLDER] if holder else []
    return [device.uuid, device.gpu_uuid, device.model, *holder_labels]
