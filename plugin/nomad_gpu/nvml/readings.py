"""The queries made on every sample. They are most of the plugin's cost: count before adding."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from nomad_gpu.gpu.records import Process, Readings
from nomad_gpu.nvml import host
from nomad_gpu.nvml.caller import MEMORY_V2, Caller, FabricInfo, FabricInfoV

Handle = Any

_TEMPERATURE_GPU = 0
# Volatile corrected errors in L1, L2 and memory; then the fields of `Vitals`, in its order.
_FIELDS = (7, 9, 11, 230, 144, 145, 31, 4)
# An entry's type, return code and value. Reading them through pynvml takes a fifth of a sample.
_ENTRY = struct.Struct("=24xII8s")
_INTEGER_TYPES = {kind: struct.Struct(f"={code}") for kind, code in enumerate("IQQqiH", 1)}


def gpu(
    nvml: Caller, handle: Handle, *, mig: bool, system_memory: bool
) -> tuple[Readings, list[int | None]]:
    """The readings, and the leading fields of `Vitals`."""
    rates = encoder = decoder = None
    if not mig:
        rates = nvml.ask("nvmlDeviceGetUtilizationRates", handle)
        encoder = nvml.ask("nvmlDeviceGetEncoderUtilization", handle)
        decoder = nvml.ask("nvmlDeviceGetDecoderUtilization", handle)
    values = fields(nvml, handle, _FIELDS)
    readings = Readings(
        *(host.system_memory() if system_memory else memory(nvml, handle)),
        *bar1(nvml, handle),
        power_mw=nvml.ask("nvmlDeviceGetPowerUsage", handle),
        temperature_c=_temperature(nvml, handle),
        gpu_percent=rates and rates.gpu,
        memory_percent=rates and rates.memory,
        encoder_percent=encoder and encoder[0],
        decoder_percent=decoder and decoder[0],
        ecc_l1=values[0],
        ecc_l2=values[1],
        ecc_memory=values[2],
    )
    return readings, values[3:]


def mig_slice(nvml: Caller, handle: Handle, parent: Readings) -> Readings:
    """Memory is the slice's own. Power and temperature can only be the whole card's."""
    return Readings(
        *memory(nvml, handle),
        *bar1(nvml, handle),
        power_mw=parent.power_mw,
        temperature_c=parent.temperature_c,
    )


def memory(nvml: Caller, handle: Handle) -> tuple[int | None, int | None]:
    """Used and total. As in nvidia-smi, the newer call's used omits the driver's reserve."""
    info = nvml.ask("nvmlDeviceGetMemoryInfo", handle, MEMORY_V2)
    if nvml.declined:
        info = nvml.ask("nvmlDeviceGetMemoryInfo", handle)
    return (_amount(info.used), _amount(info.total)) if info else (None, None)


def bar1(nvml: Caller, handle: Handle) -> tuple[int | None, int | None]:
    info = nvml.ask("nvmlDeviceGetBAR1MemoryInfo", handle)
    return (_amount(info.bar1Used), _amount(info.bar1Total)) if info else (None, None)


def fabric(nvml: Caller, handle: Handle) -> tuple[int | None, int | None]:
    """State and status."""
    info = FabricInfoV()
    nvml.ask("nvmlDeviceGetGpuFabricInfoV", handle, ctypes.byref(info))
    if nvml.declined:
        info = FabricInfo()
        nvml.ask("nvmlDeviceGetGpuFabricInfo", handle, ctypes.byref(info))
    return (None, None) if nvml.code else (info.state, info.status)


def fields(nvml: Caller, handle: Handle, ids: Sequence[int]) -> list[int | None]:
    """Many values for the price of one call. Each may fail by itself."""
    entries = nvml.ask("nvmlDeviceGetFieldValues", handle, ids)
    if entries is None:
        return [None] * len(ids)
    values: list[int | None] = []
    for kind, code, union in _ENTRY.iter_unpack(bytes(entries)):
        if code:
            nvml.codes.add(code)
        member = None if code else _INTEGER_TYPES.get(kind)
        values.append(_amount(member.unpack_from(union)[0]) if member else None)
    return values


def processes(nvml: Caller, handle: Handle) -> tuple[Process, ...] | None:
    found: dict[int, Process] = {}
    for kind in ("Graphics", "Compute"):
        listed = nvml.ask(f"nvmlDeviceGet{kind}RunningProcesses_v3", handle)
        if nvml.declined:
            listed = nvml.ask(f"nvmlDeviceGet{kind}RunningProcesses_v2", handle)
        found |= {entry.pid: Process(entry.pid, entry.usedGpuMemory) for entry in listed or ()}
    return None if listed is None else tuple(found.values())


def _temperature(nvml: Caller, handle: Handle) -> int | None:
    degrees: int | None = nvml.ask("nvmlDeviceGetTemperatureV", handle, _TEMPERATURE_GPU)
    if nvml.declined:
        degrees = nvml.ask("nvmlDeviceGetTemperature", handle, _TEMPERATURE_GPU)
    return degrees


def _amount(value: int) -> int | None:
    """NVML writes all ones for "not available", which would not fit Nomad's integers either."""
    return value if 0 <= value < 2**63 else None
