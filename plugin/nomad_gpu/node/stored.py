"""The part of the node's state that is kept in `state_dir`, in one file for each field."""

from msgspec import Struct

from nomad_gpu.gpu.inventory import Inventory
from nomad_gpu.health.cordons import CordonRecord
from nomad_gpu.health.history import History
from nomad_gpu.pool.stored import StoredLedger, StoredShares, StoredSlots


class Release(Struct, frozen=True):
    """An operator's command to leave the driver closed."""

    active: bool = False
    until: float | None = None  # in Unix time; None means until `nomad-gpu resume`


class StoredState(Struct, frozen=True):
    release: Release = Release()
    inventory: Inventory = Inventory()
    faults: dict[str, History] = {}  # by the key of the GPU's tracker
    kernel_log_position: int = -1  # the sequence number of the last Xid taken from that log
    ledger: StoredLedger = StoredLedger()
    slots: StoredSlots = StoredSlots()
    shares: StoredShares = StoredShares()
    cordons: dict[str, CordonRecord] = {}  # by the UUID of a GPU or MIG device
