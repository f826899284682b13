"""`memory_on_demand`: whole GPUs serve shares when those come, and are whole when they have gone.

`shares.py` gives each share its GPU, and `share_groups.py` says what Nomad is offered.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from nomad_gpu.health.reasons import Reason
from nomad_gpu.pool.groups import ListedDevice
from nomad_gpu.pool.holds import Hold
from nomad_gpu.pool.ids import share_group_name, stable_id, uuid_of
from nomad_gpu.pool.listings import ALL_GPUS, MEMORY_TYPE, Kind, Listing, gib_to_offer
from nomad_gpu.pool.share_groups import ShareGroup, ShareGroups
from nomad_gpu.pool.shares import PoolGpu, ServersKnow, Share, ShareKey, Shares, Stage, rooms
from nomad_gpu.pool.slots import Chooser
from nomad_gpu.pool.stored import StoredShares


class OnDemandView(Struct, frozen=True):
    stored: StoredShares
    groups: tuple[ShareGroup, ...] = ()
    shares: Mapping[ShareKey, Share] = {}  # none while holders are unknown
    gpus: Mapping[str, PoolGpu] = {}
    room: Mapping[str, int] = {}  # the GiB of each that no share has
    withdrawn: frozenset[str] = frozenset()  # the UUIDs of the GPUs that are kept from whole jobs

    def can_start(self, share: Share, callers: Collection[Share]) -> bool:
        """Whether Reserve may respond now with the GPU of this share, which is one of `callers`.
        The response must be right whichever of those it reaches."""
        uuid = share.gpu_uuid or ""
        if share.stage not in (Stage.READY, Stage.SERVED) or self.room.get(uuid, -1) < 0:
            return False
        if share.stage is Stage.SERVED and any(c.stage is not Stage.SERVED for c in callers):
            return False  # it may be using its room already
        for other in (each for each in self.shares.values() if each.stage is Stage.SERVED):
            if other in callers:
                if other.gpu_uuid != uuid:
                    return False
            elif other.gpu_uuid == uuid and set(other.ids).intersection(share.ids):
                return False  # a new grant for those IDs would revoke the other task's
        return True

    def as_listed(self, share: Share) -> ListedDevice:
        """A share that can start, in the terms that every other reservation has."""
        device = self.gpus[share.gpu_uuid or ""].listed.device
        uuid, name = device.uuid, share_group_name(*share.group)
        stable_ids = tuple(stable_id(device_id, uuid) for device_id in share.ids)
        listing = Listing(MEMORY_TYPE, name, stable_ids, uuid, uuid, Kind.SHARE)
        return ListedDevice(device, listing, share.ids)

    def waits_in_vain(self, share: Share, holds: Iterable[Hold]) -> bool:
        """Whether a waiting share can never start. That is so if its own allocation holds a GPU of
        the model, and every such GPU is taken by allocations that are waiting themselves."""
        whole = [(h.holder, uuid_of(h.id)) for h in holds if h.kind is not Kind.SHARE]
        shares = self.shares.values()
        serving = {each.gpu_uuid for each in shares if each.stage is Stage.SERVED}
        waiting = {each.holder for each in shares if each.stage is Stage.WAITING}
        waiting |= {holder for holder, uuid in whole if uuid in serving}
        gpus = {
            u: g for u, g in self.gpus.items() if g.model == share.group.model and not g.reasons
        }
        room = rooms(gpus, (each for each in shares if each.holder in waiting))
        kept = {uuid for holder, uuid in whole if holder in waiting}
        held = (*whole, *((each.holder, each.gpu_uuid) for each in shares))
        has_gpu = any(holder == share.holder and uuid in gpus for holder, uuid in held)
        return has_gpu and all(uuid in kept or room[uuid] < share.gib for uuid in gpus)


class OnDemand:
    """Without `offering` it takes no new shares, but still serves those that have been placed."""

    def __init__(self, stored: StoredShares, *, offering: bool) -> None:
        self._shares, self._groups = Shares(stored.served), ShareGroups(stored.groups)
        self._offering = offering
        self.observe, self.resolve = self._shares.observe, self._shares.resolve
        self.serve = self._shares.serve
        self.view = OnDemandView(stored)

    @property
    def is_in_use(self) -> bool:
        return bool(self._offering or self._shares.shares or self.view != _UNUSED)

    def plan(
        self,
        listed: Iterable[tuple[ListedDevice, tuple[Reason, ...]]],
        holds: Collection[Hold] | None,
        choose: Chooser,
        servers_know: ServersKnow,
        now: float,
    ) -> None:
        shares, groups = self._shares, self._groups
        held = {uuid_of(hold.id) for hold in holds or () if hold.kind is not Kind.SHARE}
        gpus = {
            each.device.uuid: PoolGpu(each, gib, reasons, each.device.uuid in held)
            for each, reasons in listed
            if each.kind in (Kind.WHOLE, Kind.SLOT)
            and isinstance(gib := gib_to_offer(each.device, [ALL_GPUS]), int)
        }
        if holds is None:
            groups.close_all(gpus)
        else:
            shares.plan(gpus, groups.open, lambda idle: choose(idle, 1)[0], servers_know, now)
            placed = shares.shares.values()
            groups.update(placed, gpus, servers_know, now, offering=self._offering)
        self.view = OnDemandView(
            StoredShares(groups.stored, shares.stored),
            groups.view,
            dict(shares.shares),
            gpus if groups.view else {},
            rooms(gpus, shares.shares.values()) if groups.view else {},
            frozenset(shares.withdrawn),
        )


_UNUSED = OnDemandView(StoredShares())
