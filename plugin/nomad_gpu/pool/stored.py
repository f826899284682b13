"""What the pool keeps in `state_dir`. It outlives a reboot, as allocations do."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, field

from nomad_gpu.pool.ids import is_slot, share_id, share_number
from nomad_gpu.pool.listings import MOST_GIB, Listing


class StoredLedger(Struct, frozen=True):
    listed: tuple[Listing, ...] = ()  # what Nomad was last told of
    # The listings that were held when holders were last known, or have been reserved since.
    reserved: tuple[Listing, ...] = field(default=(), name="booked")
    # Allocations that an operator says are over, though Nomad keeps their records.
    forgotten: tuple[str, ...] = field(default=(), name="dismissed")
    # For a stable ID, the allocations that may have made its last Reserve call. Reserve is not
    # told who calls, and Nomad records the response only a moment later.
    callers: dict[str, tuple[str, ...]] = field(default_factory=dict, name="served")


class StoredSlots(Struct, frozen=True):
    gpus: dict[str, str] = {}  # the UUID of the GPU behind each slot
    # For each slot, the allocations that may have made its last Reserve call. Nomad records the
    # response a moment later. None means that holders were unknown.
    callers: dict[str, tuple[str, ...] | None] = field(default_factory=dict, name="given")
    # No task can have a GPU from an earlier map that has been lost.
    trusted: bool = field(default=False, name="sure")

    def __post_init__(self) -> None:
        if not all(map(is_slot, self.gpus)) or len(set(self.gpus.values())) < len(self.gpus):
            raise ValueError("it is no one-to-one map of slots to GPUs")


class GroupKey(NamedTuple):
    """Names the share group `MODEL share-NUMBER`."""

    model: str
    number: int


class StoredShareGroup(Struct, frozen=True):
    key: GroupKey
    gib: Annotated[int, Meta(ge=0, le=MOST_GIB)]
    spare: bool = False
    gpu_uuid: str | None = None
    unserved: tuple[str, ...] = ()  # the IDs of tasks that Reserve has yet to respond to

    def __post_init__(self) -> None:
        number = self.key.number
        if any(share_number(each) != number for each in (share_id(number, 0), *self.unserved)):
            raise ValueError("a share group has an ID that cannot be its own")


class ServedShare(Struct, frozen=True):
    """Reserve has given a task this GPU for the GiB that it holds in one share group."""

    alloc_id: str
    task: str
    number: int  # of the group
    gpu_uuid: str


class StoredShares(Struct, frozen=True):
    groups: tuple[StoredShareGroup, ...] = ()
    served: tuple[ServedShare, ...] = ()
