"""The node against a model of Nomad, through random orders of mishaps.

One machine has whole GPUs, slots, replicas, MIG devices, GPUs by the GiB and shares, at once and in
turn. The model's servers place on what they were told up to ten seconds ago, or for longer if they
are away or a registration fails, and its client records a response of Reserve only later.
"""

import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations, count, permutations
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from nomad_gpu.gpu import model
from nomad_gpu.gpu.model import GIB, MigDevice
from nomad_gpu.node import events
from nomad_gpu.node.queueing import Call
from nomad_gpu.pool.holds import Task
from nomad_gpu.pool.ids import is_share
from nomad_gpu.pool.pool import REJOIN_SECONDS, SERVER_DELAY_SECONDS
from nomad_gpu.pool.stored import StoredLedger, StoredShares, StoredSlots
from tests.support.random_walk import step, walk
from tests.support.state_rig import A_IN_MIG, A, StateRig, hold

SERVERS_LAG = 10  # seconds
SECOND_REGISTRATION = 35  # seconds after a restart, at the latest
GIB_EACH = 3
GPUS = [
    replace(
        A, uuid=f"GPU-{c * 8}", index=n, pci_address=f"0000:0{n}:00.0", memory_bytes=GIB_EACH * GIB
    )
    for n, c in enumerate("abcd")
]
FIRST, SECOND, THIRD, FOURTH = UUIDS = [gpu.uuid for gpu in GPUS]
HALF, OTHER_HALF = A_IN_MIG.mig_devices
QUARTER = MigDevice("MIG-33333333", "Quarter", 3, 0)
# The hardware behind each UUID.
PARTS = {uuid: {uuid} for uuid in UUIDS} | {
    FIRST: {"left", "right"},
    HALF.uuid: {"left"},
    OTHER_HALF.uuid: {"right"},
    QUARTER.uuid: {"right"},
}

FIRST_GPU = [
    GPUS[0],
    replace(GPUS[0], mig=True, mig_devices=(HALF, OTHER_HALF)),
    replace(GPUS[0], mig=True, mig_devices=(HALF, QUARTER)),
    replace(GPUS[0], name="Renamed"),
]
CONFIGS = [
    dict(zip(("placement", "group_by", "group_name"), grouping, strict=True))
    | dict(zip(("replicas", "shared_gpu_ids"), sharing, strict=True))
    | {"memory_gpu_ids": memory, "ignored_gpu_ids": ignored, "mig_type": mig_type}
    | {"memory_on_demand": on_demand}
    for grouping in [
        ("auto", "model", ""),
        ("auto", "model", "all"),
        ("auto", "island", ""),
        ("best-linked", "model", ""),
        ("best-linked", "model", "all"),
        ("scheduler", "model", ""),
        ("scheduler", "island", ""),
    ]
    for sharing in [(1, []), (1, []), (2, []), (3, []), (2, [HALF.uuid]), (2, [SECOND])]
    for memory in [[], [], [THIRD], [GPUS[0].pci_address, FOURTH]]
    for ignored in [[], [], [], [FIRST], [OTHER_HALF.uuid], [GPUS[1].pci_address]]
    for mig_type in ["gpu-mig", "gpu"]
    for on_demand in [False, True, True]
]
POOL_CONFIGS = [
    CONFIGS[0] | {"memory_on_demand": True, "placement": placement, "ignored_gpu_ids": UUIDS[size:]}
    for placement in ["scheduler", "best-linked"]
    for size in [1, 2, 3, 4]
]
ANY, EITHER, MOSTLY = range(12), [False, True], [False, True, True, True]


class Offer(NamedTuple):
    """One ID of a Fingerprint message."""

    group: tuple[str, str]  # its type and name
    id: str


@dataclass
class Allocation:
    name: str
    group: tuple[str, str]
    ids: list[str]
    uuids: list[str] = field(default_factory=list)  # Reserve's response, one for each ID
    recorded: bool = False  # the client has stored that response
    stopping: bool = False  # the servers take its IDs for free, but its task still runs
    rejected: bool = False  # the same, and the client never began it, but keeps its record
    seen: bool = False  # the running plugin has read its record
    call: Call | None = None  # of a share that waits in Reserve

    @property
    def is_share(self):
        return is_share(self.ids[0])

    @property
    def offers(self):
        return [Offer(self.group, device_id) for device_id in self.ids]

    @property
    def uses(self):
        """Each offer that the task was given, with the UUID of the device that it can open."""
        return list(zip(self.offers, self.uuids, strict=False))


def side_by_side(a, b):
    """Only shares, or replicas or GiB that Nomad counts apart in one group, may share hardware."""
    if is_share(a.id) or is_share(b.id):
        return is_share(a.id) and is_share(b.id)
    (uuid_a, _, number_a), (uuid_b, _, number_b) = a.id.partition("::"), b.id.partition("::")
    return a.group == b.group and uuid_a == uuid_b and "" != number_a != number_b != ""


def pick(choices, number):
    return choices[number % len(choices)]


class Cluster:
    @step(known=MOSTLY, first=FIRST_GPU, mixed=EITHER, config=CONFIGS, job=ANY, upgrade=EITHER)
    def start(self, known, first, mixed, config, job, upgrade):
        """With `upgrade`, the servers know the node from HashiCorp's plugin."""
        self.gpus = [first, *GPUS[1:3], replace(GPUS[3], name="Other") if mixed else GPUS[3]]
        self.lost, self.linked, self.known = None, True, known
        self.steady = known  # the plugin has known all along what it offered, and who holds it
        self.allocations, self.names, self.messages = [], count(), []
        self.deaf_until = SECOND_REGISTRATION * upgrade  # the servers hear nothing before then
        self.rig = StateRig(*self.gpus, holds=[], rejoining=upgrade, **config)
        if upgrade:
            offered = model.devices(self.gpus, config["ignored_gpu_ids"])
            self.messages.append((0, [Offer(("gpu", d.model), d.uuid) for d in offered]))
        self.on_disk = self.rig.snapshot.stored
        self.go_on()
        self.place(0, job, 1, at_once=bool(job % 2))

    def go_on(self, seconds=0):
        """The plugin reads the state file and the driver, and tells Nomad."""
        rig, gpus = self.rig, self.gpus
        if self.linked:  # 0 is bridged to 2, and 1 to 3
            peers = [gpus[n ^ 2].pci_address for n in range(4)]
            gpus = [replace(gpu, nvlinks={peers[gpu.index]: 4}, nvswitch_links=0) for gpu in gpus]
        rig.gpus = [gpu for gpu in gpus if gpu.uuid != self.lost]
        rig.holds = [*self.holds()] if self.known else None
        rig.tasks = tuple(self.tasks())
        for allocation in self.allocations:
            allocation.seen |= self.known
        rig.wait(seconds)
        heard = rig.now - SERVERS_LAG if rig.now >= self.deaf_until else -1
        while len(self.messages) > 1 and self.messages[1][0] <= heard:
            del self.messages[0]
        self.messages.append((rig.now, self.healthy()))

    def tasks(self):
        for a in self.allocations:
            yield Task(
                a.name,
                "",
                create_index=int(a.name),
                device_ids=tuple(a.ids),
                awaits_reserve=not (a.recorded or a.rejected),
                stopped=a.stopping,
            )

    def holds(self):
        for allocation in self.allocations:
            group_type, name = allocation.group
            for number, device_id in enumerate(allocation.ids):
                names_gpu = allocation.recorded and device_id.startswith(("slot", "share"))
                yield hold(
                    device_id,
                    name,
                    allocation.name,
                    group_type=group_type,
                    reserved=allocation.recorded,
                    gpu=allocation.uuids[number] if names_gpu else None,
                    begun=not allocation.rejected,
                    create_index=int(allocation.name),
                )

    def offers(self):
        by_id = self.rig.snapshot.pool.by_id
        return {Offer((v.listing.type, v.listing.name), key): v for key, v in by_id.items()}

    def share_offers(self):
        groups = self.rig.snapshot.pool.on_demand.groups
        return {Offer(("gpu-memory", g.name), k): v for g in groups for k, v in g.ids.items()}

    def healthy(self):
        unhealthy = self.rig.snapshot.unhealthy
        named = [offer for offer, listed in self.offers().items() if listed.key not in unhealthy]
        return named + [offer for offer, each in self.share_offers().items() if not each.reasons]

    @step(message=ANY, first=ANY, size=[1, 2, 3], at_once=EITHER)
    def place_a_job(self, message, first, size, at_once):
        self.place(message, first, size, at_once)

    @step(message=ANY, first=ANY, size=[1, 2, 3], seconds=[0, SERVER_DELAY_SECONDS])
    def place_a_share(self, message, first, size, seconds):
        self.place(message, first, size, at_once=True, only=is_share)
        self.go_on(seconds)
        self.look_again()

    def place(self, message, first, size, at_once, rejected=False, only=bool):
        taken = {offer for a in self.allocations if not a.stopping for offer in a.offers}
        _, offers = pick(self.messages, message)
        if free := [offer for offer in offers if offer not in taken and only(offer.id)]:
            start = first % len(free)
            group = free[start].group
            ids = [offer.id for offer in free[start:] + free[:start] if offer.group == group]
            name = str(next(self.names))
            if self.steady and is_share(ids[0]):  # the client may look before the plugin has read
                assert {Offer(group, key) for key in ids} <= self.share_offers().keys()
            self.allocations.append(
                Allocation(name, group, ids[:size], stopping=rejected, rejected=rejected)
            )
            self.go_on()
            if at_once:
                self.call_reserve(self.allocations[-1], gives_up=True)

    @step(first=ANY, sizes=[(1, 1), (1, 2), (2, 1), (2, 2), (1, 1, 2)])
    def arrive_together(self, first, sizes):
        for size in sizes:
            self.place(-1, first, size, at_once=True)

    @step(first=ANY, size=[1, 2, 3])
    def place_and_reject(self, first, size):
        self.place(-1, first, size, at_once=False, rejected=True)

    def unrecorded(self):
        return [a for a in self.allocations if not (a.recorded or a.rejected)]

    @step(unrecorded, which=ANY)
    def reserve(self, which):
        """The client calls Reserve: for a second time, if it died before it stored the response."""
        self.call_reserve(pick(self.unrecorded(), which), gives_up=bool(which % 2))

    def call_reserve(self, allocation, gives_up):
        rig, allocation.uuids = self.rig, []
        if not set(allocation.offers) <= {*self.offers(), *self.share_offers()}:
            assert not (allocation.is_share and self.steady)
            self.allocations.remove(allocation)  # the client fails the task itself
        elif allocation.is_share:
            allocation.call = Call(allocation.ids)
            self.look_at_share(allocation)
        else:
            rig.assign(*allocation.ids)
            blocked = [code for device_id in allocation.ids for code in rig.blocked(device_id)]
            if self.steady and not any(a.stopping and not a.rejected for a in self.allocations):
                assert "still-held" not in blocked  # there is nobody to wait for
            if self.steady:
                assert "waiting-for-gpu" not in blocked  # a whole job always wins
            if not blocked:
                allocation.uuids = rig.reserve(*allocation.ids)
                self.on_disk = rig.snapshot.stored
            elif gives_up:
                rig.send(events.ReserveRefused(tuple(allocation.ids)))
                self.allocations.remove(allocation)
        self.go_on()

    def look_at_share(self, allocation):
        result = self.rig.reserve_share(*allocation.ids, call=allocation.call)
        if isinstance(result, str):
            allocation.uuids, allocation.call = [result] * len(allocation.ids), None
            self.on_disk = self.rig.snapshot.stored
        elif result.limit == 0:
            self.allocations.remove(allocation)

    @step()
    def look_again(self):
        for allocation in [a for a in self.allocations if a.call]:
            self.look_at_share(allocation)
            self.go_on()

    @step(seconds=[20, 60])
    def lose_the_servers(self, seconds):
        self.deaf_until, self.steady = max(self.deaf_until, self.rig.now + seconds), False

    @step()
    def record_the_responses(self):
        for allocation in self.allocations:
            allocation.recorded = bool(allocation.uuids)
        self.go_on()

    # Only the state file shows that a task is slow to stop.
    @step(lambda self: any(allocation.seen for allocation in self.allocations), which=ANY)
    def stop(self, which):
        self.record_the_responses()
        pick([a for a in self.allocations if a.seen], which).stopping = True

    @step(lambda self: self.known and self.allocations, which=ANY)
    def replace_on_the_same_ids(self, which):
        """The servers stop an allocation and place another, and both may then call Reserve."""
        self.record_the_responses()
        old = pick(self.allocations, which)
        if not old.stopping and set(old.offers) <= set(self.messages[0][1]):
            old.stopping = True
            self.allocations.append(new := Allocation(str(next(self.names)), old.group, old.ids))
            self.go_on()
            self.call_reserve(new, gives_up=bool(which % 2))
            self.record_the_responses()
            if not old.recorded:
                self.call_reserve(old, gives_up=True)

    def may_restart(self):
        """What the plugin has read is not stored, so one that starts blind misses a slow task."""
        return self.known or not any(a.stopping and not a.rejected for a in self.allocations)

    def restart_plugin(self, **changes):
        for allocation in self.allocations:
            allocation.seen, allocation.call = False, None
        return self.rig.restart(**changes)

    @step(lambda self: self.allocations, which=ANY)
    def end(self, which):
        self.allocations.remove(pick(self.allocations, which))
        self.go_on()

    @step(seconds=[3, SERVERS_LAG, SERVER_DELAY_SECONDS])
    def wait(self, seconds):
        self.record_the_responses()
        self.go_on(seconds)

    @step(gpu=GPUS)
    def fault(self, gpu):
        self.rig.xid(gpu, 79)
        self.go_on()

    @step(may_restart, config=CONFIGS, reboot=EITHER, seconds=[0, 20, REJOIN_SECONDS])
    def restart(self, config, reboot, seconds):
        self.record_the_responses()
        self.rig.rejoining, self.deaf_until = True, self.rig.now + SECOND_REGISTRATION
        self.restart_plugin(reboot=reboot, **config)
        self.go_on()
        self.go_on(seconds)

    @step(may_restart, all_written=EITHER)
    def kill(self, all_written):
        """Only what a Reserve waited for is sure to be on disk."""
        stored = self.rig.snapshot.stored
        if all_written:
            self.on_disk = stored
        disk = self.on_disk
        self.steady &= (disk.ledger, disk.shares) == (stored.ledger, stored.shares)
        self.restart_plugin(ledger=disk.ledger, slots=disk.slots, shares=disk.shares)
        self.go_on()

    @step(may_restart, order=[*[None] * 8, *permutations(UUIDS)])
    def damage_the_slot_map(self, order):
        """Only Nomad's records can show that a map which is whole is wrong."""
        self.record_the_responses()
        slots = StoredSlots()
        if order and self.known:
            slots = StoredSlots({f"slot-{n}": uuid for n, uuid in enumerate(order)}, trusted=True)
        self.steady = False
        self.on_disk = self.restart_plugin(slots=slots).snapshot.stored
        self.go_on()

    @step(lambda self: self.known, config=CONFIGS, all_else=EITHER)
    def lose_the_ledger(self, config, all_else):
        self.record_the_responses()
        self.steady = False
        lost = {"slots": StoredSlots(), "shares": StoredShares()} if all_else else {}
        self.restart_plugin(ledger=StoredLedger(), **lost, **config)
        self.on_disk = self.rig.snapshot.stored
        self.go_on()

    @step(first=FIRST_GPU)
    def change_the_first_gpu(self, first):
        self.gpus[0] = first
        self.go_on()

    @step(lost=[None, FIRST, SECOND], linked=EITHER)
    def change_the_machine(self, lost, linked):
        self.lost, self.linked = lost, linked
        self.go_on()

    @step()
    def lose_or_find_the_state_file(self):
        self.known, self.steady = not self.known, False
        self.go_on()

    # Where holders are unknown, the command is the operator's word that the node is drained.
    @step(lambda self: self.rig.listed and (self.known or not self.allocations))
    def reset_health(self):
        self.rig.reset_health()
        self.go_on()

    def check(self):
        self.no_hardware_is_given_out_twice()
        self.what_a_task_has_is_not_offered_as_something_else()
        self.a_held_device_keeps_its_group_and_ids()
        self.a_device_is_still_held_only_by_a_task_that_the_servers_have_given_up()
        self.no_hardware_is_listed_twice()
        self.shares_fit_their_gpu()

    def shares_fit_their_gpu(self):
        used = Counter(uuid for a in self.allocations if a.is_share for uuid in a.uuids)
        offered = Counter(offer.group for offer in self.share_offers())
        assert max((used | offered).values(), default=0) <= GIB_EACH

    def no_hardware_is_given_out_twice(self):
        uses = [use for allocation in self.allocations for use in allocation.uses]
        for (offer_a, uuid_a), (offer_b, uuid_b) in combinations(uses, 2):
            assert side_by_side(offer_a, offer_b) or not PARTS[uuid_a] & PARTS[uuid_b]

    def what_a_task_has_is_not_offered_as_something_else(self):
        offers = self.offers()
        healthy = [offer for offer in self.healthy() if not is_share(offer.id)]
        for held, uuid in (use for allocation in self.allocations for use in allocation.uses):
            for offer in healthy:
                counted = offer == held or (side_by_side(offer, held) and held in offers)
                assert counted or not PARTS[uuid] & PARTS[offers[offer].device.uuid]

    def a_held_device_keeps_its_group_and_ids(self):
        """Or Nomad would take it for a free one. The ledger keeps those of ignored GPUs too."""
        listed = self.rig.snapshot.pool.ledger.listed
        kept = {Offer((each.type, each.name), key) for each in listed for key in each.ids}
        for allocation in self.allocations if self.steady else ():
            if allocation.is_share:
                assert set(allocation.offers) <= self.share_offers().keys()
            elif allocation.ids[0].startswith("slot"):
                assert {Offer(allocation.group, f"{u}::slot") for u in allocation.uuids} <= kept
            else:
                assert set(allocation.offers) <= kept

    def a_device_is_still_held_only_by_a_task_that_the_servers_have_given_up(self):
        if self.known and self.steady:
            overdue = {key for key, codes in self.rig.codes.items() if "still-held" in codes}
            assert overdue <= {uuid for a in self.allocations if a.stopping for uuid in a.uuids}

    def no_hardware_is_listed_twice(self):
        """What was lost can only be guessed, and a wrong guess must take no task."""
        snapshot = self.rig.snapshot
        listed = (x for x in snapshot.pool.listed if self.steady or x.key not in snapshot.unhealthy)
        uuids = [each.device.uuid for each in listed]
        assert not [(a, b) for a, b in combinations(uuids, 2) if PARTS[a] & PARTS[b]]

    def finish(self):
        """Once the jobs have ended and the faults are fixed, every ID is healthy again."""
        waiting = next((a for a in self.allocations if a.call and not a.stopping), None)
        self.lost, self.known = None, self.known or bool(waiting)
        if waiting:
            self.a_share_that_waits_gets_an_idle_gpu(waiting)
        self.allocations = []
        self.go_on()
        for _ in range(2):  # the first may move GPUs to other islands
            self.rig.reset_health()
            self.go_on(REJOIN_SECONDS)
        named = [offer for offer in self.healthy() if not is_share(offer.id)]
        assert len(named) == sum(map(self.expected_ids, self.devices()))
        assert not any(map(self.rig.blocked, self.rig.listed))
        if self.known:
            self.go_on(REJOIN_SECONDS)
            assert all(group.spare for group in self.rig.snapshot.pool.on_demand.groups)
            assert all(not each.reasons for each in self.share_offers().values())

    def a_share_that_waits_gets_an_idle_gpu(self, share):
        self.allocations = [share]
        for _ in range(4):
            self.go_on(REJOIN_SECONDS)
            if self.rig.listed:
                self.rig.reset_health()
        self.look_again()
        gpus = self.rig.snapshot.pool.on_demand.gpus.values()
        assert share.uuids or not any(share.group[1].startswith(gpu.model) for gpu in gpus)

    def devices(self):
        for gpu in self.gpus:
            for part in gpu.mig_devices or [gpu]:
                yield {part.uuid, gpu.uuid, gpu.pci_address}, gpu.mig

    def expected_ids(self, device):
        (names, is_mig), config = device, self.rig.config
        if names.intersection(config["ignored_gpu_ids"]):
            return 0
        if names.intersection(config["memory_gpu_ids"]) and not is_mig:
            return GIB_EACH
        shared = not config["shared_gpu_ids"] or names.intersection(config["shared_gpu_ids"])
        return config["replicas"] if shared else 1


class OnePool(Cluster):
    """Few GPUs, all in the pool, so that whole jobs and shares race in most walks."""

    change_the_first_gpu = arrive_together = place_and_reject = damage_the_slot_map = None

    @step(config=POOL_CONFIGS, first=ANY, size=[1, 2])
    def start(self, config, first, size):
        super().start(True, GPUS[0], False, config, job=0, upgrade=False)
        self.end(0)
        self.go_on(SERVER_DELAY_SECONDS)
        self.place_a_share(-1, first, size, SERVER_DELAY_SECONDS * (first % 2))

    @step(Cluster.may_restart, reboot=EITHER, seconds=[0, REJOIN_SECONDS])
    def restart(self, reboot, seconds):
        super().restart({}, reboot, seconds)

    @step(lambda self: self.known)
    def lose_the_ledger(self):
        super().lose_the_ledger({}, all_else=True)

    @step(first=ANY, size=[1, 2, 3], after=[0, 5, 9], away=[False, False, True])
    def race(self, first, size, after, away):
        """A whole job is placed on what the servers heard last, shortly after a share."""
        if away:
            self.lose_the_servers(60)
        self.place_a_share(-1, first, size, after + SERVER_DELAY_SECONDS * away)
        self.place(0, first, 1, at_once=True, only=lambda device_id: not is_share(device_id))
        self.go_on(SERVER_DELAY_SECONDS)
        self.look_again()

    @step(which=ANY, first=ANY, size=[1, 2, 3])
    def end_and_place_a_share(self, which, first, size):
        if self.allocations:
            self.end(which)
        self.go_on(3)
        self.place_a_share(0, first, size, 0)


@pytest.mark.parametrize("cluster", [Cluster, OnePool])
def test_no_order_of_mishaps_gives_a_gpu_to_two_tasks(cluster):
    for seed in range(int(os.environ.get("MODEL_WALKS", "80"))):
        walk(cluster, seed, length=30)
