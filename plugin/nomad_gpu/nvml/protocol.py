"""The messages between the plugin and its worker. Each is one line of JSON.

After an upgrade, a plugin that is still running starts the worker of the new release. So the JSON
must not change: a renamed field or type keeps its old name there, through `name=` or `tag=`.
"""

from typing import NamedTuple

from msgspec import Struct, field

from nomad_gpu.errors import Error
from nomad_gpu.gpu.model import Driver, Gpu, Kernel, NvmlEvent, Sample
from nomad_gpu.health.missing import ReadError
from nomad_gpu.health.reasons import Reason

LONGEST_SAMPLE_PERIOD = 2.0  # in seconds. Health is read with each sample, so this limits its age
HEARTBEAT_SECONDS = 5.0  # seconds between heartbeats, which show that idle GPUs are still polled

INIT_CALL = "nvmlInitWithFlags"
ATTACH_CALL = "nvmlDeviceGetHandleByIndex"  # attaches the GPU, unless init has done so
WAIT_CALL = "nvmlEventSetWait_v2"  # blocks until an event comes or its timeout ends


class Polling(Struct, frozen=True):
    """What the plugin wants read, and how often. Periods are in seconds."""

    library: str | None = None  # the path of NVML, or None to search for it
    ignored: tuple[str, ...] = ()  # selectors of the GPUs that are only identified, never polled
    scan_period: float = 60.0  # between descriptions of the GPUs
    sample_period: float = 1.0  # between polls of their load and health
    process_period: float | None = None  # between lists of their processes; None for no lists
    held: frozenset[str] = frozenset()  # UUIDs of GPUs that are polled in full even when idle
    watched: frozenset[str] = frozenset()  # UUIDs of GPUs whose processes come with every sample
    refresh: int = 0  # a new number asks for a sample now, with processes
    first_ever: bool = True  # the plugin knows no GPU yet, so the first scan waits for slow ones


class WorkerPlan(Polling, frozen=True):
    """All that the worker is to do: the polling, and what the supervisor keeps it away from."""

    # The indexes below are valid only if this equals the worker's `Enumerated.enumeration`.
    enumeration: str = field(default="", name="listing")
    quarantined: dict[int, ReadError] = {}  # GPUs not to touch, each with the error to report
    suspects: frozenset[int] = frozenset()  # GPUs not to touch until a probe has cleared them
    avoided: frozenset[str] = frozenset()  # names of NVML functions not to call
    avoid_processes: bool = False  # do not list processes
    attach_at_init: bool = True  # attach all GPUs in NVML's init, rather than one at a time
    # If set, the worker is a probe: it polls only the GPU with this index, once, and exits.
    probe: int | None = field(default=None, name="trial")


class Scan(Struct, frozen=True):
    """The description of the driver and of every GPU that could be identified."""

    driver: Driver
    gpus: tuple[Gpu, ...]
    kernel: Kernel = Kernel()


class Enumerated(Struct, frozen=True, tag="Listed"):
    """Tells the supervisor which GPUs there are, before the worker touches any of them."""

    # The count and the kernel's PCI addresses. If this changes, indexes may mean other GPUs.
    enumeration: str = field(name="listing")
    count: int


class Report(Struct, frozen=True, tag=True):
    """The result of one polling pass."""

    scan: Scan | None  # None if it has not changed
    samples: dict[str, Sample]  # by the GPU's UUID; only those that have not been sent before
    # By index, since a GPU that cannot be read may not give its UUID.
    read_errors: dict[int, ReadError] = field(name="troubles")
    pending: tuple[int, ...]  # indexes of the GPUs whose first poll is still under way
    refresh: int  # the `Polling.refresh` that was in force when the pass began


class Quarantined(Struct, frozen=True, tag=True):
    """From the supervisor: a GPU has just hung or crashed a worker, and is no longer polled."""

    error: ReadError = field(name="trouble")


class Unavailable(Struct, frozen=True, tag=True):
    """NVML as a whole cannot be used."""

    reason: Reason


class UnavailableError(Error):
    """Raised in the worker, which then sends `Unavailable` with this reason."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(str(reason))
        self.reason = reason


class LimitRequest(NamedTuple):
    """For `limits.py`, whose child is not the worker."""

    cgroup: str  # its full path
    uuid: str  # of a whole GPU
    hard_bytes: int | None = None  # the limit to set; None only reads it


class LimitFailure(NamedTuple):
    what: str
    may_pass: bool = False  # the driver gave no answer, so a later try may succeed


Message = Report | Quarantined | Unavailable | NvmlEvent  # what the supervisor delivers
WorkerMessage = Enumerated | Message  # what it reads from a worker
