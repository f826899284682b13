"""The plugin's `State` with no process around it. The test is its worker, disk and clock."""

import msgspec
from msgspec.structs import replace

from nomad_gpu import settings
from nomad_gpu.gpu.inventory import after_reboot
from nomad_gpu.gpu.measures import Readings
from nomad_gpu.gpu.model import (
    EVENT_XID,
    Driver,
    Gpu,
    HealthReadings,
    Kernel,
    MigDevice,
    NvmlEvent,
    Sample,
)
from nomad_gpu.node import commands, events, queueing, reserve
from nomad_gpu.node.state import State
from nomad_gpu.node.stored import StoredState
from nomad_gpu.nvml.protocol import Report, Scan
from nomad_gpu.pool.holds import Hold, Holder
from nomad_gpu.pool.listings import kind_of
from nomad_gpu.tasks import problems
from nomad_gpu.tasks.reader import ClientState

A = Gpu("GPU-aaaaaaaa", 0, "Model", "0000:01:00.0", 0, mig=False, mig_devices_complete=True)
B = replace(A, uuid="GPU-bbbbbbbb", index=1, pci_address="0000:02:00.0", minor=1)
A_IN_MIG = replace(
    A,
    mig=True,
    mig_devices=(MigDevice("MIG-11111111", "Half", 1, 0), MigDevice("MIG-22222222", "Half", 2, 0)),
)


def hold(
    device_id,
    name="Model",
    allocation="first",
    *,
    group_type="gpu",
    reserved=True,
    gpu=None,
    **more,
):
    holder = Holder("default", "job", "group", allocation)
    kind = kind_of(group_type, name, device_id)
    return Hold(holder, group_type, name, device_id, kind, reserved, gpu, **more)


class StateRig:
    """`holds` is what the agent's state file has, or None if it cannot be read. `rejoining` says
    that the agent has just been restarted."""

    def __init__(self, *gpus, holds=None, stored=None, rejoining=False, **config):
        self.rejoining, self.tasks, self.kernel = rejoining, (), Kernel()
        self.gpus, self.holds, self.config, self.now = gpus, holds, config, 0
        self.used_bytes = {}  # by UUID
        self._start(stored or StoredState())

    @property
    def snapshot(self):
        return self.state.snapshot

    def send(self, event):
        self.state.apply(event, self.now)
        return self

    def poll(self, *gpus, pending=()):
        """One report from the worker. If GPUs are given, the machine has those from now on."""
        self.gpus = gpus or self.gpus
        samples = {}
        for gpu in self.gpus:
            readings = {
                part.uuid: Readings(memory_used_bytes=self.used_bytes.get(part.uuid))
                for part in (gpu, *gpu.mig_devices)
            }
            samples[gpu.uuid] = Sample(self.now, HealthReadings(), readings)
        return self.send(
            Report(Scan(Driver(), tuple(self.gpus), self.kernel), samples, {}, pending, 0)
        )

    def read(self, *holds):
        """One read of the state file, after these holds were added to it."""
        if self.holds is None:
            return self.send(events.StateDbRead(problems.STATE_DB_UNREADABLE, self.now))
        self.holds = [*self.holds, *holds]
        state = ClientState(tuple(self.holds), self.tasks, rejoining=self.rejoining)
        return self.send(events.StateDbRead(state, self.now))

    def wait(self, seconds):
        self.now += seconds
        return self.read().poll()

    def xid(self, gpu, number, *instances):
        return self.send(NvmlEvent(gpu.uuid, EVENT_XID, number, *instances))

    def assign(self, *ids):
        """Has GPUs chosen for these slots, and says whether any moved."""
        before = self.snapshot.pool.slots.gpus
        return self.send(events.SlotsRequested(ids)).snapshot.pool.slots.gpus != before

    def reserve(self, *ids):
        """A Reserve that must be served. Gives the UUID for each ID."""
        self.assign(*ids)
        assert not reserve.blocking(self.snapshot, ids)
        self.send(events.Reserved(ids))
        return [self.uuids[device_id] for device_id in ids]

    def reserve_share(self, *ids, call=None):
        """One look of a Reserve for a share. Gives the GPU's UUID, or else the `Delay`."""
        call = call or queueing.Call(ids)
        if delay := call.share_delay(self.snapshot):
            return delay
        shares = call.shares(self.snapshot)
        self.send(events.ShareServed(tuple(share.key for share in shares), shares[0].gpu_uuid))
        return shares[0].gpu_uuid

    def reset_health(self, selector=None):
        return self.send(commands.health_reset(self.snapshot, selector))

    def forget(self, prefix):
        return self.send(commands.allocation_forgotten(self.snapshot, prefix))

    def restart(self, *, ledger=None, slots=None, shares=None, reboot=False, poll=True, **changes):
        """Starts again from what is stored, with the given parts in place of the stored ones."""
        self.config |= changes
        stored = self.snapshot.stored
        stored = replace(stored, ledger=ledger or stored.ledger, slots=slots or stored.slots)
        stored = replace(stored, shares=shares or stored.shares)
        if reboot:
            stored = replace(stored, inventory=after_reboot(stored.inventory), faults={})
        self._start(msgspec.json.decode(msgspec.json.encode(stored), type=StoredState), poll=poll)
        return self

    @property
    def codes(self):
        """By UUID, the codes that make a device unhealthy, and then those that degrade it."""
        unhealthy, degraded = self.snapshot.unhealthy, self.snapshot.degraded
        return {
            key.uuid: [reason.code for reason in (*unhealthy.get(key, ()), *degraded.get(key, ()))]
            for key in {**unhealthy, **degraded}
        }

    @property
    def listed(self):
        """The name of each ID's group."""
        return {key: listed.listing.name for key, listed in self.snapshot.pool.by_id.items()}

    @property
    def uuids(self):
        """The UUID of each ID's device."""
        return {key: listed.device.uuid for key, listed in self.snapshot.pool.by_id.items()}

    def holders(self, device_id):
        pool = self.snapshot.pool
        holders = pool.bookings[pool.by_id[device_id].key].holders
        return None if holders is None else [holder.alloc_id for holder in holders]

    def blocked(self, device_id):
        """The codes that a Reserve of this ID would wait for."""
        blocking = reserve.blocking(self.snapshot, [device_id])
        return [reason.code for each in blocking.values() for reason in each]

    def _start(self, stored, *, poll=True):
        parsed = settings.parse(self.config)
        self.state = State(parsed, stored, problems.STATE_DB_NOT_READ, self.now)
        self.read()
        if poll:
            self.poll()
