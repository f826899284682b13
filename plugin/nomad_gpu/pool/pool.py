"""The pool: the groups and IDs that Nomad is offered, and who holds them.

Nomad counts use by group and ID, and by nothing else. If either changes for a busy GPU, Nomad
takes that GPU for a free one. These rules keep it from giving the GPU to a second task:

1. A device takes new tasks under one listing at a time.
2. A listing that is no longer wanted stays listed, unhealthy. Its hardware gets no new listing
   until the servers have had time to learn that, and a later read of the holds finds none on it.
   A node that has no record of what the servers know begins with HashiCorp's plugin's listings.
3. A listing is unhealthy while there is a hold under another listing that excludes it.
4. While holders are unknown, whatever was held or has been reserved counts as held, until an
   operator says otherwise. Listings then change at once, since no read could ever end the wait.
   A task still waits for the holders of the last read that succeeded.

`ledger.py` keeps these rules, `slots.py` puts slots in front of some of its GPUs, and
`on_demand.py` lends whole GPUs to shares. `Pool` is the only way to change any of them.
docs/architecture.md has a worked example.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu.gpu.inventory import Inventory
from nomad_gpu.gpu.model import Device, Gpu, MigDevice, not_ignored
from nomad_gpu.health.reasons import Reason
from nomad_gpu.pool import groups
from nomad_gpu.pool.groups import DeviceGroup, ListedDevice
from nomad_gpu.pool.holds import Hold
from nomad_gpu.pool.ids import is_slot, stable_id
from nomad_gpu.pool.ledger import REJOIN_SECONDS, SERVER_DELAY_SECONDS, Booking, Ledger
from nomad_gpu.pool.listings import Kind, Listing, ListingKey
from nomad_gpu.pool.on_demand import OnDemand, OnDemandView
from nomad_gpu.pool.shares import ShareKey
from nomad_gpu.pool.slots import Chooser, Slots
from nomad_gpu.pool.stored import StoredLedger, StoredSlots

__all__ = ["REJOIN_SECONDS", "SERVER_DELAY_SECONDS", "Pool", "PoolView"]


class PoolView(Struct, frozen=True):
    """The pool at one moment."""

    groups: tuple[DeviceGroup, ...]
    listed: tuple[ListedDevice, ...]  # the members of all groups
    by_id: Mapping[str, ListedDevice]  # by the IDs that Nomad knows
    bookings: Mapping[ListingKey, Booking]
    holds: tuple[Hold, ...] | None  # under stable IDs; None if holders are unknown
    contested: Mapping[str, tuple[Hold, ...]]  # as in `Ledger`
    slots_trusted: bool
    ledger: StoredLedger
    slots: StoredSlots
    on_demand: OnDemandView

    @property
    def held_ids(self) -> set[str] | None:
        """The stable IDs that are held, or None if holders are unknown."""
        return None if self.holds is None else {hold.id for hold in self.holds}

    @property
    def possibly_held(self) -> set[str]:
        """While holders are unknown, the UUIDs of the devices that a task may have."""
        return {listing.uuid for listing in self.ledger.reserved} if self.holds is None else set()

    def on(self, uuid: str) -> list[ListedDevice]:
        """The listings of the device with this UUID. For a GPU, those of its MIG devices too."""
        return [each for each in self.listed if uuid in (each.device.uuid, each.device.gpu.uuid)]

    def lists(self, device_id: str) -> bool:
        return device_id in self.by_id or any(device_id in g.ids for g in self.on_demand.groups)

    def serves_shares(self, key: ListingKey) -> bool:
        """Whether the device has shares, or is kept from other tasks for their sake."""
        return self.bookings[key].has_shares or key.uuid in self.on_demand.withdrawn

    def stable_id(self, device_id: str) -> str:
        return stable_id(device_id, self.by_id[device_id].device.uuid)

    def earlier_holds(self, device_id: str) -> tuple[Hold, ...]:
        """The holds whose tasks may have the device open when another allocation reserves it."""
        elsewhere = self.bookings[self.by_id[device_id].key].open_elsewhere
        return self.contested.get(self.stable_id(device_id), ()) + elsewhere

    def overdue_holds(self, device_id: str) -> list[Hold]:
        """Those of `earlier_holds` that the servers take for ended, as they have placed another
        allocation on the ID since. If it is the caller that they have given up, there are none."""
        earlier, stable_id = self.earlier_holds(device_id), self.stable_id(device_id)
        if self.holds is None:
            return list(earlier)
        waiting = [hold for hold in self.holds if hold.id == stable_id and hold not in earlier]
        return [old for old in earlier if any(h.create_index >= old.create_index for h in waiting)]


class Pool:
    """Each method brings `view` up to date. Times are in seconds, on one monotonic clock."""

    def __init__(
        self,
        ledger: StoredLedger,
        slots: StoredSlots,
        on_demand: OnDemand,
        ignored: Collection[str],
    ) -> None:
        self._ledger, self._slots, self._on_demand = Ledger(ledger), Slots(slots), on_demand
        self._slots.trusted &= self._reserved_in_slots() <= self._slots.by_gpu.keys()
        self._ignored = ignored
        self._inventory = Inventory()
        self._usable: set[str] = set()  # the UUIDs of the GPUs that exist and are not ignored
        self._wanted: Sequence[Listing] = ()
        self._holds: tuple[Hold, ...] | None = None  # as Nomad has them
        self._read_at = 0.0
        self._arranged_from: object = None
        self.view = PoolView(
            (), (), {}, {}, None, {}, self._slots.trusted, ledger, slots, on_demand.view
        )

    @property
    def is_changing(self) -> bool:
        """Whether something waits for the servers, so that even the time of a read matters."""
        return bool(self._ledger.withdrawing) or self._on_demand.is_in_use

    @property
    def has_share_groups(self) -> bool:
        """Whether it has or wants any. If not, `plan_shares` would do nothing."""
        return self._on_demand.is_in_use

    def want(self, listings: Sequence[Listing], inventory: Inventory, now: float) -> None:
        """Asks for these listings, which must have no ID in common. Of two for one device, both
        are listed, and the first takes the tasks."""
        self._wanted, self._inventory = listings, inventory
        self._usable = {gpu.uuid for gpu in not_ignored(inventory.gpus, self._ignored)}
        self._pass_on_holds(now)
        self._ledger.want(listings, inventory.gpus, now)
        self._update_view()

    def observe(self, holds: tuple[Hold, ...] | None, read_at: float, now: float) -> None:
        """Takes in the holds from a read that began at `read_at`. None means unknown."""
        self._holds, self._read_at = holds, read_at
        self._slots.observe(holds, self._ledger.forgotten)
        self._on_demand.observe(holds, self._ledger.forgotten)
        self._pass_on_holds(now)
        self._update_view()

    def rejoin(self) -> None:
        """The agent has restarted, and its servers knew the node. This comes before `observe`."""
        self._ledger.rejoin()

    def announce(self, now: float) -> None:
        """Nomad gets its first message now. Until then listings come and go with no wait."""
        self._ledger.announce(now)
        self._update_view()

    def assign_slots(
        self, device_ids: Collection[str], healthy: Collection[str], choose: Chooser, now: float
    ) -> None:
        """Chooses the GPUs for the slots among these IDs, from the UUIDs in `healthy`."""
        asked, before = list(dict.fromkeys(filter(is_slot, device_ids))), dict(self._slots.gpus)
        for group in self.view.groups:
            slots = [member.ids[0] for member in group.members if member.kind is Kind.SLOT]
            if asked and set(asked) <= set(slots):
                self._slots.assign(asked, slots, healthy, choose)
        if moved := [uuid for slot, uuid in before.items() if self._slots.gpus[slot] != uuid]:
            self._after_move(moved, now)

    def restore_slots(self, gpus: Mapping[str, str], now: float) -> None:
        """Puts these GPUs back behind these slots."""
        self._slots.put(gpus)
        self._after_move(gpus.values(), now)

    def reserve(self, device_ids: Collection[str]) -> None:
        """Notes that Reserve responds for these IDs."""
        view = self.view
        self._ledger.reserve({view.stable_id(key): view.by_id[key].listing for key in device_ids})
        self._slots.reserve(filter(is_slot, device_ids))
        self._update_view()

    def plan_shares(
        self, usable: Mapping[ListingKey, tuple[Reason, ...]], choose: Chooser, now: float
    ) -> None:
        """Gives GPUs to shares. Only the listings in `usable` may be lent to them, and each comes
        with the reasons why it takes no task now."""
        listed = [(each, usable[each.key]) for each in self.view.listed if each.key in usable]
        self._on_demand.plan(listed, self._ledger.holds, choose, self._ledger.servers_know, now)
        self.view = replace(self.view, on_demand=self._on_demand.view)

    def serve_share(self, callers: Iterable[ShareKey], uuid: str, now: float) -> None:
        """Notes that Reserve responds with this GPU, to the task of one of these shares."""
        self._on_demand.serve(callers, uuid)
        self.observe(self._holds, self._read_at, now)

    def refuse(self, device_ids: Iterable[str], now: float) -> None:
        """Notes that Reserve has given up on these IDs. Any that an earlier holder still has
        become unhealthy, or the servers would send one task after another to wait for them."""
        listed = (device_id for device_id in device_ids if device_id in self.view.by_id)
        overdue = [hold for device_id in listed for hold in self.view.overdue_holds(device_id)]
        self._ledger.mark_overdue(overdue, now)
        self._update_view()

    def forget(self, alloc_id: str, now: float) -> None:
        """Takes an operator's word that an allocation is over. Nomad keeps the record of one that
        it failed to restore, and never ends it."""
        self._ledger.forget(alloc_id)
        self.observe(self._holds, self._read_at, now)

    def assume_drained(self, keys: Collection[ListingKey], now: float) -> None:
        """Takes an operator's word that no task has these devices, unless holders are known."""
        self._ledger.assume_drained(keys, now)
        self._update_view()

    def trust_slots(self) -> None:
        """Takes an operator's word that no task has a GPU from a slot map that was lost."""
        self._slots.trusted = True
        self._update_view()

    def assume_new_agent(self) -> None:
        """The agent stores no allocations, so only a Reserve that we noted can have given out a
        slot's GPU."""
        if not (self._slots.trusted or self._reserved_in_slots()):
            self.trust_slots()

    def _after_move(self, uuids: Iterable[str], now: float) -> None:
        # A GPU that is being withdrawn may now be behind a slot that the servers take for healthy.
        self._ledger.restart_delay((ListingKey(uuid, Kind.SLOT) for uuid in uuids), now)
        self._pass_on_holds(now)
        self._update_view()

    def _reserved_in_slots(self) -> set[str]:
        """The UUIDs of the GPUs that were reserved through a slot. A hold on a slot that has no
        GPU is kept under the slot's own ID, and is not among them."""
        return {uuid for uuid in _in_slots(self._ledger.reserved) if not is_slot(uuid)}

    def _cover_slots(self) -> None:
        listings = (*self._wanted, *self._ledger.told, *self._ledger.listed.values())
        self._slots.cover(_in_slots(listings))

    def _pass_on_holds(self, now: float) -> None:
        """Gives the ledger the holds, with those on slots and shares turned into ones on GPUs."""
        self._cover_slots()
        told = self._ledger.told
        told_uuids = {listing.uuid for listing in told}
        current = _in_slots([*(new for new in self._wanted if new.uuid not in told_uuids), *told])
        in_order = dict.fromkeys(listing.uuid for listing in (*self._wanted, *told))
        usable = (current[uuid] for uuid in in_order if uuid in current and uuid in self._usable)
        self._slots.refill({listing.uuid: (listing.type, listing.name) for listing in usable})
        in_slots = map(self._slots.resolve, self._holds or ())
        holds = self._holds and tuple(map(self._on_demand.resolve, in_slots))
        self._ledger.observe(holds, self._read_at, now)

    def _update_view(self) -> None:
        self._cover_slots()
        ledger, slots, view = self._ledger, self._slots.by_gpu, self.view
        arranged, listed, by_id = view.groups, view.listed, view.by_id
        sources = self._inventory, dict(ledger.listed), slots, set(ledger.withdrawing)
        if sources != self._arranged_from:  # arranging is the dear part, and seldom needed
            self._arranged_from = sources
            arranged = groups.arrange(self._listed_devices(slots), self._inventory.islands)
            listed = tuple(member for group in arranged for member in group.members)
            by_id = {k: v for group in arranged for k, v in groups.by_id(group.members).items()}
        self.view = PoolView(
            groups=arranged,
            listed=listed,
            by_id=by_id,
            bookings=ledger.bookings,
            holds=ledger.holds,
            contested=ledger.contested,
            slots_trusted=self._slots.trusted,
            ledger=ledger.stored,
            slots=self._slots.stored,
            on_demand=self._on_demand.view,
        )

    def _listed_devices(self, slots: Mapping[str, str]) -> Iterable[ListedDevice]:
        """The ledger also keeps the listings of GPUs that are ignored, or that have not been seen
        since a reboot. Nomad is not told of those."""
        gpus = {gpu.uuid: gpu for gpu in self._inventory.gpus}
        for key, listing in self._ledger.listed.items():
            if listing.gpu_uuid not in gpus:
                continue
            device = _device_of(listing, gpus[listing.gpu_uuid])
            if not device.named_by(self._ignored):
                ids = (slots[key.uuid],) if key.kind is Kind.SLOT else listing.ids
                yield ListedDevice(device, listing, ids, key in self._ledger.withdrawing)


def _in_slots(listings: Iterable[Listing]) -> dict[str, Listing]:
    return {listing.uuid: listing for listing in listings if listing.kind is Kind.SLOT}


def _device_of(listing: Listing, gpu: Gpu) -> Device:
    """For a MIG device that is gone, the listing's UUID and name are all that is left."""
    if listing.uuid == gpu.uuid:
        return Device(gpu)
    existing = (mig for mig in gpu.mig_devices if mig.uuid == listing.uuid)
    return Device(gpu, next(existing, MigDevice(listing.uuid, listing.name)))
