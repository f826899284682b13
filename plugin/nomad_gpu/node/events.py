"""Everything that can change the node's state. `State.apply` has what each event does.

An event has been checked before it is sent, so applying one never fails.
"""

from collections.abc import Mapping

from msgspec import Struct

from nomad_gpu.gpu.model import LoggedXid
from nomad_gpu.health.reasons import Reason
from nomad_gpu.node.snapshot import Confinement, DriverLimits
from nomad_gpu.node.stored import Release
from nomad_gpu.nvml.protocol import Message
from nomad_gpu.pool.groups import ListedDevice
from nomad_gpu.pool.memory import MemoryUsage
from nomad_gpu.pool.shares import ShareKey
from nomad_gpu.tasks.reader import ClientState


class _Event(Struct, frozen=True):
    pass


# From the clock.


class TimePassed(_Event, frozen=True):
    """Old samples expire, and NVML events stop waiting for their Xids."""


class DiscoveryTimedOut(_Event, frozen=True):
    """Nomad must have its first message, though not every GPU has been read."""


# From the background services. The NVML worker's own messages are events too.


class DriverClosed(_Event, frozen=True):
    reason: Reason


class DriverReopening(_Event, frozen=True):
    """The reason to leave the driver closed has ended."""


class WorkerChanged(_Event, frozen=True):
    restarts: int
    avoids_processes: bool  # the query for processes has hung, and is left out for a while


class XidLogged(_Event, frozen=True):
    sequence: int  # the record's number in the kernel's log
    xid: LoggedXid
    before_start: bool  # the record was there already when the plugin started


class KernelLogFailed(_Event, frozen=True):
    problem: str


class StateDbRead(_Event, frozen=True):
    result: ClientState | Reason
    began_at: float
    reserving: frozenset[str] = frozenset()  # IDs that Reserve has just been called for


class UvmChecked(_Event, frozen=True):
    missing: bool


class CdiChecked(_Event, frozen=True):
    problems: Mapping[str, Reason]  # by UUID, for the devices that containers cannot be given


class GrantsWritten(_Event, frozen=True):
    problem: Reason | None  # why that failed


class ConfinementChanged(_Event, frozen=True):
    confinement: Confinement


class DriverLimitsChecked(_Event, frozen=True):
    limits: DriverLimits


class MemoryMeasured(_Event, frozen=True):
    usage: Mapping[str, MemoryUsage]  # by UUID, for the GPUs that are offered by the GiB
    limits_problem: Reason | None  # why no overrun can be killed


# From Nomad's calls.


class StatsRequested(_Event, frozen=True):
    sample_period: float


class SlotsRequested(_Event, frozen=True):
    """A task asks for these IDs, so the best free GPUs go behind the slots among them."""

    device_ids: tuple[str, ...]


class SlotsRestored(_Event, frozen=True):
    """A move could not be stored, so these GPUs go back behind these slots."""

    gpus: Mapping[str, str]


class Reserved(_Event, frozen=True):
    device_ids: tuple[str, ...]


class ShareServed(_Event, frozen=True):
    callers: tuple[ShareKey, ...]  # the response goes to the task of one of these
    gpu_uuid: str


class ReserveRefused(_Event, frozen=True):
    device_ids: tuple[str, ...]


# From an operator's commands.


class RefreshRequested(_Event, frozen=True):
    """The worker is to take a sample now, with each GPU's processes."""


class ReleaseChanged(_Event, frozen=True):
    release: Release


class HealthReset(_Event, frozen=True):
    devices: tuple[ListedDevice, ...]
    whole_node: bool


class AllocationForgotten(_Event, frozen=True):
    alloc_id: str


class Cordoned(_Event, frozen=True):
    uuid: str  # of a GPU or MIG device
    reason: str


class Uncordoned(_Event, frozen=True):
    uuid: str


Event = (
    Message
    | TimePassed
    | DiscoveryTimedOut
    | DriverClosed
    | DriverReopening
    | WorkerChanged
    | XidLogged
    | KernelLogFailed
    | StateDbRead
    | UvmChecked
    | CdiChecked
    | GrantsWritten
    | ConfinementChanged
    | DriverLimitsChecked
    | MemoryMeasured
    | StatsRequested
    | SlotsRequested
    | SlotsRestored
    | Reserved
    | ShareServed
    | ReserveRefused
    | RefreshRequested
    | ReleaseChanged
    | HealthReset
    | AllocationForgotten
    | Cordoned
    | Uncordoned
)
