"""Readings as a Stats message, under the names and units of HashiCorp's plugin."""

import time
from typing import NamedTuple

from nomad_gpu.gpu.devices import Device
from nomad_gpu.gpu.groups import VENDOR, Group
from nomad_gpu.gpu.records import MIB, Readings
from nomad_gpu.gpu.sharing import device_ids
from nomad_gpu.node.state import State
from nomad_gpu.nomad.proto import device_pb2 as pb

NOT_AVAILABLE = "N/A"


class Stat(NamedTuple):
    name: str
    unit: str
    description: str
    divisor: int = 1


# In the order of `_values`. The first is also the summary.
STATS = (
    Stat("Memory state", "MiB", "Memory in use, of the total", MIB),
    Stat("BAR1 buffer state", "MiB", "BAR1 memory in use, of the total", MIB),
    Stat("Power usage", "W", "Power drawn by the card, of its limit", 1000),
    Stat("Temperature", "C", "Temperature of the die"),
    Stat("GPU utilization", "%", "Share of time that a kernel ran"),
    Stat("Memory utilization", "%", "Share of time that memory was read or written"),
    Stat("Encoder utilization", "%", "Load on the video encoder"),
    Stat("Decoder utilization", "%", "Load on the video decoder"),
    Stat("ECC L1 errors", "#", "Corrected errors in the L1 cache since the driver loaded"),
    Stat("ECC L2 errors", "#", "Corrected errors in the L2 cache since the driver loaded"),
    Stat("ECC memory errors", "#", "Corrected errors in memory since the driver loaded"),
)

_Value = tuple[int | None, int | None]
_UNREAD = Readings(), 0.0


class _Entry:
    """One device's part of the message. Few values change in a second, so only those are set."""

    def __init__(self, device: Device, copies: list[pb.DeviceStats]) -> None:
        self.device = device
        self._stats, *self._replicas = copies
        self._values: list[_Value | None] = [None] * len(STATS)

    def update(self, readings: Readings, moment: float) -> None:
        stats = self._stats
        for number, value in enumerate(_values(readings, self.device.gpu.power_limit_mw)):
            if value != self._values[number]:
                self._values[number], stat = value, STATS[number]
                _set(stats.stats.attributes[stat.name], stat, *value)
                if not number:
                    _set(stats.summary, stat, *value)
        stats.timestamp.seconds, stats.timestamp.nanos = divmod(int(moment * 1e9), 10**9)
        for replica in self._replicas:
            replica.CopyFrom(stats)


class Messages:
    """Makes one stream's messages. Each is valid until the next is made."""

    # Protobuf frees what a message once held only with the message itself, and every replica is
    # a fresh copy each time.
    _USES = 50

    def __init__(self, state: State) -> None:
        self._state = state
        self._groups: tuple[Group, ...] = ()
        self._message = pb.StatsResponse()
        self._entries: list[_Entry] = []
        self._uses = 0

    def next(self) -> pb.StatsResponse:
        self._uses += max((group.replicas for group in self._groups), default=1)
        if self._groups is not self._state.groups or self._uses > self._USES:
            self._rebuild()
        now, wall = time.monotonic(), time.time()
        for entry in self._entries:
            readings, age = self._state.readings(entry.device, now) or _UNREAD
            entry.update(readings, wall - age)
        return self._message

    def _rebuild(self) -> None:
        self._groups, self._message = self._state.groups, pb.StatsResponse()
        self._entries, self._uses = [], 0
        for group in self._groups:
            part = self._message.groups.add(vendor=VENDOR, type=group.type, name=group.name)
            for device in group.devices:
                ids = device_ids(device.uuid, group.replicas)
                self._entries.append(_Entry(device, [part.instance_stats[one] for one in ids]))


def _values(readings: Readings, power_limit_mw: int | None) -> tuple[_Value, ...]:
    return (
        (readings.memory_used_bytes, readings.memory_total_bytes),
        (readings.bar1_used_bytes, readings.bar1_total_bytes),
        (readings.power_mw, power_limit_mw),
        (readings.temperature_c, None),
        (readings.gpu_percent, None),
        (readings.memory_percent, None),
        (readings.encoder_percent, None),
        (readings.decoder_percent, None),
        (readings.ecc_l1, None),
        (readings.ecc_l2, None),
        (readings.ecc_memory, None),
    )


def _set(target: pb.StatValue, stat: Stat, value: int | None, of: int | None) -> None:
    target.Clear()
    target.unit, target.desc = stat.unit, stat.description
    if value is None:
        target.string_val.value = NOT_AVAILABLE
        return
    target.int_numerator_val.value = value // stat.divisor
    if of is not None:
        target.int_denominator_val.value = of // stat.divisor
