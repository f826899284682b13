"""The share groups that Nomad is offered. They only steer the servers: `shares.py` books the GPUs.

- Each model has one spare group, with no GPU. It is healthy while a GPU of that model is idle.
- Each GPU that has shares has one open group, whose free healthy IDs are the GPU's room.
- Any other group is closed, and is listed for the sake of the IDs that are held in it.

A task takes all its GiB from one group, so no group has more IDs than one GPU has GiB. An ID stays
listed until the servers know that it is unhealthy, since the client fails a task on an unknown ID.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from math import inf
from typing import NamedTuple

from msgspec import Struct

from nomad_gpu.gpu.model import Device
from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import Reason
from nomad_gpu.pool.ids import share_group_name, share_id
from nomad_gpu.pool.shares import PoolGpu, ServersKnow, Share, Stage, rooms
from nomad_gpu.pool.stored import GroupKey, StoredShareGroup


class ShareId(NamedTuple):
    """What Nomad is told of one ID."""

    gpu_uuid: str | None = None
    reasons: tuple[Reason, ...] = ()  # why it is unhealthy
    waiting: bool = False  # its holder waits for a GPU


class ShareGroup(Struct, frozen=True):
    name: str
    spare: bool
    gib: int
    devices: tuple[Device, ...]  # those that a task placed here may get
    ids: Mapping[str, ShareId]


_NOT_OFFERED = ShareId(reasons=(reasons.NOT_OFFERED,))


@dataclass
class _Group:
    gib: int
    spare: bool = False
    gpu_uuid: str | None = None  # if it is open
    # The IDs that are listed. One that is no longer held or offered has the time when that ended.
    listed: dict[str, float | None] = field(default_factory=dict)


class ShareGroups:
    def __init__(self, stored: Iterable[StoredShareGroup]) -> None:
        self.view: tuple[ShareGroup, ...] = ()
        self._groups: dict[GroupKey, _Group] = {}
        self._unserved: dict[GroupKey, tuple[str, ...]] = {}
        # The end of a plugin fails each task that waits in Reserve. A batch job is then lost unless
        # its one retry finds room at once, so the IDs of such tasks stay healthy for a while.
        self._for_retries: dict[GroupKey, tuple[str, ...]] = {}
        self._idle_since: dict[str, float] | None = None
        for each in stored:
            listed = dict.fromkeys(_all_ids(each.key, each.gib))
            self._groups[each.key] = _Group(each.gib, each.spare, each.gpu_uuid, listed)
            self._for_retries[each.key] = self._unserved[each.key] = each.unserved

    @property
    def stored(self) -> tuple[StoredShareGroup, ...]:
        return tuple(
            StoredShareGroup(key, g.gib, g.spare, g.gpu_uuid, self._unserved.get(key, ()))
            for key, g in self._groups.items()
        )

    @property
    def open(self) -> dict[GroupKey, str]:
        """The GPU of each open group."""
        return {key: group.gpu_uuid for key, group in self._groups.items() if group.gpu_uuid}

    def close_all(self, gpus: Mapping[str, PoolGpu]) -> None:
        """For while holders are unknown: every ID stays listed, and none is healthy."""
        self._idle_since = self._idle_since and {}
        self._show(gpus, {})

    def update(
        self,
        shares: Collection[Share],
        gpus: Mapping[str, PoolGpu],
        withdrawn: Collection[str],
        servers_know: ServersKnow,
        now: float,
        *,
        offering: bool,
    ) -> None:
        """Without `offering`, the shares that are placed keep their groups, and no more come."""
        placed: dict[GroupKey, list[Share]] = defaultdict(list)
        for share in shares:
            placed[share.group].append(share)
            self._groups.setdefault(share.group, _Group(share.gib))
        on_offer = gpus if offering else {}
        in_use = {share.gpu_uuid for share in shares}
        room = {uuid: gib for uuid, gib in rooms(on_offer, shares).items() if uuid in in_use}
        self._keep_spares(on_offer, placed)
        self._keep_open_groups(on_offer, room, placed)
        rested = self._models_with_an_idle_gpu(on_offer, withdrawn, servers_know, now)
        if servers_know(-inf):
            self._for_retries = {}

        needed: dict[GroupKey, dict[str, ShareId]] = {}
        for key, group in self._groups.items():
            held = {i: _held(share, gpus, offering) for share in placed[key] for i in share.ids}
            free = [i for i in _all_ids(key, group.gib) if i not in held]
            if group.gpu_uuid:
                offered = _room(free, group.gpu_uuid, gpus[group.gpu_uuid], room[group.gpu_uuid])
            else:
                lacking = () if key.model in rested else (reasons.NO_IDLE_GPU,)
                offered = dict.fromkeys(free if group.spare else (), ShareId(reasons=lacking))
            for_retries = dict.fromkeys(self._for_retries.get(key, ()), ShareId())
            needed[key] = offered | for_retries | held
            group.listed = _still_listed(group.listed, needed[key], servers_know, now)
        self._groups = {key: group for key, group in self._groups.items() if group.listed}
        self._unserved = {
            key: tuple(i for s in placed[key] if s.stage is not Stage.SERVED for i in s.ids)
            for key in self._groups
        }
        self._show(gpus, needed)

    def _keep_spares(self, gpus: Mapping[str, PoolGpu], placed: Mapping[GroupKey, object]) -> None:
        sizes: dict[str, int] = {}
        for gpu in gpus.values():
            sizes[gpu.model] = min(gpu.gib, sizes.get(gpu.model, gpu.gib))
        for key, group in self._groups.items():
            if group.spare:
                group.spare = not placed.get(key) and sizes.get(key.model) == group.gib
                if group.spare:
                    del sizes[key.model]
        for model, gib in sizes.items():
            self._add(model, gib).spare = True

    def _keep_open_groups(
        self,
        gpus: Mapping[str, PoolGpu],
        room: Mapping[str, int],
        placed: Mapping[GroupKey, list[Share]],
    ) -> None:
        def suits(key: GroupKey, uuid: str) -> bool:
            """Shares that run on other GPUs may leave a group too few IDs for this one's room."""
            group, held = self._groups[key], {i for share in placed[key] for i in share.ids}
            alike = (key.model, group.gib) == (gpus[uuid].model, gpus[uuid].gib)
            return alike and group.gib - len(held) >= room[uuid]

        for key, uuid in self.open.items():
            if uuid not in room or not suits(key, uuid):
                self._groups[key].gpu_uuid = None
        for uuid in [uuid for uuid in room if uuid not in self.open.values()]:
            closed = (key for key, group in self._groups.items() if not group.gpu_uuid)
            own = (key for key in closed if any(s.gpu_uuid == uuid for s in placed[key]))
            found = next((self._groups[key] for key in own if suits(key, uuid)), None)
            (found or self._add(gpus[uuid].model, gpus[uuid].gib)).gpu_uuid = uuid

    def _add(self, model: str, gib: int) -> _Group:
        used = {key.number for key in self._groups}
        key = GroupKey(model, next(number for number in count() if number not in used))
        return self._groups.setdefault(key, _Group(gib))

    def _models_with_an_idle_gpu(
        self,
        gpus: Mapping[str, PoolGpu],
        withdrawn: Collection[str],
        servers_know: ServersKnow,
        now: float,
    ) -> set[str]:
        """A GPU that has just come free does not count, so that a whole job which the servers have
        kept waiting gets it with no race. One that is free when the plugin starts does."""
        free = [uuid for uuid, gpu in gpus.items() if not (gpu.held or uuid in withdrawn)]
        if self._idle_since is None:
            self._idle_since = dict.fromkeys(free, -inf) if gpus else None
        else:
            self._idle_since = {uuid: self._idle_since.get(uuid, now) for uuid in free}
        idle = (self._idle_since or {}).items()
        rested = (gpus[uuid] for uuid, since in idle if since == -inf or servers_know(since))
        return {gpu.model for gpu in rested if gpu.takes_shares}

    def _show(
        self, gpus: Mapping[str, PoolGpu], needed: Mapping[GroupKey, Mapping[str, ShareId]]
    ) -> None:
        """The spare comes first, because Nomad tends to take the last group that has room."""
        self.view = tuple(
            ShareGroup(
                share_group_name(*key),
                group.spare,
                group.gib,
                tuple(gpu.listed.device for gpu in gpus.values() if gpu.model == key.model),
                {i: needed.get(key, {}).get(i, _NOT_OFFERED) for i in _in_order(group.listed)},
            )
            for key, group in sorted(self._groups.items(), key=lambda each: not each[1].spare)
        )


def _held(share: Share, gpus: Mapping[str, PoolGpu], offering: bool) -> ShareId:
    """A held ID stays healthy if it can, or Nomad could not update its allocation in place."""
    if not share.gpu_uuid:
        return ShareId(waiting=True)
    gpu = gpus.get(share.gpu_uuid)
    closed = () if gpu and offering and not gpu.held else (reasons.NOT_OFFERED,)
    return ShareId(share.gpu_uuid, (gpu.reasons if gpu else ()) or closed)


def _room(free: list[str], uuid: str, gpu: PoolGpu, room: int) -> dict[str, ShareId]:
    """An open group's free IDs. They match the held ones, so that a placement needs no message."""
    closed = ShareId(uuid, gpu.reasons or (reasons.NOT_OFFERED,))
    healthy = free[: max(room, 0)] if gpu.takes_shares else []
    return dict.fromkeys(free, closed) | dict.fromkeys(healthy, ShareId(uuid))


def _still_listed(
    listed: Mapping[str, float | None],
    needed: Collection[str],
    servers_know: ServersKnow,
    now: float,
) -> dict[str, float | None]:
    ended = {i: now if since is None else since for i, since in listed.items() if i not in needed}
    return {i: since for i, since in ended.items() if not servers_know(since)} | dict.fromkeys(
        needed
    )


def _all_ids(key: GroupKey, gib: int) -> list[str]:
    return [share_id(key.number, number) for number in range(gib)]


def _in_order(ids: Iterable[str]) -> list[str]:
    return sorted(ids, key=lambda device_id: (len(device_id), device_id))
