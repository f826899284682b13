"""Gives each share a GPU. A share is the GiB that one task holds in one share group.

1. The servers place a share in a group, and the plugin chooses its GPU: one that serves shares
   already, or else an idle one, which is withdrawn from whole jobs. With neither, the share waits.
2. A share starts only when the servers have had time to learn that its GPU is withdrawn, and a
   later read of the holds finds no whole job on it. Until then a whole job wins the GPU.
3. A share may be moved until Reserve responds for it. Then it keeps its GPU until its hold ends.
   Nomad stores the response, which names the GPU, and that record outranks our own.
4. A GPU is whole again once the servers have had time to learn that it serves no share.
5. While holders are unknown no share gets a GPU.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import OnReserve, Reason
from nomad_gpu.pool import packing
from nomad_gpu.pool.groups import ListedDevice
from nomad_gpu.pool.holds import Hold, Holder
from nomad_gpu.pool.ids import model_of_share_group, share_number, stable_id
from nomad_gpu.pool.listings import Kind
from nomad_gpu.pool.stored import GroupKey, ServedShare

ServersKnow = Callable[[float], bool]  # whether they know of a change that was made at this time
LONG_AGO = -inf  # the time of a change that needs no wait, as the servers have long known of it


class ShareKey(NamedTuple):
    alloc_id: str
    task: str
    number: int  # of its share group


class Stage(Enum):
    WAITING = auto()  # no GPU has room for it
    WITHDRAWING = auto()  # its GPU is being withdrawn from whole jobs
    READY = auto()  # it can start
    SERVED = auto()  # Reserve has responded, so its task may have the GPU open


class Share(Struct, frozen=True):
    key: ShareKey
    holder: Holder
    group: GroupKey
    ids: tuple[str, ...]  # one for each GiB
    create_index: int
    stage: Stage = Stage.WAITING
    gpu_uuid: str | None = None

    @property
    def gib(self) -> int:
        return len(self.ids)


class PoolGpu(Struct, frozen=True):
    """A whole GPU that is fit for shares."""

    listed: ListedDevice
    gib: int
    reasons: tuple[Reason, ...]  # why it takes no task of either sort
    held: bool  # by a task that is no share

    @property
    def model(self) -> str:
        return self.listed.device.model

    @property
    def takes_shares(self) -> bool:
        return not (self.reasons or self.held)

    @property
    def offer(self) -> object:
        """What the servers know it by. Under another slot, it has to be withdrawn anew."""
        return self.listed.listing, self.listed.ids


class _Withdrawal(NamedTuple):
    offer: object
    since: float
    empty_since: float | None = None


class Shares:
    def __init__(self, served: Iterable[ServedShare]) -> None:
        self.shares: dict[ShareKey, Share] = {}  # in the order of their placement
        self._served = {ShareKey(s.alloc_id, s.task, s.number): s.gpu_uuid for s in served}
        self._withdrawals: dict[str, _Withdrawal] = {}
        self._planned: set[ShareKey] = set()  # the shares that the last plan had

    @property
    def stored(self) -> tuple[ServedShare, ...]:
        return tuple(ServedShare(*key, uuid) for key, uuid in self._served.items())

    @property
    def withdrawn(self) -> Collection[str]:
        """The UUIDs of the GPUs that are kept from whole jobs."""
        return self._withdrawals.keys()

    def observe(self, holds: Iterable[Hold] | None, forgotten: Collection[str]) -> None:
        if holds is None:
            self.shares, self._withdrawals = {}, {}
            return
        by_key = defaultdict(list)
        for hold in sorted(holds, key=lambda hold: hold.create_index):
            if (key := _key_of(hold)) and key.alloc_id not in forgotten:
                by_key[key].append(hold)
        before, self.shares = self.shares, {}
        for key, (first, *others) in by_key.items():
            group = GroupKey(model_of_share_group(first.name), key.number)
            ids = (first.id, *(hold.id for hold in others))
            share = before.get(key) or Share(key, first.holder, group, ids, first.create_index)
            if uuid := first.gpu_uuid or self._served.get(key):
                share = replace(share, stage=Stage.SERVED, gpu_uuid=uuid)
            self.shares[key] = share
        served = (share for share in self.shares.values() if share.stage is Stage.SERVED)
        self._served = {share.key: share.gpu_uuid for share in served if share.gpu_uuid}

    def resolve(self, hold: Hold) -> Hold:
        """A hold of a share that is served, as one on its GPU. Other holds are unchanged."""
        uuid = (key := _key_of(hold)) and self._served.get(key)
        return replace(hold, id=stable_id(hold.id, uuid), reserved=True) if uuid else hold

    def serve(self, callers: Iterable[ShareKey], uuid: str) -> None:
        """Notes that Reserve responds with this GPU, to the task of one of these shares."""
        for key in callers:
            self._served.setdefault(key, uuid)

    def plan(
        self,
        gpus: Mapping[str, PoolGpu],
        open_groups: Mapping[GroupKey, str],
        choose: Callable[[list[str]], str],
        servers_know: ServersKnow,
        now: float,
    ) -> None:
        """Gives GPUs to the shares that lack one, and withdraws and returns GPUs to match."""
        self._review_withdrawals(gpus)
        ready = {
            uuid
            for uuid, (_, since, _) in self._withdrawals.items()
            if gpus[uuid].takes_shares and (since == LONG_AGO or servers_know(since))
        }
        room = rooms(gpus, (s for s in self.shares.values() if s.stage is Stage.SERVED))
        unsettled = self._without_a_place(ready, room)

        def turn(share: Share) -> tuple[bool, bool]:
            """Those from an earlier plan go first, and those in no GPU's open group go last."""
            return share.key not in self._planned, share.group not in open_groups

        unsettled.sort(key=turn)
        # A whole job in a slot can still change a GPU with shares for an idle one, and goes first.
        overtaken = (gpus[uuid] for uuid in self._served.values() if uuid in gpus)
        idle_is_needed = any(gpu.held and gpu.listed.kind is Kind.SLOT for gpu in overtaken)
        for model in dict.fromkeys(share.group.model for share in unsettled):
            usable = {u: room[u] for u, g in gpus.items() if g.model == model and g.takes_shares}
            withdrawn = {uuid: gib for uuid, gib in usable.items() if uuid in self._withdrawals}
            idle = {
                u: gib for u, gib in usable.items() if u not in withdrawn and not idle_is_needed
            }
            shares = [share for share in unsettled if share.group.model == model]
            needs = [packing.Need(share.gib, open_groups.get(share.group)) for share in shares]
            chosen = packing.pack(needs, withdrawn, ready, idle, choose)
            for share, uuid in zip(shares, chosen, strict=True):
                not_ready = Stage.WITHDRAWING if uuid else Stage.WAITING
                stage = Stage.READY if uuid in ready else not_ready
                self.shares[share.key] = replace(share, stage=stage, gpu_uuid=uuid)
        self._planned = set(self.shares)
        self._withdraw_and_return(gpus, servers_know, now)

    def _without_a_place(self, ready: Collection[str], room: dict[str, int]) -> list[Share]:
        """The shares that need a GPU. One that can start keeps its own, and is taken off `room`."""
        unsettled = []
        for share in self.shares.values():
            uuid = share.gpu_uuid or ""
            if share.stage is Stage.READY and uuid in ready and room[uuid] >= share.gib:
                room[uuid] -= share.gib
            elif share.stage is not Stage.SERVED:
                unsettled.append(share)
        return unsettled

    def _review_withdrawals(self, gpus: Mapping[str, PoolGpu]) -> None:
        """Ends those that a whole job has overtaken, or that the servers know by another ID."""
        free = {uuid: gpu.offer for uuid, gpu in gpus.items() if not gpu.held}
        kept = {u: each for u, each in self._withdrawals.items() if free.get(u) == each.offer}
        # A GPU with a served share has been withdrawn since before that share started.
        serving = (uuid for uuid in self._served.values() if uuid in free)
        self._withdrawals = kept | {uuid: _Withdrawal(free[uuid], LONG_AGO) for uuid in serving}

    def _withdraw_and_return(
        self, gpus: Mapping[str, PoolGpu], servers_know: ServersKnow, now: float
    ) -> None:
        needed = {share.gpu_uuid for share in self.shares.values()}
        for uuid, withdrawal in list(self._withdrawals.items()):
            if uuid in needed:
                self._withdrawals[uuid] = withdrawal._replace(empty_since=None)
            elif withdrawal.empty_since is None:
                self._withdrawals[uuid] = withdrawal._replace(empty_since=now)
            elif servers_know(withdrawal.empty_since):
                del self._withdrawals[uuid]
        for uuid, gpu in gpus.items():
            if uuid in needed and not gpu.held:
                self._withdrawals.setdefault(uuid, _Withdrawal(gpu.offer, now))


def fault_of_all(gpus: Mapping[str, PoolGpu], model: str) -> tuple[Reason, ...]:
    """If no GPU of this model is in service, the reasons of one of them."""
    every = [gpu.reasons for gpu in gpus.values() if gpu.model == model]
    if not every:
        return (reasons.NO_SUCH_GPU,)
    passing = (all(r.handling.on_reserve is OnReserve.SERVE for r in each) for each in every)
    return () if any(passing) else every[0]


def rooms(gpus: Mapping[str, PoolGpu], shares: Iterable[Share]) -> dict[str, int]:
    """By UUID, the GiB that these shares leave free."""
    room = {uuid: gpu.gib for uuid, gpu in gpus.items()}
    for share in shares:
        if share.gpu_uuid in room:
            room[share.gpu_uuid] -= share.gib
    return room


def _key_of(hold: Hold) -> ShareKey | None:
    number = share_number(hold.id)
    return None if number is None else ShareKey(hold.holder.alloc_id, hold.task, number)
