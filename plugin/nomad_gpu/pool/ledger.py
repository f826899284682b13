"""Decides which listings Nomad is told of, and which of them are safe to place tasks on.

It keeps rules 1 to 4 of `pool.py`. Every ID here is a stable ID, so a hold on a slot or a share
names its GPU, if it has one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from nomad_gpu.gpu import model
from nomad_gpu.gpu.model import Gpu
from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import Reason
from nomad_gpu.pool.holds import (
    Hold,
    Holder,
    holders,
    is_like_hashicorps,
    name_allocations,
    possible_callers,
)
from nomad_gpu.pool.ids import is_mig_device, uuid_of
from nomad_gpu.pool.listings import (
    Hardware,
    Kind,
    Listing,
    ListingKey,
    as_hashicorps,
    by_key,
    excludes,
    gpu_of,
)
from nomad_gpu.pool.stored import StoredLedger

SERVER_DELAY_SECONDS = 15.0  # Nomad's servers learn of a change 5 to 10 s late; this has a margin
# After a restart the servers go by the old listings until the client has registered. If its first
# try fails, the next is 15 to 30 s later (retryRegisterNode in Nomad's client/client.go). It sends
# no heartbeat before that, so after a second failure the servers take the node for down,
# unless their limit for heartbeats is longer, as with a raised heartbeat_grace or a new leader.
REJOIN_SECONDS = 45.0

_Listings = Mapping[ListingKey, Listing]


class Booking(Struct, frozen=True):
    """What the ledger knows of one listing."""

    reasons: tuple[Reason, ...]  # why Nomad must place nothing on it
    holders: tuple[Holder, ...] | None  # of the device, under any listing; None if unknown
    reserved: bool  # the device is held, or may be for all that is known
    users: tuple[Holder, ...]  # the holders that are known to have it open, or may have
    open_elsewhere: tuple[Hold, ...]  # holds under other listings whose tasks may have it open
    has_shares: bool = False  # shares may have it open. They are not among `open_elsewhere`


class Ledger:
    def __init__(self, stored: StoredLedger) -> None:
        self.listed = by_key(stored.listed)
        self.reserved = stored.reserved
        self.forgotten = stored.forgotten
        self.holds: tuple[Hold, ...] | None = None
        self.withdrawing: dict[ListingKey, float] = {}  # since when
        self.bookings: dict[ListingKey, Booking] = {}
        # By ID, the holds whose tasks may have it open when another allocation reserves it.
        self.contested: dict[str, tuple[Hold, ...]] = {}
        self._last_known: tuple[Hold, ...] = ()  # the holds of the last read that succeeded
        self._callers = dict(stored.callers)
        self._reserved_blind: set[str] = set()  # IDs reserved since holders became unknown
        self._told_before = stored.listed  # what Nomad goes by until it has our first message
        self._announced_at: float | None = None
        self._rejoining = False
        self._hashicorps: dict[ListingKey, Listing] = {}  # what it would list of `_wanted`
        self._wanted: dict[ListingKey, Listing] = {}
        self._hardware = Hardware()
        self._read_at = 0.0
        self._held: dict[Listing, list[Hold]] = {}  # a key may be a listing that is not listed
        self._overdue: set[Hold] = set()  # holds that a task has waited for in vain

    @property
    def told(self) -> tuple[Listing, ...]:
        """The listings that Nomad knows of."""
        return self._told_before if self._announced_at is None else tuple(self.listed.values())

    @property
    def stored(self) -> StoredLedger:
        return StoredLedger(self.told, self.reserved, self.forgotten, dict(self._callers))

    def servers_know(self, changed_at: float) -> bool:
        """Whether the last read began after the servers must have learnt of a change."""
        if self._announced_at is None or self._may_be_unregistered():
            return False
        return self._read_at >= max(changed_at, self._announced_at) + SERVER_DELAY_SECONDS

    def want(self, listings: Iterable[Listing], gpus: Collection[Gpu], now: float) -> None:
        self._wanted, self._hardware = by_key(listings), Hardware(gpus)
        uuids = {key.uuid for key in self._wanted}
        self._hashicorps = by_key(as_hashicorps(d) for d in model.devices(gpus) if d.uuid in uuids)
        self._update(now)

    def rejoin(self) -> None:
        """Notes that the servers know the node from an earlier run of the agent."""
        self._rejoining = True

    def observe(self, holds: tuple[Hold, ...] | None, read_at: float, now: float) -> None:
        callers = self._callers
        if holds is not None:
            present = {hold.holder.alloc_id for hold in holds}
            self.forgotten = tuple(alloc_id for alloc_id in self.forgotten if alloc_id in present)
            holds = tuple(hold for hold in holds if hold.holder.alloc_id not in self.forgotten)
            self._last_known = holds
            self._overdue &= set(holds)
            blind = {key: possible_callers(holds, key) for key in self._reserved_blind}
            self._reserved_blind.clear()
            self._callers = {k: v for k, v in (callers | blind).items() if _unrecorded(k, v, holds)}
            if self.holds is None:
                self._relist_held(holds)
        self._read_at = read_at
        if holds != self.holds or self.withdrawing or callers != self._callers:
            self.holds = holds
            self._update(now)

    def announce(self, now: float) -> None:
        self._announced_at, self.withdrawing = now, dict.fromkeys(self.withdrawing, now)

    def reserve(self, listings: Mapping[str, Listing]) -> None:
        """Notes that Reserve responds for these IDs, each of which comes with its listing."""
        for device_id in listings:
            self._callers[device_id] = possible_callers(self._last_known, device_id)
        if self.holds is None:
            self._reserved_blind.update(listings)
        self.reserved = tuple(dict.fromkeys((*self.reserved, *listings.values())))
        self._review()

    def mark_overdue(self, holds: Iterable[Hold], now: float) -> None:
        self._overdue.update(holds)
        self._update(now)

    def restart_delay(self, keys: Iterable[ListingKey], now: float) -> None:
        """The servers have to learn again that these listings are being withdrawn."""
        self.withdrawing |= {key: now for key in keys if key in self.withdrawing}

    def forget(self, alloc_id: str) -> None:
        self.forgotten += (alloc_id,)
        self._last_known = tuple(h for h in self._last_known if h.holder.alloc_id != alloc_id)
        self._review()

    def assume_drained(self, keys: Collection[ListingKey], now: float) -> None:
        if self.holds is None:
            uuids = {key.uuid for key in keys}
            self._last_known = tuple(h for h in self._last_known if uuid_of(h.id) not in uuids)
            ended = {other for key in keys for other in self._reserved_otherwise(self.listed[key])}
            self.reserved = tuple(listing for listing in self.reserved if listing not in ended)
            self._update(now)

    def _update(self, now: float) -> None:
        if self.holds is None:
            self.listed, self.withdrawing, self._held = dict(self._wanted), {}, {}
        else:
            if self._announced_at is None:  # Nomad has seen nothing of what we have listed so far
                self.listed, self.withdrawing = by_key(self._told_before), {}
            self._change_listings(self.holds, now)
        self._review()

    def _change_listings(self, holds: tuple[Hold, ...], now: float) -> None:
        """Moves `listed` toward the wanted listings, as far as the holds and the time allow."""
        known = (*self.reserved, *self.listed.values())
        gpu_uuids = {listing.uuid: listing.gpu_uuid for listing in known} | self._hardware.gpu_uuids
        unregistered = self._may_be_unregistered()
        from_hashicorp = unregistered and not self._told_before and self._fit_hashicorps(holds)
        self._list_new_gpus(holds, gpu_uuids, self._hashicorps if from_hashicorp else self._wanted)
        unwanted = (key for key, listing in self.listed.items() if listing != self._wanted.get(key))
        self.withdrawing = {key: self.withdrawing.get(key, now) for key in unwanted}

        # A listing comes or goes once every withdrawn one that may share its hardware is free.
        held = {listing.key for hold in holds if (listing := _listing_of(hold, self.listed))}
        waiting = [
            self.listed[key]
            for key, since in self.withdrawing.items()
            if key in held or unregistered or self._read_at < since + SERVER_DELAY_SECONDS
        ]

        def may_change(listing: Listing) -> bool:
            return not any(excludes(old, listing, self._hardware) for old in waiting)

        for key in list(self.withdrawing):
            if may_change(self.listed[key]):
                del self.withdrawing[key], self.listed[key]
        for key, listing in self._wanted.items():
            if may_change(listing):
                self.listed.setdefault(key, listing)

        self._held = {}
        unlisted = defaultdict(list)
        for hold in holds:
            if listing := _listing_of(hold, self.listed):
                self._held.setdefault(listing, []).append(hold)
            else:
                unlisted[uuid_of(hold.id), hold.type, hold.name, hold.kind].append(hold)
        self._held |= {_listing_from(alike, gpu_uuids): alike for alike in unlisted.values()}
        self.reserved = tuple(sorted(self._held, key=lambda held: (held.ids, held.type, held.name)))

    def _may_be_unregistered(self) -> bool:
        """Whether, as of the last read, the servers may still go by an earlier agent's listings."""
        since = self._announced_at
        return self._rejoining and (since is None or self._read_at < since + REJOIN_SECONDS)

    def _fit_hashicorps(self, holds: Collection[Hold]) -> bool:
        """Whether HashiCorp's plugin could have made these holds, and all that is reserved."""
        as_wanted = (hold for hold in holds if _listing_of(hold, self._wanted))
        return (
            all(map(is_like_hashicorps, holds))
            and all(map(is_like_hashicorps, self.reserved))
            and all(_listing_of(hold, self._hashicorps) for hold in as_wanted)
        )

    def _list_new_gpus(
        self, holds: Iterable[Hold], gpu_uuids: Mapping[str, str | None], first: _Listings
    ) -> None:
        """Gives each GPU that we never listed its listings in `first`.

        It may already be in use, under HashiCorp's plugin or from before `state_dir` was lost.
        Such a device keeps its old group and IDs.
        """
        new_gpus = {listing.gpu_uuid for listing in self._wanted.values()}
        new_gpus -= {listing.gpu_uuid for listing in self.listed.values()}
        holds_by_uuid = defaultdict(list)
        for hold in holds:
            if gpu_uuids.get(uuid_of(hold.id)) in new_gpus and hold.kind is not Kind.SHARE:
                holds_by_uuid[uuid_of(hold.id)].append(hold)
        ignored = self._hardware.uuids - {key.uuid for key in self._wanted}
        inherited = [
            _listing_from(device_holds, gpu_uuids)
            for uuid, device_holds in holds_by_uuid.items()
            if uuid not in ignored and not any(_listing_of(h, first) for h in device_holds)
        ]

        def is_taken(listing: Listing, old: Listing) -> bool:
            # Two MIG devices that are both held were offered at the same time.
            both_held = is_mig_device(old.uuid) and is_mig_device(listing.uuid)
            both_held &= listing.uuid in holds_by_uuid
            return excludes(old, listing, self._hardware, seen_together=both_held)

        for key, listing in first.items():
            if listing.gpu_uuid in new_gpus and not any(is_taken(listing, o) for o in inherited):
                self.listed[key] = listing
        self.listed |= by_key(inherited)

    def _relist_held(self, holds: Collection[Hold]) -> None:
        """While holders were unknown, a held listing may have been replaced by one that was then
        never healthy. Now that they are known, the held one comes back."""
        for old in (listing for listing in self.reserved if listing.kind is not Kind.SHARE):
            newer = {k: new for k, new in self.listed.items() if excludes(old, new, self._hardware)}
            held = any(_listing_of(hold, {old.key: old}) for hold in holds)
            if held and old.gpu_uuid and not any(_listing_of(hold, newer) for hold in holds):
                kept = {key: listing for key, listing in self.listed.items() if key not in newer}
                self.listed = kept | {old.key: old}

    def _review(self) -> None:
        """Works out `bookings` and `contested`."""
        self.bookings = {key: self._booking(listing) for key, listing in self.listed.items()}
        holds_by_id = defaultdict(list)
        for hold in self._last_known:
            holds_by_id[hold.id].append(hold)
        # Reserve is not told who calls. While holders are known, the caller is among them.
        self.contested = {
            device_id: tuple(filter(self._may_be_open, holds))
            for device_id, holds in holds_by_id.items()
            if self.holds is None or (len(holds) > 1 and possible_callers(holds, device_id)[1:])
        }

    def _booking(self, listing: Listing) -> Booking:
        reserved = any(excludes(other, listing, self._hardware) for other in self.reserved)
        if self.holds is None:
            kinds = {other.kind for other in self._reserved_otherwise(listing)}
            taken = [reasons.REGROUPED] if kinds - {Kind.SHARE} else []
            taken += [reasons.SHARES_UNKNOWN] if Kind.SHARE in kinds else []
            earlier = (hold for hold in self._last_known if hold.id in listing.ids)
            given = (*taken, *self._second_listing(listing), *self._still_held(earlier))
            return Booking(given, None, reserved, users=(), open_elsewhere=())
        own, elsewhere, certain = self._held.get(listing, []), list[Hold](), list[Hold]()
        for other, holds in self._held.items():
            listed = self.listed.get(other.key) == other
            if other != listing and excludes(other, listing, self._hardware, seen_together=listed):
                elsewhere += holds
                if other.gpu_uuid or other.uuid == listing.uuid:  # else the GPU is only a guess
                    certain += holds
        shares = [hold for hold in elsewhere if hold.kind is Kind.SHARE]
        elsewhere = [hold for hold in elsewhere if hold.kind is not Kind.SHARE]
        against = [*self._withdrawal(listing), *self._second_listing(listing)]
        if elsewhere:
            against.append(reasons.HELD_IN_OTHER_LISTING.about(holder=name_allocations(elsewhere)))
        against += self._still_held(own)
        open_elsewhere = tuple(filter(self._may_be_open, elsewhere))
        users = holders((*filter(self._may_be_open, own), *open_elsewhere, *shares))
        held_by = holders(own + certain)
        return Booking(tuple(against), held_by, reserved, users, open_elsewhere, bool(shares))

    def _still_held(self, holds: Iterable[Hold]) -> list[Reason]:
        overdue = self._overdue and self._overdue.intersection(holds)
        return [reasons.STILL_HELD.about(holder=name_allocations(overdue))] if overdue else []

    def _withdrawal(self, listing: Listing) -> list[Reason]:
        """The reasons that apply to a listing because it is being withdrawn."""
        if listing.key not in self.withdrawing:
            return []
        against = [] if listing.uuid in self._hardware.uuids else [reasons.GONE]
        changing = (self.listed[key] for key in self.withdrawing)
        in_the_way = (other for other in changing if excludes(other, listing, self._hardware))
        if holds := [hold for other in in_the_way for hold in self._held.get(other, ())]:
            against.append(reasons.HELD_IN_OLD_LISTING.about(holder=name_allocations(holds)))
        return against or [reasons.CHANGING_LISTING]

    def _second_listing(self, listing: Listing) -> list[Reason]:
        """Of wanted listings that exclude each other, only the first takes tasks."""
        if self._wanted.get(listing.key) != listing:
            return []
        first = next(o for o in self._wanted.values() if excludes(o, listing, self._hardware))
        return [] if first == listing else [reasons.SECOND_LISTING]

    def _reserved_otherwise(self, listing: Listing) -> list[Listing]:
        others = (other for other in self.reserved if other != listing)
        return [other for other in others if excludes(other, listing, self._hardware)]

    def _may_be_open(self, hold: Hold) -> bool:
        return hold.reserved or hold.holder.alloc_id in self._callers.get(hold.id, ())


def _listing_of(hold: Hold, listings: _Listings) -> Listing | None:
    """The listing that Nomad would count the hold against. It goes by group and ID alone."""
    uuid, group = uuid_of(hold.id), (hold.type, hold.name)
    for kind in (hold.kind, *Kind):
        listing = listings.get(ListingKey(uuid, kind))
        if listing and (listing.type, listing.name) == group and hold.id in listing.ids:
            return listing
    return None


def _listing_from(holds: Sequence[Hold], gpu_uuids: Mapping[str, str | None]) -> Listing:
    """The listing that the first of these holds on one device was placed under, as far as the
    holds show it: it has only the IDs that are held."""
    first, uuid = holds[0], uuid_of(holds[0].id)
    alike = (h for h in holds if (h.type, h.name, h.kind) == (first.type, first.name, first.kind))
    device_ids = tuple(sorted({hold.id for hold in alike}))
    return Listing(first.type, first.name, device_ids, uuid, gpu_of(uuid, gpu_uuids), first.kind)


def _unrecorded(device_id: str, callers: tuple[str, ...], holds: Iterable[Hold]) -> bool:
    """Whether Nomad has yet to record which of these allocations got Reserve's response."""
    waiting = {h.holder.alloc_id for h in holds if h.id == device_id and not h.reserved}
    return bool(callers) and set(callers) <= waiting
