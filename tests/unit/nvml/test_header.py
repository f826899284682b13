"""The plugin's structs and constants, and those that it takes from pynvml, against nvml.h."""

import ctypes
import struct

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nomad_gpu.gpu import measures, model, topology
from nomad_gpu.health import conditions
from nomad_gpu.nvml import limits_child
from nomad_gpu.nvml.worker import describe, direct, events, health, links, readings
from nomad_gpu.nvml.worker.binding import NvmlCode
from nomad_gpu.sim import answers
from tests.support.nvml_header import CONSTANTS, MEMBERS, SIZES

FABRIC = {"status": "status", "state": "state"}
LIMITS = {"cgroup": "nameSpace", "soft": "softLimit", "hard": "hardLimit"}
OWN_STRUCTS = [  # each with the header's name, and the header's name for each member that is read
    (direct.FabricInfo, "nvmlGpuFabricInfo_t", FABRIC),
    (direct.FabricInfoV2, "nvmlGpuFabricInfo_v2_t", FABRIC | {"health_mask": "healthMask"}),
    (limits_child.MemoryLimits, "nvmlGetMemoryLimits_v1_t", LIMITS),
    (direct.SramStatus, "nvmlEccSramErrorStatus_v1_t", {"exceeded": "bThresholdExceeded"}),
    (
        direct.RepairStatus,
        "nvmlRepairStatus_v1_t",
        {"channel": "bChannelRepairPending", "tpc": "bTpcRepairPending"},
    ),
    (
        direct.UnrepairableMemory,
        "nvmlUnrepairableMemoryStatus_v1_t",
        {"unrepairable": "bUnrepairableMemory"},
    ),
]
PYNVML_STRUCTS = {  # the header's name for each
    "nvmlPciInfo_t": "nvmlPciInfo_t",
    "c_nvmlMemory_t": "nvmlMemory_t",
    "c_nvmlMemory_v2_t": "nvmlMemory_v2_t",
    "c_nvmlBAR1Memory_t": "nvmlBAR1Memory_t",
    "c_nvmlUtilization_t": "nvmlUtilization_t",
    "c_nvmlTemperature_v1_t": "nvmlTemperature_v1_t",
    "c_nvmlFieldValue_t": "nvmlFieldValue_t",
    "c_nvmlEventData_t": "nvmlEventData_t",
    "c_nvmlConfComputeSystemState_t": "nvmlConfComputeSystemState_t",
    "c_nvmlGridLicensableFeatures_v4_t": "nvmlGridLicensableFeatures_t",
    "c_nvmlGridLicensableFeature_v4_t": "nvmlGridLicensableFeature_t",
}
ECC_FIELDS = {"L1": measures._ECC_L1, "L2": measures._ECC_L2, "DEV": measures._ECC_MEMORY}
HEALTH_FIELDS = {
    "GET_GPU_RECOVERY_ACTION": "recovery_action",
    "REMAPPED_COR": "remapped_correctable",
    "REMAPPED_UNC": "remapped_uncorrectable",
    "REMAPPED_PENDING": "remap_pending",
    "REMAPPED_FAILURE": "remap_failed",
    "RETIRED_SBE": "retired_correctable",
    "RETIRED_DBE": "retired_uncorrectable",
    "RETIRED_PENDING": "retirement_pending",
    "ECC_DBE_VOL_TOTAL": "ecc_uncorrected",
}
EVENT_TYPES = {
    "DoubleBitEccError": "EVENT_DOUBLE_BIT_ECC",
    "XidCriticalError": "EVENT_XID",
    "GpuUnavailableError": "EVENT_UNAVAILABLE",
    "GpuRecoveryAction": "EVENT_RECOVERY_ACTION",
}
SIMULATED_ERRORS = {name: name for name in NvmlCode.__members__ if hasattr(answers, name)}
USED = [  # a name in the header, and the value that is used for it
    *((f"NVML_ERROR_{code.name}", code) for code in NvmlCode),
    *((f"NVML_ERROR_{name}", getattr(answers, name)) for name in SIMULATED_ERRORS),
    *((f"NVML_FI_DEV_{name}", health.FIELDS[key]) for name, key in HEALTH_FIELDS.items()),
    *((f"NVML_FI_DEV_ECC_SBE_VOL_{name}", field.id) for name, field in ECC_FIELDS.items()),
    *(
        (f"nvmlEventType{name}", getattr(module, key))
        for name, key in EVENT_TYPES.items()
        for module in (model, answers)
    ),
    ("NVML_ERROR_LIB_RM_VERSION_MISMATCH", answers.VERSION_MISMATCH),
    ("NVML_ERROR_INSUFFICIENT_SIZE", direct._INSUFFICIENT_SIZE),
    ("NVML_ERROR_FUNCTION_NOT_FOUND", direct._FUNCTION_NOT_FOUND),
    ("NVML_ERROR_NOT_SUPPORTED", limits_child._NOT_SUPPORTED),
    ("NVML_ERROR_NOT_FOUND", limits_child._NOT_FOUND),
    ("NVML_DEVICE_MEMORY_LIMIT_MAX", limits_child.NO_LIMIT),
    ("nvmlMemory_v2", measures._MEMORY_V2),
    ("nvmlTemperature_v1", pynvml.nvmlTemperature_v1),
    ("NVML_TEMPERATURE_GPU", measures._TEMPERATURE_GPU),
    ("NVML_MEMORY_ERROR_TYPE_CORRECTED", measures._ECC_DRAM.arguments[0]),
    ("NVML_VOLATILE_ECC", measures._ECC_DRAM.arguments[1]),
    ("NVML_MEMORY_LOCATION_DRAM", measures._ECC_DRAM.arguments[2]),
    ("NVML_MEMORY_LOCATION_SRAM", measures._ECC_SRAM.arguments[2]),
    ("NVML_CLOCK_GRAPHICS", describe._CLOCK_GRAPHICS),
    ("NVML_CLOCK_MEM", describe._CLOCK_MEMORY),
    ("NVML_GPU_INSTANCE_ID_ANY", events._NO_INSTANCE),
    ("NVML_GPU_VIRTUALIZATION_MODE_VGPU", health._VGPU_GUEST),
    ("NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU", conditions._VGPU_HOSTS[0]),
    ("NVML_GPU_VIRTUALIZATION_MODE_HOST_VSGA", conditions._VGPU_HOSTS[1]),
    ("NVML_CC_SYSTEM_FEATURE_ENABLED", health._CONFIDENTIAL),
    ("NVML_NVLINK_MAX_LINKS", links._MAX_NVLINKS),
    ("NVML_NVLINK_DEVICE_TYPE_GPU", links._REMOTE_GPU),
    ("NVML_NVLINK_DEVICE_TYPE_SWITCH", links._REMOTE_SWITCH),
    ("NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT", links._FIELD_SWITCH_LINKS),
    ("NVML_AFFINITY_SCOPE_NODE", links._NODE_SCOPE),
    ("NVML_TOPOLOGY_MULTIPLE", topology.SWITCHES_ONLY),
    ("NVML_COMPUTEMODE_PROHIBITED", conditions._PROHIBITED_MODE),
    ("NVML_COMPUTEMODE_EXCLUSIVE_PROCESS", conditions.EXCLUSIVE_MODE),
    ("NVML_GPU_FABRIC_STATE_NOT_SUPPORTED", conditions._FABRIC_NOT_APPLICABLE),
    ("NVML_GPU_FABRIC_STATE_COMPLETED", conditions._FABRIC_COMPLETE),
    ("NVML_GPU_RECOVERY_ACTION_DRAIN_P2P", conditions._ACTIONS_FOR_PEERS[0]),
    ("NVML_GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN", conditions._ACTIONS_FOR_PEERS[1]),
    ("nvmlClocksEventReasonSwPowerCap", conditions.SLOWDOWNS["power_cap"]),
    ("nvmlClocksThrottleReasonHwSlowdown", conditions.SLOWDOWNS["hardware"]),
    ("nvmlClocksEventReasonSwThermalSlowdown", conditions.SLOWDOWNS["thermal"]),
    ("nvmlClocksThrottleReasonHwThermalSlowdown", conditions.SLOWDOWNS["hardware_thermal"]),
    ("nvmlClocksThrottleReasonHwPowerBrakeSlowdown", conditions.SLOWDOWNS["power_brake"]),
]
VALUE_TYPES = {  # as formats of `struct`
    "UNSIGNED_INT": "=I",
    "UNSIGNED_LONG": "=Q",
    "UNSIGNED_LONG_LONG": "=Q",
    "SIGNED_LONG_LONG": "=q",
    "SIGNED_INT": "=i",
    "UNSIGNED_SHORT": "=H",
}


def place(kind, name):
    return [getattr(kind, name).offset, getattr(kind, name).size]


@pytest.mark.parametrize(("kind", "name", "members"), OWN_STRUCTS)
def test_our_own_structs(kind, name, members):
    assert ctypes.sizeof(kind) == SIZES[name]
    for ours, theirs in members.items():
        assert place(kind, ours) == MEMBERS[f"{name}.{theirs}"]


@pytest.mark.parametrize(("theirs", "name"), PYNVML_STRUCTS.items())
def test_the_structs_that_are_left_to_pynvml(theirs, name):
    kind = getattr(pynvml, theirs)
    assert ctypes.sizeof(kind) == SIZES[name]
    recorded = {key: value for key, value in MEMBERS.items() if key.startswith(f"{name}.")}
    assert {f"{name}.{key}": place(kind, key) for key, _ in kind._fields_} == recorded


def test_the_struct_that_reads_limits_also_sets_them():
    for name in LIMITS.values():
        setting, reading = (MEMBERS[f"nvml{v}MemoryLimits_v1_t.{name}"] for v in ("Set", "Get"))
        assert setting == reading


def test_constants():
    assert [(name, value) for name, value in USED if CONSTANTS[name] != value] == []


def test_field_values():
    entry = bytearray(SIZES["nvmlFieldValue_t"])
    for mark, name in enumerate(("valueType", "nvmlReturn", "value"), 1):
        entry[MEMBERS[f"nvmlFieldValue_t.{name}"][0]] = mark
    assert readings._ENTRY.unpack(entry) == (1, 2, b"\3" + bytes(7))
    assert {kind: each.format for kind, each in readings._INTEGER_TYPES.items()} == {
        CONSTANTS[f"NVML_VALUE_TYPE_{name}"]: code for name, code in VALUE_TYPES.items()
    }


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("DEGRADED_BW", "TRUE", "reduced bandwidth"),
        ("ROUTE_RECOVERY", "TRUE", "a route in recovery"),
        ("ROUTE_UNHEALTHY", "TRUE", "a bad route"),
        ("ACCESS_TIMEOUT_RECOVERY", "TRUE", "access timeouts"),
        ("INCORRECT_CONFIGURATION", "INCORRECT_SYSGUID", "a wrong configuration"),
    ],
)
def test_the_fabrics_health_mask(name, value, words):
    prefix = "NVML_GPU_FABRIC_HEALTH_MASK"
    mask = CONSTANTS[f"{prefix}_{name}_{value}"] << CONSTANTS[f"{prefix}_SHIFT_{name}"]
    polled = model.HealthReadings(fabric_state=3, fabric_health=mask)
    reason = conditions.conditions(model.Gpu("GPU-a", 0), polled)["fabric"]
    assert reason.what == f"the fabric reports {words}"


@given(
    processes=st.lists(
        st.tuples(st.integers(1, 2**22 - 1), st.integers(1, 2**18).map(lambda mib: mib * 2**20)),
        max_size=6,
    ),
    instance=st.sampled_from([0, 13, 0xFFFFFFFF]),
    protected=st.sampled_from([None, 0, 2**29]),
)
def test_a_process_list_is_read_in_either_layout(processes, instance, protected):
    data = b""
    for pid, size in processes:
        entry = bytearray(SIZES["nvmlProcessInfo_t"])
        values = {"pid": pid, "usedGpuMemory": size}
        values |= dict.fromkeys(("gpuInstanceId", "computeInstanceId"), instance)
        for name, value in values.items():
            offset, width = MEMBERS[f"nvmlProcessInfo_t.{name}"]
            entry[offset : offset + width] = value.to_bytes(width, "little")
        data += entry + (b"" if protected is None else struct.pack("=Q", protected))
    assert direct.decode_processes(data.ljust(256, b"\0"), len(processes)) == processes
