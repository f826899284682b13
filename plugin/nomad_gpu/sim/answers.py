"""What NVML would answer on a described machine, call by call.

Structs are laid out as in NVIDIA's nvml.h, whatever pynvml or the plugin expects of them.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from nomad_gpu.sim.library import LIMIT_CALLS, has_limits, source_text
from nomad_gpu.sim.spec import Gpu, Process, Slice, Spec

INVALID_ARGUMENT = 2
NOT_SUPPORTED = 3
NO_PERMISSION = 4
NOT_FOUND = 6
INSUFFICIENT_POWER = 8
DRIVER_NOT_LOADED = 9
IRQ_ISSUE = 11
FUNCTION_NOT_FOUND = 13
CORRUPTED_INFOROM = 14
GPU_IS_LOST = 15
RESET_REQUIRED = 16
OPERATING_SYSTEM = 17
VERSION_MISMATCH = 18
ARGUMENT_VERSION_MISMATCH = 25
UNKNOWN = 999

EVENT_DOUBLE_BIT_ECC = 0x2
EVENT_XID = 0x8
EVENT_UNAVAILABLE = 0x4000
EVENT_RECOVERY_ACTION = 0x8000
NO_INSTANCE = 0xFFFFFFFF

MIB = 2**20
_ALL_EVENTS = 0x1 | EVENT_DOUBLE_BIT_ECC | EVENT_XID | EVENT_UNAVAILABLE | EVENT_RECOVERY_ACTION

# The C source is the one list of the functions that the library exports.
CALLS = sorted(
    set(re.findall(r"^(?:[A-Z]+\(|int )(nvml\w+)", source_text(), re.MULTILINE)) - {"nvmlInit_v2"}
)
_WITHOUT_HANDLE = ("nvmlDeviceGetCount", "nvmlDeviceGetHandleBy")
_HANDLE_CALLS = [c for c in CALLS if "Device" in c and not c.startswith(_WITHOUT_HANDLE)]


class Answer(NamedTuple):
    """The reply to a call whose leading arguments are `inputs`. The longest match wins."""

    call: str
    inputs: tuple[int | str, ...] = ()
    outputs: tuple[tuple[int, bytes], ...] = ()  # (argument position, what it is to point at)
    code: int = 0
    gpu: int | None = None


def handle(gpu: Gpu) -> int:
    """A GPU's NVML handle, which stays when another GPU leaves. Its MIG devices take the next."""
    return ((gpu.minor or 0) + 1) * 256


def answers(spec: Spec) -> Iterator[Answer]:
    """Every answer. Of two for the same call and inputs, the later one counts."""
    for call in CALLS:
        yield Answer(call, code=INVALID_ARGUMENT if "Device" in call else 0)
    yield Answer("nvmlDeviceGetHandleByUUID", code=NOT_FOUND)
    yield Answer("field", code=NOT_SUPPORTED)
    yield Answer("process-bytes", (), ((0, _uint(32 if spec.wide_process_entries else 24)),))
    listed = [(n, gpu) for n, gpu in enumerate(spec.gpus) if gpu.listed and gpu.bound]
    yield from _system(spec, len(listed))
    for index, (position, gpu) in enumerate(listed):
        for answer in _gpu(spec, index, gpu):
            yield answer._replace(gpu=position)


def _system(spec: Spec, gpu_count: int) -> Iterator[Answer]:
    if spec.driver_version is None or spec.stub:
        yield Answer("nvmlInitWithFlags", code=DRIVER_NOT_LOADED)
        return
    yield Answer("nvmlInitWithFlags", code=VERSION_MISMATCH)
    library = f"libnvidia-ml.so.{spec.driver_version}"
    yield Answer("nvmlInitWithFlags", (library,))
    yield Answer("nvmlInitWithFlags", (library, 0))  # the one that may attach GPUs
    yield Answer("nvmlSystemGetDriverVersion", (), ((0, _text(spec.driver_version)),))
    major, minor = map(int, spec.cuda_version.split("."))
    yield Answer("nvmlSystemGetCudaDriverVersion", (), ((0, _uint(major * 1000 + minor * 10)),))
    yield Answer("nvmlDeviceGetCount_v2", (), ((0, _uint(gpu_count)),))
    on, ready = spec.confidential != "off", spec.confidential == "ready"
    yield Answer("nvmlSystemGetConfComputeState", (), ((0, _uint(0, on, 0)),))
    yield Answer("nvmlSystemGetConfComputeGpusReadyState", (), ((0, _uint(ready)),))


def _gpu(spec: Spec, index: int, gpu: Gpu) -> Iterator[Answer]:
    gpu_handle = handle(gpu)
    if gpu.denied:
        yield Answer("nvmlDeviceGetHandleByIndex_v2", (index,), code=NO_PERMISSION)
        return
    yield Answer("reach", (gpu_handle,))  # for the faults of the whole GPU to apply to
    yield from _device(gpu_handle, gpu, gpu.name, NOT_SUPPORTED)
    yield from _processes(spec, gpu_handle, gpu)
    yield Answer("nvmlDeviceGetHandleByIndex_v2", (index,), ((1, _pointer(gpu_handle)),))
    yield from _numbers(gpu_handle, gpu, index, spec.wsl)
    yield from _fields(gpu_handle, gpu)
    yield from _states(gpu_handle, gpu)
    yield from _links(spec, gpu)
    yield from _events(gpu_handle, gpu)
    yield from _mig(spec, gpu_handle, gpu)
    yield from _limits(spec, gpu_handle, gpu)
    if gpu.pci_address:
        yield _query("PciInfo_v3", (gpu_handle,), _pci(gpu.pci_address))
    if gpu.fabric_state is not None:
        fabric = struct.pack("=16xI4xB3x", gpu.fabric_status, gpu.fabric_state)
        yield _query("GpuFabricInfo", (gpu_handle,), fabric)
        fabric += _uint(gpu.fabric_health)
        yield from _versioned("GpuFabricInfoV", gpu_handle, {2: fabric, 3: fabric + bytes(4)})


def _device(own_handle: int, device: Gpu | Slice, name: str, otherwise: int) -> Iterator[Answer]:
    """The answers that GPUs and MIG devices have in common. Other calls return `otherwise`."""
    for call in _HANDLE_CALLS:
        yield Answer(call, (own_handle,), code=otherwise)
    yield Answer("nvmlDeviceGetHandleByUUID", (device.uuid,), ((1, _pointer(own_handle)),))
    yield _query("UUID", (own_handle,), _text(device.uuid))
    yield _query("Name", (own_handle,), _text(name))
    if device.memory_mib is not None:
        # The first version of the call counts what the driver reserves as used.
        reserved = device.memory_reserved_mib if isinstance(device, Gpu) else 0
        in_use = _mib_in_use(device, device.memory_mib - reserved)
        memory = _usage(device.memory_mib, reserved + in_use)
        yield _query("MemoryInfo", (own_handle,), memory)
        apart = memory[:8] + _bytes(reserved) + memory[8:16] + _bytes(in_use)
        yield from _versioned("MemoryInfo_v2", own_handle, {2: bytes(4) + apart})
    if device.bar1_mib is not None:
        used = device.bar1_used_mib if isinstance(device, Gpu) else 0
        yield _query("BAR1MemoryInfo", (own_handle,), _usage(device.bar1_mib, used))


def _mib_in_use(device: Gpu | Slice, most: float) -> float:
    listed = sum(process.memory_mib or 0 for process in device.processes)
    return device.memory_used_mib or min(listed, most)


def _limits(spec: Spec, gpu_handle: int, gpu: Gpu) -> Iterator[Answer]:
    """What memory_limits.c knows of a GPU: by its handle for NVML, and by its UUID for CUDA."""
    if gpu.memory_mib is None or gpu.mig:
        return
    backend = spec.memory_limits if has_limits(spec.driver_version) else "off"
    usable = gpu.memory_mib - gpu.memory_reserved_mib
    card = _pointer(gpu_handle) + _pointer(("off", "misc", "dmem").index(backend))
    card += _bytes(gpu.memory_mib) + _bytes(max(usable - _mib_in_use(gpu, usable), 0))
    for name in (gpu_handle, gpu.uuid):
        yield Answer("card", (name,), ((0, card),))
    for call in LIMIT_CALLS:
        yield Answer(call, (gpu_handle,))


def _processes(spec: Spec, own_handle: int, device: Gpu | Slice) -> Iterator[Answer]:
    instances = (NO_INSTANCE, NO_INSTANCE)
    if isinstance(device, Slice):
        instances = device.gpu_instance, device.compute_instance
    # On an H200, clients of MPS were in the compute list too.
    for kind, running in (
        ("Compute", [p for p in device.processes if not p.graphics]),
        ("Graphics", [p for p in device.processes if p.graphics]),
        ("MPSCompute", [p for p in device.processes if p.mps]),
    ):
        for version, extra in (("v2", 0), ("v3", 8 * spec.wide_process_entries)):
            listing = b"".join(_process(each, *instances) + bytes(extra) for each in running)
            yield _query(
                f"{kind}RunningProcesses_{version}", (own_handle,), _uint(len(running)), listing
            )


def _numbers(gpu_handle: int, gpu: Gpu, index: int, wsl: bool) -> Iterator[Answer]:
    limit_mw = None if gpu.power_limit_w is None else round(gpu.power_limit_w * 1000)
    simple = {
        "Index": index,
        "MinorNumber": None if wsl else gpu.minor,
        "PowerUsage": None if gpu.power_w is None else round(gpu.power_w * 1000),
        "PowerManagementLimit": limit_mw,
        "EnforcedPowerLimit": limit_mw,
        "GpuMaxPcieLinkGeneration": gpu.pcie_generation,
        "CurrPcieLinkWidth": gpu.pcie_width,
        "DisplayActive": None if gpu.display is None else 0,
        "ComputeMode": gpu.compute_mode,
        "VirtualizationMode": gpu.virtualization,
        "MaxPcieLinkGeneration": gpu.pcie_generation,
        "MaxPcieLinkWidth": gpu.pcie_width,
        "DisplayMode": gpu.display,
        "PersistenceMode": gpu.persistence,
        "NumaNodeId": gpu.memory_numa_node,
    }
    for name, value in simple.items():
        if value is not None:
            yield _query(name, (gpu_handle,), _uint(value))
    for clock, value in ((0, gpu.cores_clock_mhz), (2, gpu.memory_clock_mhz)):
        if value is not None:
            yield _query("MaxClockInfo", (gpu_handle, clock), _uint(value))
            yield _query("MaxCustomerBoostClock", (gpu_handle, clock), _uint(value))
    if gpu.compute_capability:
        parts = (_uint(int(part)) for part in gpu.compute_capability.split("."))
        yield _query("CudaComputeCapability", (gpu_handle,), *parts)
    if gpu.temperature_c is not None:
        yield Answer("nvmlDeviceGetTemperature", (gpu_handle,), ((2, _uint(gpu.temperature_c)),))
        yield from _versioned("TemperatureV", gpu_handle, {1: _uint(0, gpu.temperature_c)})
    if not gpu.mig:
        yield from _utilization(gpu_handle, gpu)


def _utilization(gpu_handle: int, gpu: Gpu) -> Iterator[Answer]:
    if gpu.gpu_percent is not None:
        yield _query("UtilizationRates", (gpu_handle,), _uint(gpu.gpu_percent, gpu.memory_percent))
    for name, value in (("Encoder", gpu.encoder_percent), ("Decoder", gpu.decoder_percent)):
        if value is not None:
            yield _query(
                f"{name}Utilization", (gpu_handle,), _uint(value), _uint(gpu.codec_period_us)
            )


def _fields(gpu_handle: int, gpu: Gpu) -> Iterator[Answer]:
    yield Answer("nvmlDeviceGetFieldValues", (gpu_handle,))
    wide = {4: gpu.ecc_uncorrected, 7: gpu.ecc_l1, 9: gpu.ecc_l2, 11: gpu.ecc_memory}
    if gpu.remap_pending is not None:
        wide |= {142: gpu.remapped_correctable, 143: gpu.remapped_uncorrectable}
    if gpu.retirement_pending is not None:
        wide |= {29: gpu.retired_pages, 30: 0}
    wide |= {144: gpu.remap_pending, 145: gpu.remap_failed}
    narrow = {31: gpu.retirement_pending, 147: gpu.nvswitch_links or None, 230: gpu.recovery_action}
    if gpu.fabric_state is not None:  # with no links to a switch, an H200 answers a double
        yield Answer("field", (gpu_handle, 147), ((0, _uint(0)), (1, bytes(8))))
    # A narrow value leaves rubbish in the rest of the union, for readers that ignore the type.
    for value_type, padding, values in ((3, bytes(4), wide), (1, b"\xaa" * 4, narrow)):
        for field, value in values.items():
            if value is not None:
                outputs = ((0, _uint(value_type)), (1, _uint(value) + padding))
                yield Answer("field", (gpu_handle, field), outputs)


def _states(gpu_handle: int, gpu: Gpu) -> Iterator[Answer]:
    """Health readings that have NVML calls of their own, and not only field IDs."""
    dram = gpu.ecc_memory if gpu.ecc_dram is None else gpu.ecc_dram
    counts = {
        ("MemoryErrorCounter", (gpu_handle, 0, 0, 2)): dram,
        ("MemoryErrorCounter", (gpu_handle, 0, 0, 7)): gpu.ecc_sram,
        ("TotalEccErrors", (gpu_handle, 1, 0)): gpu.ecc_uncorrected,
        ("CurrentClocksEventReasons", (gpu_handle,)): gpu.clock_reasons,
    }
    for (name, inputs), value in counts.items():
        if value is not None:
            yield _query(name, inputs, _pointer(value))
    if gpu.remap_pending is not None or gpu.remap_failed is not None:
        rows = gpu.remapped_correctable, gpu.remapped_uncorrectable
        flags = bool(gpu.remap_pending), bool(gpu.remap_failed)
        yield _query("RemappedRows", (gpu_handle,), *map(_uint, (*rows, *flags)))
    for name, flag in (
        ("RetiredPagesPendingStatus", gpu.retirement_pending),
        ("UnrepairableMemoryFlag_v1", gpu.memory_unrepairable),
    ):
        if flag is not None:
            yield _query(name, (gpu_handle,), _uint(flag))
    if gpu.sram_threshold_exceeded is not None:
        status = struct.pack("=92xI4x", gpu.sram_threshold_exceeded)
        yield from _versioned("SramEccErrorStatus", gpu_handle, {1: status})
    if gpu.repair_pending is not None:
        yield from _versioned("RepairStatus", gpu_handle, {1: _uint(gpu.repair_pending, 0)})
    feature = _uint(1, 1, 1, bool(gpu.licensed)) + bytes(256) + _uint(1)
    yield _query(
        "GridLicensableFeatures_v4", (gpu_handle,), bytes(8) if gpu.licensed is None else feature
    )


def _links(spec: Spec, gpu: Gpu) -> Iterator[Answer]:
    gpu_handle = handle(gpu)
    if gpu.numa_node is not None:
        yield Answer(
            "nvmlDeviceGetMemoryAffinity", (gpu_handle,), ((2, _pointer(1 << gpu.numa_node)),)
        )
    for other in spec.gpus:
        if gpu.pci_address and other.pci_address:
            same_switch = gpu.pcie_switch is not None and gpu.pcie_switch == other.pcie_switch
            level = 10 if same_switch else 40 if gpu.numa_node == other.numa_node else 50
            yield _query("TopologyCommonAncestor", (gpu_handle, handle(other)), _uint(level))
    # A link is up only if both of its ends are.
    peers = (spec.gpus[peer] for peer in gpu.nvlinks)
    ends = [(0, peer.pci_address, _trains(peer)) for peer in peers]
    ends += [(2, "ffff:ff:ff.0", True)] * gpu.nvswitch_links
    ends += [(255, None, False)] * gpu.spare_nvlinks
    if ends:
        yield Answer("nvmlDeviceGetNvLinkState", (gpu_handle,), code=INVALID_ARGUMENT)
    for link, (kind, address, up) in enumerate(ends):
        yield _query("NvLinkState", (gpu_handle, link), _uint(up and _trains(gpu)))
        yield _query("NvLinkRemoteDeviceType", (gpu_handle, link), _uint(kind))
        if address:
            yield _query("NvLinkRemotePciInfo_v2", (gpu_handle, link), _pci(address))


def _trains(gpu: Gpu) -> bool:
    """Whether a GPU's NVLinks come up. MIG mode shuts them down (see kernel_mig_manager.c)."""
    return gpu.nvlinks_up and not gpu.mig


def _events(gpu_handle: int, gpu: Gpu) -> Iterator[Answer]:
    supported = _ALL_EVENTS if gpu.ecc_uncorrected is not None else EVENT_XID
    supported = supported if gpu.event_types is None else gpu.event_types
    if not gpu.events:
        return
    yield _query("SupportedEventTypes", (gpu_handle,), _pointer(supported))
    # One unsupported bit spoils a registration, so only subsets of those simulated have a row.
    mask = supported = supported & _ALL_EVENTS
    while mask:
        yield Answer("nvmlDeviceRegisterEvents", (gpu_handle, mask))
        mask = (mask - 1) & supported


def _mig(spec: Spec, gpu_handle: int, gpu: Gpu) -> Iterator[Answer]:
    if gpu.mig is None:
        return
    yield _query("MigMode", (gpu_handle,), _uint(gpu.mig), _uint(gpu.mig != gpu.mig_pending))
    yield _query("MaxMigDeviceCount", (gpu_handle,), _uint(7 if gpu.mig else 0))
    for call in ("nvmlDeviceGetGpuInstanceId", "nvmlDeviceGetComputeInstanceId"):
        yield Answer(call, (gpu_handle,), code=INVALID_ARGUMENT)
    yield Answer("nvmlDeviceGetMigDeviceHandleByIndex", (gpu_handle,), code=NOT_FOUND)
    # MIG indexes are filled from the last, so that there are gaps to skip.
    for index, mig_device in zip(range(7 - len(gpu.slices), 7), gpu.slices, strict=True):
        mig_handle = gpu_handle + 1 + index
        yield _query("MigDeviceHandleByIndex", (gpu_handle, index), _pointer(mig_handle))
        yield from _device(
            mig_handle, mig_device, f"{gpu.name} MIG {mig_device.profile}"[:95], INVALID_ARGUMENT
        )
        yield from _processes(spec, mig_handle, mig_device)
        yield _query("GpuInstanceId", (mig_handle,), _uint(mig_device.gpu_instance))
        yield _query("ComputeInstanceId", (mig_handle,), _uint(mig_device.compute_instance))


def _query(name: str, inputs: tuple[int, ...], *outputs: bytes) -> Answer:
    """The usual shape of a call: inputs first, and then outputs."""
    return Answer(f"nvmlDeviceGet{name}", inputs, tuple(enumerate(outputs, len(inputs))))


def _versioned(name: str, device_handle: int, bodies: dict[int, bytes]) -> Iterator[Answer]:
    """A call whose struct begins with its size and version. `bodies` has the rest, by version."""
    yield Answer(f"nvmlDeviceGet{name}", (device_handle,), code=ARGUMENT_VERSION_MISMATCH)
    for version, body in bodies.items():
        first = 4 + len(body) | version << 24
        yield Answer(f"nvmlDeviceGet{name}", (device_handle, first), ((1, _uint(first) + body),))


def _uint(*values: int) -> bytes:
    return struct.pack(f"={len(values)}I", *values)


def _pointer(value: int) -> bytes:
    return struct.pack("=Q", value)


def _text(value: str) -> bytes:
    return value.encode() + b"\0"


def _bytes(mib: float) -> bytes:
    return struct.pack("=Q", round(mib * MIB))


def _usage(total_mib: int, used_mib: float) -> bytes:
    return _bytes(total_mib) + _bytes(max(total_mib - used_mib, 0)) + _bytes(used_mib)


def _pci(address: str) -> bytes:
    domain, bus, device = (int(part, 16) for part in address[:-2].split(":"))
    text = address.upper().encode()
    return struct.pack("=16s5I32s", text, domain, bus, device, 0x10DE, 0, text.rjust(16, b"0"))


def _process(process: Process, gpu_instance: int, compute_instance: int) -> bytes:
    memory = 2**64 - 1 if process.memory_mib is None else process.memory_mib * MIB
    return struct.pack("=I4xQ2I", process.pid, memory, gpu_instance, compute_instance)
