"""The description of a simulated machine. A value left out is one the GPU cannot report.

The fields here are the keys of a profile, so they must keep working in later releases.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_GPUS = 64

Count = Annotated[int, Meta(ge=0, lt=2**22)]
Amount = Annotated[float, Meta(ge=0, lt=2**22)]
Percent = Annotated[int, Meta(ge=0, le=100)]
Seconds = Annotated[float, Meta(ge=0, le=3600)]
Name = Annotated[str, Meta(max_length=80)]
Uuid = Annotated[str, Meta(pattern=r"^[\w/-]{0,72}$", examples=["GPU-fef8089b"])]
Version = Annotated[str, Meta(pattern=r"^\d{1,4}\.\d{1,3}(\.\d{1,3})?$", examples=["580.95.05"])]
PciAddress = Annotated[
    str, Meta(pattern=r"^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$", examples=["0000:3b:00.0"])
]
Capability = Annotated[str, Meta(pattern=r"^\d{1,3}\.\d$", examples=["8.9"])]


class _Table(Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    """A table of a profile, in which an unknown key is an error."""


class Process(_Table):
    """A process that the driver shows on a GPU or a MIG device."""

    pid: Annotated[int, Meta(ge=0, lt=2**32)]
    memory_mib: Count | None = None
    graphics: bool = False
    mps: bool = False


class Slice(_Table):
    """A MIG device."""

    profile: Annotated[str, Meta(pattern=r"^[\w.+-]{1,20}$", examples=["1g.10gb"])]
    gpu_instance: Annotated[int, Meta(ge=0, le=14)]
    memory_mib: Count
    compute_instance: Annotated[int, Meta(ge=0, le=7)] = 0
    uuid: Uuid = ""
    memory_used_mib: Count = 0
    bar1_mib: Count | None = None
    processes: list[Process] = []


class Gpu(_Table):
    """A physical GPU."""

    name: Name = "NVIDIA Simulated GPU"
    uuid: Uuid = ""
    minor: Annotated[int, Meta(ge=0, le=253)] | None = None
    pci_address: PciAddress | None = None
    compute_capability: Capability | None = None
    memory_mib: Count | None = None
    memory_reserved_mib: Amount = 0
    bar1_mib: Count | None = None
    power_limit_w: Amount | None = None
    cores_clock_mhz: Count | None = None
    memory_clock_mhz: Count | None = None
    pcie_generation: Count | None = None
    pcie_width: Count | None = None
    display: bool | None = None
    persistence: bool | None = None
    driver: Annotated[str, Meta(pattern=r"^[\w-]{0,40}$", examples=["vfio-pci"])] = "nvidia"
    listed: bool = True  # whether NVML lists it; the kernel shows it either way
    denied: bool = False  # whether a device cgroup keeps NVML from opening it
    virtualization: Annotated[int, Meta(ge=0, le=4)] = 0
    licensed: bool | None = None
    compute_mode: Annotated[int, Meta(ge=0, le=3)] = 0
    events: bool = True
    event_types: Count | None = None
    codec_period_us: Count = 167_000

    numa_node: Annotated[int, Meta(ge=0, le=63)] | None = None
    memory_numa_node: Count | None = None
    pcie_switch: Count | None = None
    nvlinks: Annotated[list[Count], Meta(max_length=18)] = []  # each peer's position in `gpus`
    nvswitch_links: Annotated[int, Meta(ge=0, le=18)] = 0
    spare_nvlinks: Annotated[int, Meta(ge=0, le=18)] = 0  # ports with nothing on them
    nvlinks_up: bool = True

    mig: bool | None = None
    mig_pending: bool = False
    slices: Annotated[list[Slice], Meta(max_length=7)] = []

    memory_used_mib: Count = 0
    bar1_used_mib: Amount = 0
    power_w: Amount | None = None
    temperature_c: Count | None = None
    gpu_percent: Percent | None = None
    memory_percent: Percent = 0
    encoder_percent: Percent | None = None
    decoder_percent: Percent | None = None
    ecc_l1: Count | None = None
    ecc_l2: Count | None = None
    ecc_memory: Count | None = None
    ecc_dram: Count | None = None
    ecc_sram: Count | None = None
    processes: list[Process] = []

    ecc_uncorrected: Count | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retirement_pending: bool | None = None
    recovery_action: Count | None = None
    fabric_state: Annotated[int, Meta(ge=0, le=255)] | None = None
    fabric_status: Count = 0
    fabric_health: Count = 0
    remapped_correctable: Count = 0
    remapped_uncorrectable: Count = 0
    retired_pages: Count = 0
    sram_threshold_exceeded: bool | None = None
    memory_unrepairable: bool | None = None
    repair_pending: bool | None = None
    clock_reasons: Count | None = None

    cuda: Literal["works", "miscounts", "hangs"] = "works"
    cuda_error: Count = 0

    @property
    def bound(self) -> bool:
        """Whether NVIDIA's driver has the GPU. Any other is only a device on the PCI bus."""
        return self.driver == "nvidia"


class Fault(_Table):
    """How NVML misbehaves: in one call or all, and on one GPU (with its MIG devices) or all."""

    call: str | None = None  # the name of an NVML function; None is all
    gpu: Count | None = None  # a position in `gpus`; None is all
    error: Count = 0
    stall: Seconds = 0
    burn: Seconds = 0
    fate: Literal["return", "hang", "crash"] = "return"
    garble: bool = False


class Spec(_Table):
    """A whole machine: its driver, its GPUs, and the faults of NVML's calls."""

    description: str = ""
    # None is a kernel module that is not loaded, or a library that is not installed.
    driver_version: Version | None = "580.95.05"
    library_version: Version | None = None
    cuda_version: Capability = "13.0"
    wsl: bool = False
    stub: bool = False  # the library is the one that the CUDA toolkit has for linking
    uvm: bool = True
    kernel_log: bool = True
    nvswitches: Annotated[int, Meta(ge=0, le=16)] = 0
    confidential: Literal["off", "not-ready", "ready"] = "off"
    memory_limits: Literal["misc", "dmem", "off"] = "misc"  # how a driver from R615 keeps them
    attach_at_init: bool = False  # whether a plain init stalls or hangs as handle look-ups do
    wide_process_entries: bool = False  # as the first R535 drivers have, unlike nvml.h
    gpus: Annotated[list[Gpu], Meta(max_length=MAX_GPUS)] = []
    faults: list[Fault] = []
