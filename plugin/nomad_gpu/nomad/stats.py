"""Makes the Stats message from the readings, under the names and units of HashiCorp's plugin."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nomad_gpu.gpu import selectors
from nomad_gpu.gpu.measures import MEASURES, Readings
from nomad_gpu.node.measurements import Measurements
from nomad_gpu.nomad.proto import device_pb2 as pb
from nomad_gpu.nomad.stat_names import GIB_STAT, HELD_STAT
from nomad_gpu.pool.groups import VENDOR, DeviceGroup, ListedDevice
from nomad_gpu.pool.holds import Hold
from nomad_gpu.pool.ids import SLOT_STAT, share_group_name
from nomad_gpu.pool.listings import MEMORY_TYPE, Kind
from nomad_gpu.pool.pool import PoolView

NOT_AVAILABLE = "N/A"


class _Row(NamedTuple):
    key: str
    name: str
    description: str
    out_of: str | None
    ours: bool
    unit: str
    divisor: int


# The first is also the summary.
STATS = tuple(
    _Row(key, *measure.stat, measure.unit.symbol, measure.unit.per_symbol)
    for key, measure in MEASURES.items()
    if measure.stat
)

_Value = tuple[int | None, int | None]
_UNREAD = Readings(), 0.0


class _Entry:
    """One device's part of the message. Few values change in a second, so only those are set."""

    def __init__(
        self, listed: ListedDevice, copies: list[pb.DeviceStats], held: list[bool] | None
    ) -> None:
        """`held` says of each copy whether its ID is held. It is None if holders are unknown."""
        self.device, self.copies = listed.device, len(copies)
        # Without -stats, Nomad's commands show only a device's ID and its summary.
        self._summary = STATS[0]
        if listed.kind is Kind.SLOT:
            short_uuid = listed.device.uuid[: selectors.SHORTEST]
            self._summary = STATS[0]._replace(unit=f"{STATS[0].unit} on {short_uuid}")
        self._stats, *self._replicas = copies
        self._differing: list[tuple[pb.DeviceStats, bool]] = []  # in that, from the first copy
        if held:
            _mark_held(self._stats, held[0])
            self._differing = [
                pair for pair in zip(copies, held, strict=True) if pair[1] != held[0]
            ]
        self._values: list[_Value | None] = [None] * len(STATS)

    def update(self, readings: Readings, moment: float) -> None:
        stats = self._stats
        for number, stat in enumerate(STATS):
            limits = readings if stat.out_of in MEASURES else self.device.gpu
            value = (
                getattr(readings, stat.key),
                getattr(limits, stat.out_of) if stat.out_of else None,
            )
            if stat.ours and value[0] is None and self._values[number] is None:
                continue
            if value != self._values[number]:
                self._values[number] = value
                _set(stats.stats.attributes[stat.name], stat, *value)
                if not number:
                    _set(stats.summary, self._summary, *value)
        stats.timestamp.seconds, stats.timestamp.nanos = divmod(int(moment * 1e9), 10**9)
        for replica in self._replicas:
            replica.CopyFrom(stats)
        for replica, is_held in self._differing:
            _mark_held(replica, is_held)


class StatsMessages:
    """Makes the messages of one stream. It reuses one object, which saves most of the CPU, so each
    message is valid only until the next is made."""

    # Protobuf frees what a message once held only with the message itself, and every replica is
    # a fresh copy each time. So the object is replaced after this many copies of an entry.
    _MOST_COPIES = 50

    def __init__(self) -> None:
        self._groups: tuple[DeviceGroup, ...] = ()
        self._holds: tuple[Hold, ...] | None = None
        self._message = pb.StatsResponse()
        self._entries: list[_Entry] = []
        self._copies = 0

    def next(self, pool: PoolView, measurements: Measurements, now: float) -> pb.StatsResponse:
        self._copies += max((entry.copies for entry in self._entries), default=1)
        has_changed = (pool.groups, pool.holds) != (self._groups, self._holds)
        if has_changed or self._copies > self._MOST_COPIES:
            self._rebuild(pool)
        wall_time = time.time()
        for entry in self._entries:
            readings, age = measurements.readings(entry.device, now) or _UNREAD
            entry.update(readings, wall_time - age)
        return self._message

    def _rebuild(self, pool: PoolView) -> None:
        self._groups, self._holds, held = pool.groups, pool.holds, pool.held_ids
        self._message, self._entries, self._copies = pb.StatsResponse(), [], 0
        for group in pool.groups:
            stats = self._message.groups.add(vendor=VENDOR, type=group.type, name=group.name)
            for listed in group.members:
                ids = listed.ids
                if listed.kind is Kind.MEMORY:
                    ids, others = ids[:1], ids[1:]
                    _mark_reserved(stats, (gib for gib in others if held is None or gib in held))
                copies = [stats.instance_stats[device_id] for device_id in ids]
                flags = None if held is None else [pool.stable_id(key) in held for key in ids]
                self._entries.append(_Entry(listed, copies, flags))
                if listed.kind is Kind.SLOT:
                    stat = stats.instance_stats[ids[0]].stats.attributes[SLOT_STAT]
                    stat.string_val.value = listed.device.uuid
                    stat.desc = "The GPU that is behind this slot"
        held_in_groups = defaultdict[str, list[str]](list)
        for share in pool.on_demand.shares.values():
            held_in_groups[share_group_name(*share.group)] += share.ids
        for name, share_ids in held_in_groups.items():
            stats = self._message.groups.add(vendor=VENDOR, type=MEMORY_TYPE, name=name)
            _mark_reserved(stats, share_ids)


def _mark_held(stats: pb.DeviceStats, is_held: bool) -> None:
    """Lets `status` count held GPUs with a token that cannot read their jobs. It names no job,
    because all who may read the node can read its stats."""
    stat = stats.stats.attributes[HELD_STAT]
    stat.int_numerator_val.value, stat.unit = int(is_held), "#"
    stat.desc = "1 if an allocation holds this device ID"


def _mark_reserved(stats: pb.DeviceGroupStats, device_ids: Iterable[str]) -> None:
    """Gives these IDs of one GiB the least stats that there can be. The GPU's own are on another
    ID, but Nomad warns of any held ID that has none."""
    least = pb.DeviceStats()
    least.timestamp.seconds = int(time.time())
    for value in (least.summary, least.stats.attributes[GIB_STAT]):
        value.int_numerator_val.value, value.unit = 1, "GiB"
    for device_id in device_ids:
        stats.instance_stats[device_id].CopyFrom(least)


def _set(target: pb.StatValue, stat: _Row, value: int | None, of: int | None) -> None:
    target.Clear()
    target.unit, target.desc = stat.unit, stat.description
    if value is None:
        target.string_val.value = NOT_AVAILABLE
        return
    target.int_numerator_val.value = value // stat.divisor
    if of is not None:
        target.int_denominator_val.value = of // stat.divisor
