"""The node at one moment. Whatever is not `State` knows the node only through a `Snapshot`."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from nomad_gpu.gpu import model
from nomad_gpu.gpu.inventory import Inventory
from nomad_gpu.gpu.model import Gpu, Kernel
from nomad_gpu.health import missing, reasons
from nomad_gpu.health.nvlinks import NvlinkCount
from nomad_gpu.health.reasons import Reason
from nomad_gpu.node.listing_health import Evidence, ReasonsByListing
from nomad_gpu.node.stored import Release, StoredState
from nomad_gpu.pool.holds import Task
from nomad_gpu.pool.listings import ALL_GPUS, ListingKey
from nomad_gpu.pool.outdated_jobs import OutdatedJob
from nomad_gpu.pool.pool import PoolView
from nomad_gpu.settings import Settings
from nomad_gpu.tasks.cgroups import TaskCgroups

Mode = Literal["starting", "serving", "unavailable", "disabled", "released", "all-ignored"]

_CLOSED_MODES: dict[str, Mode] = {
    reasons.DISABLED.code: "disabled",
    reasons.RELEASED.code: "released",
    reasons.ALL_IGNORED.code: "all-ignored",
}


class DriverView(Struct, frozen=True):
    """What NVML and the kernel showed last."""

    problem: Reason | None = None  # why no GPU can be read
    scanned: bool = False  # NVML has listed the GPUs since it was last opened
    pending: tuple[int, ...] = ()  # the indexes of GPUs that the driver is still attaching
    live: Mapping[str, Gpu] = {}  # the GPUs of the last scan, with only the links that are up
    unidentified: Mapping[int, Reason] = {}  # by index, GPUs that have never given a UUID
    nvlink_counts: Mapping[str, NvlinkCount] = {}
    kernel: Kernel = Kernel()


class Confinement(Struct, frozen=True):
    """Whether raw_exec tasks are kept to the GPUs that they reserved."""

    on: bool = False
    problem: Reason | None = None  # why not, if they should be
    must_change: tuple[str, ...] = ()  # tasks from before, which would not work when confined


class DriverLimits(Struct, frozen=True):
    """Whether the driver holds tasks to the GPU memory that they reserved."""

    problem: str | None = None  # why it holds none
    tasks: dict[str, str | None] = {}  # for each task that has started, why not; None if it does


class Snapshot(Struct, frozen=True):
    settings: Settings
    stored: StoredState
    driver: DriverView
    pool: PoolView
    evidence: Mapping[ListingKey, Evidence]
    unhealthy: ReasonsByListing  # only the listings that are
    degraded: ReasonsByListing
    holders_unknown: Reason | None
    tasks: tuple[Task, ...]  # all that run or may yet; none while holders are unknown
    cgroups: TaskCgroups
    outdated_jobs: tuple[OutdatedJob, ...]
    confinement: Confinement | None  # None until the tasks that Nomad will restore have programs
    driver_limits: DriverLimits | None  # None unless a plugin serves an agent
    announced: bool  # discovery is over, however it went, and Nomad may have its first message
    grants_problem: Reason | None
    kernel_log_problem: str | None
    sample_period: float
    refreshes: int  # how many times a command has asked for a sample with processes
    worker_restarts: int
    worker_avoids_processes: bool

    @property
    def inventory(self) -> Inventory:
        return self.stored.inventory

    @property
    def release(self) -> Release:
        return self.stored.release

    @property
    def mode(self) -> Mode:
        if problem := self.driver.problem:
            return _CLOSED_MODES.get(problem.code, "unavailable")
        return "serving" if self.driver.scanned else "starting"

    @property
    def out_of_service(self) -> ReasonsByListing:
        """`unhealthy`, as an operator means it: a GPU that serves shares is in service."""
        faults = {
            key: tuple(reason for reason in every if reason != reasons.BY_THE_GIB)
            for key, every in self.unhealthy.items()
        }
        return {key: each for key, each in faults.items() if each}

    @property
    def gpus_in_use(self) -> list[Gpu]:
        return model.not_ignored(self.inventory.gpus, self.settings.ignored_gpu_ids)

    @property
    def all_ignored(self) -> bool:
        """Whether every GPU is known, and is in ignored_gpu_ids."""
        ignored, driver = self.settings.ignored_gpu_ids, self.driver
        if not (ignored and driver.scanned) or driver.pending or driver.unidentified:
            return False
        return all(model.wholly_ignored(gpu, ignored) for gpu in self.inventory.gpus)

    @property
    def unoffered(self) -> dict[str, Reason]:
        """By UUID or PCI address, the GPUs that offer no device though they are not ignored."""
        if not self.driver.scanned or self.driver.pending:
            return {}
        hidden = missing.never_shown(self.driver.kernel, self.inventory.gpus)
        empty = (gpu.uuid for gpu in self.gpus_in_use if gpu.mig and not gpu.mig_devices)
        ignored = self.settings.ignored_gpu_ids
        not_shown = missing.reasons_not_shown(hidden, ignored)
        not_bound = missing.reasons_not_bound(self.driver.kernel, self.inventory.gpus, ignored)
        return not_shown | not_bound | dict.fromkeys(empty, reasons.NO_MIG_DEVICES)

    @property
    def unmatched(self) -> list[tuple[str, str]]:
        """The entries of settings that name no GPU, each after the name of its setting."""
        if not self.inventory.gpus or self.driver.pending:
            return []
        return [
            (setting, entry)
            for setting in ("ignored_gpu_ids", "shared_gpu_ids", "memory_gpu_ids")
            for entry in model.unmatched(getattr(self.settings, setting), self.inventory.gpus)
            if entry != ALL_GPUS
            and entry not in self.driver.kernel.other_drivers
            and not any(missing.is_named(gpu, [entry]) for gpu in self.driver.kernel.gpus)
        ]
