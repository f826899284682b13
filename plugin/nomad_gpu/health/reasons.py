"""Every reason that the plugin gives for a problem. Programs match on codes, never on words.

`conditions.py` has the evidence for each polled condition, with its source.
"""

from collections.abc import Collection, Iterable
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace


class Effect(StrEnum):
    """What a reason does to a device. The values are stored, and shown in JSON."""

    DEGRADED = "degraded"  # the device still takes new tasks
    UNHEALTHY = "withdrawn"  # the device takes no new tasks
    FATAL = "ruinous"  # it takes none, and the tasks that run on it cannot finish


class OnReserve(Enum):
    """What Reserve does for a device that a reason makes unhealthy."""

    REFUSE = auto()  # it refuses, once the servers have had time to learn of the reason
    WAIT = auto()  # it waits longer, because the reason usually passes by itself
    QUEUE = auto()  # it waits for other tasks to end, which may take any time
    SERVE = auto()  # it serves, because the reason only keeps new placements away


class Handling(NamedTuple):
    """The columns of the table that go with a reason's code, and so are never stored with it."""

    permanent: bool = False  # no later reading lifts the reason; only a reset of the GPU does
    ignorable: bool = True  # ignored_reasons may name it
    on_reserve: OnReserve = OnReserve.REFUSE


class Reason(Struct, frozen=True):
    code: str
    what: str
    remedy: str
    effect: Effect = Effect.UNHEALTHY

    def __str__(self) -> str:
        return f"{self.what}; {self.remedy}"

    @property
    def degrades(self) -> bool:
        """Whether the device only counts as degraded, and stays healthy."""
        return self.effect == Effect.DEGRADED

    @property
    def handling(self) -> Handling:
        return handling(self.code)

    def about(self, **details: object) -> "Reason":
        """This row of the table, with its blanks filled in."""
        what, remedy = self.what.format(**details), self.remedy.format(**details)
        return replace(self, what=what, remedy=remedy)


TABLE: dict[str, Reason] = {}  # the reasons that can apply to a device, by code
_HANDLING: dict[str, Handling] = {}


def handling(code: str) -> Handling:
    """A code that this release does not know, as from another node, gets the defaults."""
    return _HANDLING.get(code, Handling())


def join(reasons: Iterable[Reason]) -> str | None:
    return ". Also: ".join(map(str, reasons)) or None


def codes(reasons: Iterable[Reason]) -> str:
    return ",".join(dict.fromkeys(reason.code for reason in reasons))


def apply_overrides(
    reasons: Iterable[Reason], ignored: Collection[str], fatal: Collection[str]
) -> list[Reason]:
    """The reasons, with the effects that ignored_reasons and fatal_reasons give them."""
    if not (ignored or fatal):
        return list(reasons)
    effects = dict.fromkeys(fatal, Effect.UNHEALTHY) | dict.fromkeys(ignored, Effect.DEGRADED)
    return [
        replace(reason, effect=effects[reason.code])
        if reason.code in effects and reason.degrades != (reason.code in ignored)
        else reason
        for reason in reasons
    ]


def _row(
    code: str,
    what: str,
    remedy: str,
    effect: Effect = Effect.UNHEALTHY,
    *,
    permanent: bool = False,
    ignorable: bool = True,
    on_reserve: OnReserve = OnReserve.REFUSE,
) -> Reason:
    _HANDLING[code] = Handling(permanent, ignorable, on_reserve)
    return TABLE.setdefault(code, Reason(code, what, remedy, effect))


def _degraded(code: str, what: str, remedy: str) -> Reason:
    return _row(code, what, remedy, Effect.DEGRADED)


_RESET = "reset the GPU"
_RESET_LATER = "reset the GPU when it is free"
_REPLACE = "have the GPU replaced"
_DMESG = "look in dmesg"

# A GPU cannot be read.
LOST = _row("lost", "the GPU is lost", "look for Xid 79 in dmesg, and reboot", Effect.FATAL)
MISSING = _row(
    "missing", "the driver no longer lists the GPU", f"{_DMESG}, and reboot", Effect.FATAL
)
RESET_REQUIRED = _row(
    "reset-required", "the GPU needs a reset", "see `nomad-gpu release --help`", Effect.FATAL
)
NO_POWER = _row("no-power", "the GPU lacks power", "check the power cables")
NO_INTERRUPTS = _row("no-interrupts", "the GPU's interrupts do not work", f"{_DMESG}, and reboot")
NO_ANSWER = _row("no-answer", "the GPU does not answer ({error})", _DMESG)
QUARANTINED = _row("quarantined", "the driver {failed} on this GPU, in {call}", _DMESG)
NO_READINGS = _row("no-readings", "every reading of the GPU fails", f"{_DMESG}, and {_RESET}")
DENIED = _row(
    "denied",
    "the agent may not open the GPU, as when a device cgroup denies it",
    "allow its node, or put it in ignored_gpu_ids",
)

# A GPU has nothing to offer.
NOT_LISTED = _row(
    "not-listed",
    "the kernel has bound the GPU, but NVML does not show it",
    "look for RmInitAdapter in dmesg, and check its power and seating",
)
NO_DRIVER = _row(
    "no-driver",
    "the GPU is on the PCI bus, but no driver is bound to it",
    "look for NVRM in dmesg, which says why the driver skipped it, or put it in ignored_gpu_ids",
)
OTHER_DRIVER = _row(
    "other-driver",
    "the GPU is bound to {driver}, and not to NVIDIA's driver",
    "unbind it and load NVIDIA's driver, or put it in ignored_gpu_ids",
)
NO_MIG_DEVICES = _row(
    "no-slices",
    "the GPU is in MIG mode, but has no MIG devices",
    "create some with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG mode off",
)

# The GPU reports a condition.
RECOVERY_ACTION = _row(
    "recovery-action", "the driver asks for recovery action {action}", "{remedy}"
)
REMAP_FAILED = _row("remap-failed", "row remapping failed", _REPLACE)
RETIREMENT_PENDING = _row("retirement-pending", "memory pages are waiting to be retired", "reboot")
FABRIC_NOT_READY = _row(
    "fabric-not-ready",
    "the NVSwitch fabric is not ready",
    "check nvidia-fabricmanager",
    on_reserve=OnReserve.WAIT,
)

SRAM_THRESHOLD = _row("sram-threshold", "SRAM errors have passed their threshold", _REPLACE)
UNREPAIRABLE = _row("memory-unrepairable", "the GPU's memory is beyond repair", _REPLACE)
PROHIBITED = _row(
    "compute-prohibited", "the compute mode is Prohibited", "run `nvidia-smi -c DEFAULT`"
)
UNATTESTED = _row(
    "confidential-not-ready",
    "confidential computing is on, and the GPUs are not set ready",
    "attest them, then run `nvidia-smi conf-compute -srs 1`",
)

# The GPU takes tasks, but something is wrong.
REMAP_PENDING = _degraded(
    "remap-pending", "a memory row will be remapped at the next reset", _RESET_LATER
)
REPAIR_PENDING = _degraded("repair-pending", "a repair waits for the next reset", _RESET_LATER)
ECC_UNCORRECTED = _degraded(
    "ecc-uncorrected", "the GPU has had uncorrected ECC errors", _RESET_LATER
)
RETIREMENT_LIMIT = _degraded(
    "retirement-limit", "too many memory pages have been retired", _REPLACE
)
INFOROM = _degraded("inforom-corrupt", "the InfoROM is corrupt", "have the vendor write it again")
SLOWDOWN = _degraded(
    "slowdown", "the hardware has slowed the clocks", "check cooling and the power supply"
)
NVLINKS_DOWN = _degraded(
    "nvlinks-down", "only {up} of {expected} NVLinks are up", f"{_DMESG}, and {_RESET_LATER}"
)
_FABRIC_LOG = "look in the log of nvidia-fabricmanager"
FABRIC_FAILED = _degraded(
    "fabric-failed",
    "registering with the fabric failed (error {status}), so it has no peers",
    _FABRIC_LOG,
)
FABRIC_UNHEALTHY = _degraded("fabric-unhealthy", "the fabric reports {problems}", _FABRIC_LOG)
PEER_RECOVERY = _degraded(
    "peer-recovery", "traffic between GPUs needs recovery action {action}", "{remedy}"
)
MIG_PENDING = _degraded(
    "mig-pending", "a change of MIG mode waits for the next reset", _RESET_LATER
)
EXCLUSIVE = _degraded(
    "exclusive-mode",
    "the compute mode is exclusive, so only one of its replicas can work at a time",
    "run `nvidia-smi -c DEFAULT` or MPS, or do not share it",
)
NOT_BY_THE_GIB = _degraded(
    "no-units",
    "the GPU is not offered by the GiB, since {cause}",
    "leave it out of memory_gpu_ids",
)
UNLICENSED = _degraded(
    "unlicensed", "the vGPU has no licence, and will be slowed", "check nvidia-gridd"
)
VGPU_HOST = _degraded(
    "vgpu-host", "the driver is one for hosting vGPUs", "install one for CUDA, or ignore the GPU"
)
NO_UVM = _degraded(
    "no-uvm",
    "there is no /dev/nvidia-uvm, which CUDA needs",
    "run `nvidia-modprobe -u -c 0` at every boot",
)
CDI_STALE = _degraded(
    "cdi-stale",
    "containers cannot be given the GPU: {cause}",
    "write the CDI file again, as `nomad-gpu doctor` shows",
)
FIELDS_FAIL = _degraded(
    "fields-unreadable",
    "the driver's health fields cannot be read, so some faults go unseen",
    _DMESG,
)
MISSED_XID = _degraded(
    "missed-xid",
    "Xid {number}, {meaning}, came while the GPU was not watched",
    "{remedy} unless that was done",
)
AMBIGUOUS_XID = _degraded(
    "ambiguous-xid",
    "{xid}, but the kernel's log does not say on which GPU of this PCI device",
    "reset those GPUs when they are free",
)
JOB_XID = _degraded(
    "job-xid",
    "{xid}, came while a job held the GPU, and is taken to be that job's doing",
    "look for a bug in its kernels; this lifts after a day",
)
HARMLESS_XID = _degraded(
    "harmless-xid",
    "Xid 74 reported an NVLink error that NVIDIA says can be ignored",
    "this lifts after a day",
)

# The GPU has had a fault, which is remembered.
XID = _row("xid", "Xid {number}, {meaning}", "{remedy}", Effect.FATAL, permanent=True)
DOUBLE_BIT_ECC = _row(
    "double-bit-ecc", "double-bit ECC error", _RESET, Effect.FATAL, permanent=True
)
UNAVAILABLE = _row(
    "unavailable", "the driver reports the GPU unavailable", _RESET, Effect.FATAL, permanent=True
)

# Nomad could give the device to two tasks.
CHANGING_LISTING = _row(
    "changing-form",
    "its group or IDs are changing",
    "it returns by itself within a minute",
    ignorable=False,
    on_reserve=OnReserve.SERVE,
)
HELD_IN_OLD_LISTING = _row(
    "held-in-old-form",
    "its group, IDs or MIG devices are to change, but the GPU is held by {holder}",
    "it returns by itself when that ends",
    ignorable=False,
    on_reserve=OnReserve.SERVE,
)
HELD_IN_OTHER_LISTING = _row(
    "held-in-other-form",
    "the GPU is held by {holder} under another group or ID",
    "it returns by itself when that ends",
    ignorable=False,
    on_reserve=OnReserve.SERVE,
)
# The codes of a sound GPU that waits for its new group or IDs.
CHANGING = frozenset(
    row.code for row in (CHANGING_LISTING, HELD_IN_OLD_LISTING, HELD_IN_OTHER_LISTING)
)
STILL_HELD = _row(
    "still-held",
    "the device is still held by {holder}, which came earlier",
    "wait for it to stop, or if Nomad no longer has it see `nomad-gpu reset-health --help`",
    ignorable=False,
    on_reserve=OnReserve.WAIT,
)
EXEC_DEVICES_WRONG = _row(
    "exec-devices-wrong",
    "an exec task has lost its device nodes, or has another GPU's, in allocation {allocations}",
    "run `nomad alloc stop` on it",
    ignorable=False,
    on_reserve=OnReserve.WAIT,
)
GONE = _row(
    "gone",
    "the GPU's MIG mode or MIG devices have changed, so this device no longer exists",
    "ask for one that does",
    Effect.FATAL,
    ignorable=False,
)
REGROUPED = _row(
    "regrouped",
    "its group or IDs changed after it was reserved, so Nomad could give it to two tasks",
    "drain the node, then run `nomad-gpu reset-health --all`",
    ignorable=False,
)
SLOTS_UNKNOWN = _row(
    "slots-unknown",
    "there is no map of the slots and holders are unknown, so a task may have this GPU",
    "see `nomad-gpu doctor`, or drain the node and run `nomad-gpu reset-health --all`",
    ignorable=False,
)

# With memory_on_demand, a sound GPU serves whole jobs or shares, and never both.
BY_THE_GIB = _row(
    "by-the-gib",
    "the GPU serves tasks by the GiB now",
    "it is whole again within 30 s of the last one's end",
    ignorable=False,
    on_reserve=OnReserve.SERVE,
)
NO_IDLE_GPU = _row(
    "no-idle-gpu",
    "no GPU of this model is idle, so no more can serve tasks by the GiB",
    "this lifts when one has been idle for 15 s",
    ignorable=False,
    on_reserve=OnReserve.SERVE,
)
NOT_OFFERED = _row(
    "not-offered",
    "this GiB is not offered now",
    "nothing needs doing",
    ignorable=False,
    on_reserve=OnReserve.SERVE,
)
NO_SUCH_GPU = _row(
    "no-such-gpu",
    "no GPU of this model can serve tasks by the GiB here any longer",
    "run the task on another node",
    ignorable=False,
)
SHARES_UNKNOWN = _row(
    "shares-unknown",
    "holders are unknown, so tasks by the GiB may still have this GPU",
    "see `nomad-gpu doctor`, or drain the node and run `nomad-gpu reset-health --all`",
    ignorable=False,
    on_reserve=OnReserve.WAIT,
)
WAITING_FOR_GPU = _row(
    "waiting-for-gpu",
    "the task was placed, but other tasks have taken the GPUs that it could use",
    "it starts when one has room, or `nomad-gpu rescue` moves it",
    ignorable=False,
    on_reserve=OnReserve.QUEUE,
)

# NVML as a whole cannot be used.
NO_BINDING = _row(
    "no-nvidia-support",
    "the Python module pynvml is missing",
    "install nvidia-ml-py, or with Nix use the package built with nvidiaGpuSupport = true",
)
NO_LIBRARY = _row(
    "library-missing",
    "libnvidia-ml.so.1 was not found",
    "install the NVIDIA driver, or set nvml_library to its path",
)
BAD_LIBRARY = _row("library-unusable", "{library} cannot be loaded ({error})", "{remedy}")
MODULE_NOT_LOADED = _row(
    "module-not-loaded",
    "the NVIDIA kernel module is not loaded",
    "run `modprobe nvidia`, or install the driver",
)
STUB_LIBRARY = _row(
    "library-stub",
    "{library} finds no driver, though one is loaded, so it is likely the CUDA toolkit's stub",
    "take it off the library path, or set nvml_library to the driver's own",
)
VERSION_MISMATCH = _row(
    "version-mismatch",
    "driver version mismatch: the library is {library} but the kernel module is {module}",
    "{remedy}",
)
INIT_FAILED = _row(
    "init-failed", "NVML cannot start ({error})", "check that this user may open /dev/nvidiactl"
)
NO_GPUS = _row("no-gpus", "the driver lists no GPUs", "look for NVRM in dmesg")
COUNT_FAILED = _row("count-failed", "the driver cannot list its GPUs ({error})", _DMESG)
NO_WORKER = _row("no-worker", "the NVML worker cannot start ({error})", "restart the agent")
WORKER_FAILED = _row("worker-failed", "the NVML worker {failed}", f"{_DMESG} and the agent's log")
WORKERS_STUCK = _row("workers-stuck", "NVML workers are stuck in the kernel", "reboot")

# The plugin keeps tasks away, by an operator's command or for want of knowledge.
DISABLED = _row(
    "disabled", "the plugin is disabled", "set enabled = true in its config block", ignorable=False
)
RELEASED = _row(
    "released", "the driver was released by an operator", "run `nomad-gpu resume`", ignorable=False
)
CORDONED = _row(
    "cordoned",
    "an operator cordoned the GPU ({reason})",
    "run `nomad-gpu uncordon`",
    ignorable=False,
)
IN_USE_OUTSIDE = _row(
    "in-use-outside",
    "over half of the GPU's memory is in use outside Nomad",
    "it returns by itself when that is freed",
    on_reserve=OnReserve.SERVE,
)
ALL_IGNORED = _row(
    "all-ignored", "every GPU is in ignored_gpu_ids", "take out those for Nomad", ignorable=False
)
NOT_READ = _row(
    "not-read",
    "the device has not been read lately",
    "if this lasts, see the agent's log",
    on_reserve=OnReserve.WAIT,
)
MAYBE_IGNORED = _row(
    "maybe-ignored",
    "its PCI address is unknown, so ignored_gpu_ids may name it",
    "list UUIDs there",
)
GRANTS_UNSAVED = _row(
    "grants-unsaved",
    "grants cannot be saved in {directory} ({error})",
    "make it writable for the agent, or free space there",
    ignorable=False,
)


# The pool was asked for two listings of one device. No setting does that, or can name this reason.
SECOND_LISTING = Reason(
    "second-listing", "the device takes tasks under another group or ID", "ask for it there"
)
