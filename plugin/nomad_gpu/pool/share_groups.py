"""The share groups that Nomad is offered. They only steer the servers: `shares.py` books the GPUs.

- Each model has one spare group, with no GPU. It is healthy while a GPU of that model has no task.
- Each GPU that has shares has one open group, whose free healthy IDs are the GPU's room.
- Any other group is closed, and is listed for the sake of the IDs that are held in it.

A task takes all its GiB from one group, so no group has more IDs than one GPU has GiB. An ID stays
listed until the servers know that it is unhealthy, since the client fails a task on an unknown ID.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeVar

from msgspec import Struct

from nomad_gpu.gpu.model import Device
from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import Reason
from nomad_gpu.pool.ids import share_group_name, share_id
from nomad_gpu.pool.shares import (
    LONG_AGO,
    PoolGpu,
    ServersKnow,
    Share,
    ShareKey,
    Stage,
    fault_of_all,
    rooms,
)
from nomad_gpu.pool.stored import GroupKey, StoredShareGroup

_T = TypeVar("_T")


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
        self._first_waiters: dict[str, ShareKey] = {}  # by ID
        # These two are kept by `_with_recent`.
        self._waiters: dict[tuple[str, ShareKey], float | None] = {}  # each with one of its IDs
        self._held_whole: dict[str, float | None] = {}  # by UUID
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
        self._show(gpus, {})

    def update(
        self,
        shares: Collection[Share],
        gpus: Mapping[str, PoolGpu],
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
        rested = self._models_with_an_idle_gpu(on_offer, in_use, servers_know, now)
        followers = self._later_waiters(shares, servers_know, now)
        if servers_know(LONG_AGO):  # that is, of this plugin's first message
            self._for_retries = {}

        needed: dict[GroupKey, dict[str, ShareId]] = {}
        for key, group in self._groups.items():
            held: dict[str, ShareId] = {}
            for share in placed[key]:
                closed = share.key in followers or not offering
                held |= dict.fromkeys(share.ids, _held(share, gpus, closed=closed))
            free = [i for i in _all_ids(key, group.gib) if i not in held]
            if group.gpu_uuid:
                offered = _room(free, group.gpu_uuid, gpus[group.gpu_uuid], room[group.gpu_uuid])
            else:
                lacking = () if key.model in rested else (reasons.NO_IDLE_GPU,)
                offered = dict.fromkeys(free if group.spare else (), ShareId(reasons=lacking))
            for_retries = dict.fromkeys(self._for_retries.get(key, ()), ShareId())
            needed[key] = offered | for_retries | held
            group.listed = _with_recent(group.listed, needed[key], servers_know, now)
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
            """Whether the group has a free ID for each free GiB of this GPU. It may have too few,
            if some of its shares run on other GPUs."""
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
        in_use: Collection[str | None],
        servers_know: ServersKnow,
        now: float,
    ) -> set[str]:
        """A GPU that a whole job has just left does not count, so that the next whole job gets it
        with no race. One that shares have left counts at once, or a failed share's retry would find
        no room, and be lost."""
        held = [uuid for uuid, gpu in gpus.items() if gpu.held]
        self._held_whole = _with_recent(self._held_whole, held, servers_know, now)
        busy = {*in_use, *self._held_whole}
        return {gpu.model for uuid, gpu in gpus.items() if gpu.takes_shares and uuid not in busy}

    def _later_waiters(
        self, shares: Iterable[Share], servers_know: ServersKnow, now: float
    ) -> set[ShareKey]:
        """The shares that wait on IDs on which another has just waited. Those IDs are closed.

        A first waiter's IDs stay healthy, for the sake of `_for_retries`. So when it is stopped to
        move it, Nomad may put it back on them. A second stop then does move it.
        """
        waiting = {(i, s.key) for s in shares if s.stage is Stage.WAITING for i in s.ids}
        self._waiters = _with_recent(self._waiters, waiting, servers_know, now)
        self._first_waiters = {
            device_id: self._first_waiters.get(device_id, key) for device_id, key in self._waiters
        }
        return {key for device_id, key in waiting if self._first_waiters[device_id] != key}

    def _show(
        self, gpus: Mapping[str, PoolGpu], needed: Mapping[GroupKey, Mapping[str, ShareId]]
    ) -> None:
        """The spares come first. Of a few groups with room, Nomad 1.11 seldom takes the first."""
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


def _held(share: Share, gpus: Mapping[str, PoolGpu], *, closed: bool) -> ShareId:
    """A held ID stays healthy if it can, or Nomad could not update its allocation in place."""
    not_offered = (reasons.NOT_OFFERED,)
    if not share.gpu_uuid:
        against = fault_of_all(gpus, share.group.model) or (not_offered if closed else ())
        return ShareId(reasons=against, waiting=True)
    if not (gpu := gpus.get(share.gpu_uuid)):
        return ShareId(share.gpu_uuid, not_offered)
    return ShareId(share.gpu_uuid, gpu.reasons or (not_offered if closed or gpu.held else ()))


def _room(free: list[str], uuid: str, gpu: PoolGpu, room: int) -> dict[str, ShareId]:
    """An open group's free IDs. An ID reads the same once it is held, so that needs no message."""
    closed = ShareId(uuid, gpu.reasons or (reasons.NOT_OFFERED,))
    healthy = free[: max(room, 0)] if gpu.takes_shares else []
    return dict.fromkeys(free, closed) | dict.fromkeys(healthy, ShareId(uuid))


def _with_recent(
    before: Mapping[_T, float | None],
    current: Collection[_T],
    servers_know: ServersKnow,
    now: float,
) -> dict[_T, float | None]:
    """What is current, with None, and what ended too lately for the servers to know, with when."""
    ended = {key: now if at is None else at for key, at in before.items() if key not in current}
    return {key: at for key, at in ended.items() if not servers_know(at)} | dict.fromkeys(current)


def _all_ids(key: GroupKey, gib: int) -> list[str]:
    return [share_id(key.number, number) for number in range(gib)]


def _in_order(ids: Iterable[str]) -> list[str]:
    return sorted(ids, key=lambda device_id: (len(device_id), device_id))
