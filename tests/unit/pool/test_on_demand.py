"""One pool for whole jobs and shares, case by case. test_model.py tries it in random orders."""

from itertools import count
from math import inf

import pytest
from msgspec.structs import replace

from nomad_gpu.gpu.model import GIB
from nomad_gpu.node import events, status
from nomad_gpu.node.queueing import Call
from nomad_gpu.node.services import grants
from nomad_gpu.pool.attributes import share_attributes
from nomad_gpu.pool.holds import Task
from nomad_gpu.pool.packing import Need, pack
from nomad_gpu.pool.stored import GroupKey, StoredLedger, StoredShareGroup, StoredShares
from tests.support.state_rig import A_IN_MIG, A, StateRig, hold

GPUS = [
    replace(A, uuid=f"GPU-{c * 8}", index=n, pci_address=f"0000:0{n}:00.0", memory_bytes=8 * GIB)
    for n, c in enumerate("abcd")
]
FIRST, SECOND, THIRD, FOURTH = (gpu.uuid for gpu in GPUS)
IN_PAIRS = [
    replace(gpu, nvlinks={GPUS[gpu.index ^ 1].pci_address: 4}, nvswitch_links=0) for gpu in GPUS
]


class Node(StateRig):
    """Each allocation has one task, and is known by its name."""

    def __init__(self, *gpus, **config):
        super().__init__(*gpus, holds=[], **{"memory_on_demand": True} | config)
        self._indexes = count()

    @property
    def share_groups(self):
        return {group.name: group for group in self.snapshot.pool.on_demand.groups}

    @property
    def spare(self):
        return next(name for name, group in self.share_groups.items() if group.spare)

    def free(self, name):
        """The IDs that the servers may place a task on."""
        held = {each.id for each in self.holds or ()}
        ids = self.share_groups[name].ids
        return [key for key, each in ids.items() if not each.reasons and key not in held]

    @property
    def room(self):
        """The free GiB in each group that has any, by its GPU."""
        free = {name: self.free(name) for name in self.share_groups}
        return {self.share_groups[n].ids[i[0]].gpu_uuid: len(i) for n, i in free.items() if i}

    def group_of(self, uuid):
        groups = self.snapshot.stored.shares.groups
        return next(f"{g.key.model} share-{g.key.number}" for g in groups if g.gpu_uuid == uuid)

    def place(self, allocation, ids, name="Model", group_type="gpu", **task):
        index = next(self._indexes)
        fields = {"create_index": index, "device_ids": tuple(ids), "awaits_reserve": True}
        self.tasks += (Task(allocation, "", **fields | task),)
        more = {"group_type": group_type, "reserved": False, "create_index": index}
        return self.read(*(hold(key, name, allocation, **more) for key in ids))

    def place_share(self, allocation, gib, group=None, *, ids=None, **task):
        group = group or self.spare
        ids = ids or self.free(group)[:gib]
        assert len(ids) == gib
        self.place(allocation, ids, group, "gpu-memory", **task)
        return ids

    def start_share(self, allocation, gib, group=None):
        ids = self.place_share(allocation, gib, group)
        if not isinstance(uuid := self.reserve_share(*ids), str):
            uuid = self.wait(15).reserve_share(*ids)
        return self.record(allocation, uuid)

    def record(self, allocation, uuid):
        self.holds = [
            replace(h, reserved=True, gpu_uuid=uuid) if h.holder.alloc_id == allocation else h
            for h in self.holds
        ]
        self.change(allocation, awaits_reserve=False)
        return uuid

    def change(self, allocation, **fields):
        self.tasks = tuple(
            replace(task, **fields) if task.alloc_id == allocation else task for task in self.tasks
        )
        return self.read()

    def end(self, allocation):
        self.holds = [each for each in self.holds if each.holder.alloc_id != allocation]
        self.tasks = tuple(task for task in self.tasks if task.alloc_id != allocation)
        return self.read()

    def delay(self, ids):
        delay = self.reserve_share(*ids)
        return delay.reason.code, delay.limit


def test_the_first_share_waits_for_the_servers_and_later_ones_do_not():
    node = Node(*GPUS[:2])
    assert (node.room, node.codes) == ({None: 8}, {})
    first = node.place_share("first", 3)
    assert node.codes == {FIRST: ["by-the-gib"]}
    assert node.room == {None: 8, FIRST: 5}
    assert node.wait(14).delay(first) == ("withdrawing", inf)
    assert node.wait(1).reserve_share(*first) == FIRST

    told = node.snapshot.pool.on_demand.groups
    assert node.reserve_share(*node.place_share("second", 5, node.group_of(FIRST))) == FIRST
    assert node.snapshot.pool.on_demand.groups == told  # so Nomad needs no message
    assert node.holders(FIRST) == ["first", "second"]
    assert {key.split("::")[0] for key in grants.located(node.snapshot)} == {FIRST, SECOND}
    assert node.snapshot.pool.held_ids <= grants.located(node.snapshot).keys()


def test_a_gpu_is_whole_15_s_after_its_last_share_and_a_retry_always_finds_room():
    node = Node(GPUS[0])
    node.start_share("first", 3)
    assert node.room == {FIRST: 5}
    assert node.end("first").room == {None: 8}
    assert (node.wait(14).room, node.codes) == ({None: 8}, {FIRST: ["by-the-gib"]})
    assert (node.wait(1).room, node.codes) == ({None: 8}, {})
    assert len(node.share_groups) == 1


def test_a_gpu_that_a_whole_job_has_left_is_kept_for_the_next_one_for_15_s():
    node = Node(GPUS[0])
    assert node.place("whole", [FIRST]).wait(60).end("whole").wait(14).room == {}
    assert node.wait(1).room == {None: 8}


def test_a_share_that_comes_just_after_the_last_one_starts_at_once():
    node = Node(GPUS[0])
    node.start_share("first", 3)
    group = node.group_of(FIRST)
    ids = node.free(group)
    node.end("first").wait(9)
    assert node.reserve_share(*node.place_share("late", 5, group, ids=ids)) == FIRST
    assert node.wait(60).room == {FIRST: 3}


@pytest.mark.parametrize("placement", ["scheduler", "best-linked"])
def test_a_whole_job_wins_the_gpu_and_the_share_takes_another(placement):
    node = Node(*GPUS[:2], placement=placement)
    whole_id = next(key for key, uuid in node.uuids.items() if uuid == FIRST)
    share = node.place_share("share", 3)
    (taken,) = node.wait(9).place("whole", [whole_id]).reserve(whole_id)
    assert taken == FIRST
    assert node.wait(14).delay(share) == ("withdrawing", inf)
    assert node.wait(1).reserve_share(*share) == SECOND


@pytest.mark.parametrize(
    ("task", "limit"), [({}, inf), ({"always_rescheduled": True}, 15), ({"stopped": True}, 60)]
)
def test_a_share_that_loses_the_last_gpu_waits_unless_a_refusal_costs_nothing(task, limit):
    node = Node(GPUS[0])
    share = node.place_share("share", 3, **task)
    node.place("whole", [FIRST]).reserve(FIRST)
    assert node.wait(3600).delay(share) == ("waiting-for-gpu", limit)
    assert node.room == {}
    (waiting,) = status.status_of(node.snapshot, node.state.measurements, node.now).waiting
    assert (waiting.holder.alloc_id, waiting.gib, waiting.gpu_uuid) == ("share", 3, None)
    assert node.end("whole").wait(15).reserve_share(*share) == FIRST


def test_a_call_ends_when_its_own_allocation_is_stopped_and_not_its_successor():
    node = Node(GPUS[0])
    group, ids = node.spare, node.place_share("old", 3)
    node.place("whole", [FIRST])
    old_call = Call(ids)
    assert old_call.share_delay(node.snapshot).limit == inf
    node.change("old", stopped=True).place_share("new", 3, group, ids=ids)
    assert old_call.share_delay(node.snapshot).limit == 0
    assert Call(ids).share_delay(node.snapshot).limit == inf


def test_a_task_that_is_put_back_on_the_ids_that_it_waited_on_is_moved_by_a_second_stop():
    node = Node(GPUS[0])
    group, ids = node.spare, node.place_share("first", 3)
    node.place("whole", [FIRST]).wait(60)
    assert not node.share_groups[group].ids[ids[0]].reasons
    node.end("first").wait(1).place_share("second", 3, group, ids=ids)
    for _ in range(3):
        each = node.wait(15).share_groups[group].ids[ids[0]]
        assert (each.waiting, each.reasons[0].code) == (True, "not-offered")


def test_a_service_waits_for_a_task_that_is_being_stopped():
    node = Node(GPUS[0])
    node.start_share("old", 8)
    group, ids = node.group_of(FIRST), [each.id for each in node.holds]
    node.change("old", stopped=True, gpus=(FIRST,))
    node.place_share("new", 8, group, ids=ids, always_rescheduled=True)
    assert node.delay(ids) == ("waiting-for-gpu", 60)
    assert node.end("old").reserve_share(*ids) == FIRST


def test_no_share_starts_on_the_ids_and_gpu_of_one_that_still_runs():
    node = Node(GPUS[0])
    node.start_share("old", 2)
    group, ids = node.group_of(FIRST), [each.id for each in node.holds]
    node.place_share("new", 2, group, ids=ids)
    assert node.delay(ids) == ("waiting-for-gpu", inf)  # its grant would revoke the other's
    assert node.end("old").reserve_share(*ids) == FIRST


def test_room_that_a_response_has_given_away_is_not_given_again_before_nomad_records_it():
    node = Node(GPUS[0])
    group, ids = node.spare, node.place_share("old", 8)
    assert node.wait(15).reserve_share(*ids) == FIRST
    node.change("old", stopped=True).place_share("new", 8, group, ids=ids)
    assert node.delay(ids) == ("two-callers", 60)


def test_a_poststop_task_and_the_next_holder_of_its_ids_do_not_wait_for_each_other():
    node = Node(GPUS[0])
    group, ids = node.spare, node.place_share("poststop", 8)
    node.wait(15).change("poststop", stopped=True).place_share("new", 8, group, ids=ids)
    assert node.reserve_share(*ids) == FIRST
    node.record("poststop", FIRST)
    assert node.delay(ids) == ("waiting-for-gpu", inf)
    assert node.end("poststop").reserve_share(*ids) == FIRST


def test_a_share_does_not_wait_for_ever_on_a_node_whose_gpus_have_all_failed():
    node = Node(GPUS[0])
    group, ids = node.spare, node.place_share("share", 3)
    assert node.xid(GPUS[0], 79).delay(ids) == ("xid", 60)
    assert node.share_groups[group].ids[ids[0]].reasons[0].code == "xid"
    assert node.restart(replicas=2).wait(15).wait(15).delay(ids) == ("no-such-gpu", 60)


def test_a_waiting_whole_job_in_a_slot_gets_the_next_idle_gpu():
    node = Node(*GPUS[:2], placement="best-linked")
    node.start_share("running", 8)
    share = node.place_share("waiting", 8)
    node.place("early", ["slot-1"]).reserve("slot-1")
    node.place("late", ["slot-0"]).end("early")
    assert (node.reserve("slot-0"), node.delay(share)[0]) == ([SECOND], "waiting-for-gpu")


@pytest.mark.parametrize(("number", "unserved"), [(-1, ()), (10_000, ()), (0, (FIRST,))])
def test_a_stored_group_with_ids_that_are_not_a_shares_is_refused(number, unserved):
    with pytest.raises(ValueError, match="cannot be its own"):
        StoredShareGroup(GroupKey("Model", number), 8, unserved=unserved)


@pytest.mark.parametrize(("gpus", "limit"), [(1, 60), (2, inf)])
def test_an_allocation_is_refused_only_if_it_would_wait_for_itself(gpus, limit):
    node = Node(*GPUS[:gpus])
    share = node.place_share("both", 3)
    node.read(hold(FIRST, allocation="both"), *[hold(SECOND, allocation="other")][: gpus - 1])
    assert node.delay(share)[1] == limit


def test_a_whole_job_that_the_servers_place_too_late_waits_and_no_share_passes_it():
    node = Node(GPUS[0])
    node.start_share("share", 3)
    group = node.group_of(FIRST)
    ids = node.free(group)[:1]
    node.place("whole", [FIRST])
    assert (node.blocked(FIRST), node.room) == (["waiting-for-gpu"], {})
    assert Call([FIRST]).delay_for_room(node.snapshot).limit == inf
    assert node.delay(node.place_share("later", 1, group, ids=ids))[0] == "waiting-for-gpu"
    assert node.end("share").reserve(FIRST) == [FIRST]


def test_in_a_slot_such_a_job_gets_another_gpu():
    node = Node(*GPUS[:2], placement="best-linked")
    assert node.start_share("share", 3) == node.uuids["slot-0"] == FIRST
    assert node.place("whole", ["slot-0"]).reserve("slot-0") == [SECOND]
    assert node.room == {FIRST: 5}


def test_a_gpu_that_moves_to_a_slot_which_the_servers_think_healthy_is_withdrawn_anew():
    node = Node(*GPUS[:2], placement="best-linked")
    share = node.place_share("share", 3)
    node.wait(14).send(events.SlotsRestored({"slot-1": FIRST}))
    assert node.wait(14).delay(share)[0] == "withdrawing"
    assert node.wait(1).reserve_share(*share) in (FIRST, SECOND)


def test_if_either_of_two_tasks_may_have_had_the_response_both_count_as_having_the_gpu():
    node = Node(GPUS[0])
    group, ids = node.spare, node.place_share("new", 5)
    node.place_share("old", 5, group, ids=ids, stopped=True, create_index=-1)
    assert node.wait(15).reserve_share(*ids) == FIRST
    assert node.holders(FIRST) == ["new", "old"]
    node.record("old", FIRST)
    assert node.delay(ids)[0] == "waiting-for-gpu"
    assert node.end("old").reserve_share(*ids) == FIRST


def test_pairs_stay_whole():
    node = Node(*IN_PAIRS, placement="scheduler")
    node.place("whole", [THIRD])
    assert node.start_share("first", 8) == FOURTH
    assert {node.start_share("second", 8), node.start_share("third", 8)} == {FIRST, SECOND}


def test_shares_pack_whichever_group_the_servers_pick():
    node = Node(*GPUS)
    assert [node.start_share(name, 2) for name in ("1", "2", "3")] == [FIRST] * 3
    assert node.room == {None: 8, FIRST: 2}
    assert node.start_share("large", 4) == SECOND
    assert node.start_share("small", 2, node.group_of(SECOND)) == FIRST
    assert node.room == {None: 8, SECOND: 4}
    assert node.now == 30
    held = {each.id for each in node.holds}
    listed = {k: v for group in node.wait(15).share_groups.values() for k, v in group.ids.items()}
    assert not [key for key in held if listed[key].reasons]  # or no update could be in place


def test_no_share_takes_the_room_that_another_was_placed_on():
    needs = [Need(1, "roomy"), Need(2, "tight"), Need(3, "roomy")]
    room = {"tight": 2, "roomy": 4}
    assert pack(needs, room, room, {"idle": 8}, min) == ["roomy", "tight", "roomy"]
    assert pack(needs[:1], room, room, {"idle": 8}, min) == ["tight"]
    assert pack(needs[:1], room, room, {}, min) == ["roomy"]  # the next may be on its way
    assert pack([Need(2, "tight"), Need(4, "roomy")], room, ["roomy"], {}, min) == [*room]


def test_each_model_has_its_own_spare_and_gpus():
    other = replace(GPUS[1], name="Other model", memory_bytes=4 * GIB)
    node = Node(GPUS[0], other, group_name="all")
    values = [share_attributes(g, node.snapshot.inventory) for g in node.share_groups.values()]
    assert [(each["model"].value, each["gib"].value, each["spare"].value) for each in values] == [
        ("Model", 8, True),
        ("Other model", 4, True),
    ]
    assert node.start_share("first", 1, "Model share-0") == FIRST
    assert node.start_share("second", 1, "Other model share-1") == SECOND


@pytest.mark.parametrize(
    ("gpu", "config"),
    [
        (replace(A_IN_MIG, memory_bytes=8 * GIB), {}),
        (A, {}),
        (GPUS[0], {"replicas": 2}),
        (GPUS[0], {"memory_gpu_ids": ["all"]}),
        (GPUS[0], {"ignored_gpu_ids": [FIRST]}),
        (GPUS[0], {"memory_on_demand": False}),
    ],
)
def test_only_whole_gpus_of_known_size_are_in_the_pool(gpu, config):
    assert not Node(gpu, **config).share_groups


@pytest.mark.parametrize("code", ["xid", "cordoned"])
def test_a_gpu_that_is_out_takes_no_share_and_its_ids_say_why(code):
    node = Node(*GPUS[:2])
    node.start_share("running", 3)
    group = node.group_of(FIRST)
    placed = node.place_share("placed", 3, group)
    node.xid(GPUS[0], 79) if code == "xid" else node.send(events.Cordoned(FIRST, "a test"))
    running = node.share_groups[group].ids[node.holds[0].id]
    assert (running.gpu_uuid, running.reasons[0].code) == (FIRST, code)
    assert node.wait(15).reserve_share(*placed) == SECOND
    assert node.room == {SECOND: 5}


@pytest.mark.parametrize("recorded", [False, True])
def test_a_share_keeps_its_gpu_by_our_record_or_by_nomads(recorded):
    node = Node(*GPUS[:2])
    node.place("whole", [FIRST])
    ids = node.place_share("share", 3)
    assert node.wait(15).reserve_share(*ids) == SECOND
    node.end("whole")
    if recorded:
        node.record("share", SECOND)
    node.restart(**{"shares": StoredShares(), "ledger": StoredLedger()} if recorded else {})
    assert (node.codes, node.blocked(SECOND)) == ({SECOND: ["by-the-gib"]}, ["waiting-for-gpu"])
    assert node.room == {None: 8, SECOND: 5}


def test_the_retry_of_a_task_that_a_crash_of_the_plugin_failed_finds_room():
    node = Node(GPUS[0])
    group, ids = node.spare, node.place_share("share", 3)
    node.place("whole", [FIRST]).wait(60)
    node.holds, node.tasks = node.holds[3:], node.tasks[1:]
    assert node.restart().wait(14).free(group) == ids
    assert node.wait(1).free(group) == []


def test_with_holders_unknown_no_share_starts_and_its_gpu_stays_withdrawn():
    node = Node(*GPUS[:2])
    node.start_share("running", 3)
    placed = node.place_share("placed", 8)
    holds, node.holds = node.holds, None
    assert (node.wait(60).room, node.codes) == ({}, {FIRST: ["shares-unknown"]})
    assert (node.delay(placed)[1], node.blocked(FIRST)) == (60, ["shares-unknown"])
    assert node.restart().blocked(FIRST) == ["shares-unknown"]
    node.holds = holds
    assert node.wait(0).wait(15).reserve_share(*placed) == SECOND


def test_with_the_setting_turned_off_placed_shares_are_served_and_no_more_come():
    node = Node(*GPUS[:2])
    node.start_share("running", 3)
    placed = node.place_share("placed", 3)
    node.restart(memory_on_demand=False)
    assert node.wait(15).reserve_share(*placed) == FIRST
    assert all(each.reasons for g in node.share_groups.values() for each in g.ids.values())
    node.end("running").end("placed").wait(15)
    assert (node.share_groups, node.codes, node.snapshot.stored.shares) == ({}, {}, StoredShares())


def test_after_the_agents_restart_a_gpu_is_withdrawn_for_longer():
    node = Node(GPUS[0], rejoining=True)
    ids = node.place_share("share", 3)
    assert node.wait(44).delay(ids)[0] == "withdrawing"
    assert node.wait(1).reserve_share(*ids) == FIRST
