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

from nomad_gpu.health.reasons import Reason
from nomad_gpu.pool import packing
from nomad_gpu.pool.groups import ListedDevice
from nomad_gpu.pool.holds import Hold, Holder
from nomad_gpu.pool.ids import model_of_share_group, share_number, stable_id
from nomad_gpu.pool.stored import GroupKey, ServedShare

ServersKnow = Callable[[float], bool]  # whether they know of a change that was made at this time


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
        self._passed_over: set[ShareKey] = set()  # those that an earlier plan could not start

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
        since = {uuid: withdrawal.since for uuid, withdrawal in self._withdrawals.items()}
        ready = {
            u for u, t in since.items() if gpus[u].takes_shares and (t == -inf or servers_know(t))
        }
        served = (share for share in self.shares.values() if share.stage is Stage.SERVED)
        room = rooms(gpus, served)
        homeless = []
        for share in self.shares.values():
            if (
                share.stage is Stage.READY
                and share.gpu_uuid in ready
                and room[share.gpu_uuid] >= share.gib
            ):
                room[share.gpu_uuid] -= share.gib
            elif share.stage is not Stage.SERVED:
                homeless.append(share)
        # Those that have waited go first, and those that were counted against no GPU go last.
        homeless.sort(
            key=lambda s: 0 if s.key in self._passed_over else 1 + (s.group not in open_groups)
        )

        for model in dict.fromkeys(share.group.model for share in homeless):
            usable = [u for u, gpu in gpus.items() if gpu.model == model and gpu.takes_shares]
            shares = [share for share in homeless if share.group.model == model]
            chosen = packing.pack(
                [packing.Need(share.gib, open_groups.get(share.group)) for share in shares],
                {uuid: room[uuid] for uuid in usable if uuid in since},
                ready,
                {uuid: room[uuid] for uuid in usable if uuid not in since},
                choose,
            )
            for share, uuid in zip(shares, chosen, strict=True):
                later = Stage.WITHDRAWING if uuid else Stage.WAITING
                stage = Stage.READY if uuid in ready else later
                self.shares[share.key] = replace(share, stage=stage, gpu_uuid=uuid)
        self._passed_over = {share.key for share in homeless}
        self._withdraw_and_return(gpus, servers_know, now)

    def _review_withdrawals(self, gpus: Mapping[str, PoolGpu]) -> None:
        """Ends those that a whole job has overtaken, or that the servers know by another ID."""
        free = {uuid: gpu.offer for uuid, gpu in gpus.items() if not gpu.held}
        kept = {u: each for u, each in self._withdrawals.items() if free.get(u) == each.offer}
        # A GPU with a served share has been withdrawn since before that share started.
        serving = (uuid for uuid in self._served.values() if uuid in free)
        self._withdrawals = kept | {uuid: _Withdrawal(free[uuid], -inf) for uuid in serving}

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
