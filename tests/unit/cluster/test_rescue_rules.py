"""Which allocations `rescue` moves, and when."""

import pytest

from nomad_gpu.api.models import Locality
from nomad_gpu.cluster.rescue_rules import (
    RescueRules,
    default_max_failed,
    failed_devices,
    find_candidates,
    gpu_count,
)
from nomad_gpu.health import reasons
from tests.unit.cluster.records import NOW, allocation, node


def decide(polled_node, *allocations, rules=None, now=NOW, max_failed=2):
    """One poll. Pass the same `rules` for the polls of one run of `rescue`."""
    rules = rules or RescueRules(10)
    failed = failed_devices(polled_node)
    found = [
        each._replace(job=each.allocation.job) for each in find_candidates(failed, allocations)
    ]
    return rules.decide(failed, found, max_failed, now)


def moved(gpu, **more):
    """An ended allocation of the job "train", as Nomad has it after a move."""
    stopped = {"DesiredTransition": {"Migrate": True}, "DesiredStatus": "stop"}
    return allocation(gpu, JobID="train", ModifyTime=NOW * 10**9, **stopped | more)


@pytest.mark.parametrize("code", sorted({*reasons.TABLE, "in-use-outside", "job-xid", "unknown"}))
def test_only_a_fatal_fault_moves_work_and_one_that_can_clear_must_last(code):
    rules, failed = RescueRules(10), node(f"said [xid] in a reason [{code}]")
    moves = [
        bool(decide(failed, allocation(0), rules=rules, now=NOW + seconds).move)
        for seconds in (0, 29, 30)
    ]
    at_once = code in ("xid", "double-bit-ecc", "unavailable")
    assert moves == [
        at_once,
        at_once,
        at_once or code in ("lost", "missing", "reset-required", "gone"),
    ]


def test_a_fault_that_came_and_went_begins_again():
    rules = RescueRules(10)
    polls = ((0, "x [lost]"), (15, ""), (30, "x [lost]"))
    assert not any(
        decide(node(text), allocation(0), rules=rules, now=NOW + seconds).move
        for seconds, text in polls
    )


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({}, "move"),
        ({"state": "pending"}, "move"),  # between restarts
        ({"job": {"Type": "batch"}}, "move"),
        ({"group": {"ReschedulePolicy": {"Attempts": 0}}}, "move"),
        (
            {
                "job": {"Meta": {"nomad_gpu_rescue": "false"}},
                "group": {"Meta": {"nomad_gpu_rescue": "true"}},
            },
            "move",
        ),
        ({"age": 14}, "later"),
        ({"age": None, "state": "pending"}, None),
        ({"state": "dead"}, None),
        ({"DesiredStatus": "stop"}, None),
        ({"ClientStatus": "complete"}, None),
        ({"DesiredTransition": {"Migrate": True}}, None),
        ({"job": {"Type": "batch"}, "group": {"ReschedulePolicy": {"Attempts": 0}}}, "leave"),
        ({"group": {"Tasks": [{"Meta": {"nomad_gpu_rescue": "false"}}]}}, "leave"),
        ({"job": {"Type": "system"}}, "leave"),
        ({"job": {"Type": "sysbatch"}}, "leave"),
        ({"job": {"Meta": {"nomad_gpu_rescue": "No"}}}, "leave"),
    ],
    ids=str,
)
def test_which_allocations_are_moved(changes, outcome):
    decision = decide(node("x [xid]", ""), allocation(0, **changes), allocation(1))
    counts = {key: len(getattr(decision, key)) for key in ("move", "later", "leave")}
    assert counts == {key: int(key == outcome) for key in counts}


def test_nothing_is_moved_off_a_node_that_is_down():
    assert not decide(node("x [xid]", Status="down"), allocation(0)).move


def test_rescue_pauses_for_many_new_faults_and_not_for_old_ones():
    rules, failed = RescueRules(10), node(*["x [xid]"] * 3)
    decide(node(""), rules=rules)
    assert decide(failed, allocation(0), rules=rules).failed_at_once == 3
    assert (
        decide(failed, *map(allocation, range(3)), rules=rules, now=NOW + 600).failed_at_once == 3
    )
    assert decide(failed, allocation(0), rules=rules, now=NOW + 600).move
    rules.record_missed_poll()
    system_jobs = [allocation(n, job={"Type": "system"}) for n in (1, 2)]
    assert decide(failed, allocation(0), *system_jobs, rules=rules, now=NOW + 601).move
    assert decide(failed, allocation(0)).move  # at a first poll, idle GPUs may have failed long ago
    assert decide(failed, allocation(0), *system_jobs).failed_at_once == 3
    assert decide(node("x [xid]", *["x [cordoned,xid]"] * 2), allocation(0), *system_jobs).move


def test_each_mig_device_of_a_gpu_has_its_own_time_of_failure():
    rules, polls = RescueRules(10), ((0, ""), (40, "x [lost]"))
    for seconds, description in polls:
        failed = node("x [gone]", description)
        for instance in failed.groups[0].instances:
            instance.locality = Locality("0000:01:00.0")
        assert not decide(failed, allocation(1), rules=rules, now=NOW + seconds).move


def test_the_rate_counts_moves_by_any_copy():
    rules, failed = RescueRules(2), node(*["x [xid]"] * 3)
    moved_by_other = allocation(0, DesiredTransition={"Migrate": True}, ModifyTime=NOW * 10**9)
    allocations = moved_by_other, allocation(1), allocation(2)
    first = decide(failed, *allocations, rules=rules, max_failed=3)
    rules.record_move(first.move[0].allocation, NOW)
    allowed_later = [
        decide(failed, *allocations, rules=rules, now=NOW + seconds, max_failed=3).moves_allowed
        for seconds in (59, 60)
    ]
    assert (first.moves_allowed, allowed_later) == (1, [0, 2])


def test_mig_devices_count_as_their_gpu_in_the_limit_too():
    ids = [f"MIG-{number}" for number in range(56)]
    sliced = node(*["x [xid]"] * 35, *[""] * 21, ids=ids)
    for number, instance in enumerate(sliced.groups[0].instances):
        instance.locality = Locality(f"0000:0{number // 7}:00.0")
    allocations = [allocation(number) for number in range(0, 35, 7)]
    for each, device_id in zip(allocations, ids[::7], strict=False):
        each.allocated_resources.tasks["task"].devices[0].ids = [device_id]
    decision = decide(sliced, *allocations, max_failed=default_max_failed(gpu_count(sliced)))
    assert (gpu_count(sliced), decision.failed_at_once, decision.move) == (8, 5, [])


@pytest.mark.parametrize(
    ("earlier", "is_left"),
    [
        ([moved(1)], False),
        ([moved(1), moved(2)], True),
        ([moved(1), moved(2, Name="job.main[1]")], True),
        ([moved(1, Name="job.main[1]"), moved(2, Name="job.main[2]")], False),  # its first fault
        ([moved(1), moved(1, ID="beside", Name="job.main[1]")], False),  # one GPU failed, not two
        ([moved(1), moved(0, ID="beside", Name="job.main[1]")], False),
        ([moved(1), moved(2, Namespace="other")], False),
        ([moved(1), moved(3)], False),  # as by a drain, off a GPU that is healthy
        ([moved(1, age=0), moved(2, age=0)], False),  # they never ran
    ],
)
def test_a_replacement_is_left_once_its_job_was_moved_off_two_failed_gpus(earlier, is_left):
    failed, live = node(*["x [xid]"] * 3, ""), allocation(0, JobID="train")
    decision = decide(failed, live, *earlier, max_failed=3)
    assert (len(decision.leave), len(decision.move)) == (is_left, not is_left)


def test_a_running_copy_remembers_moves_for_a_day_after_nomad_and_the_gpus_have_forgotten():
    rules, live = RescueRules(10), allocation(0, JobID="train")
    decide(node("", "x [xid]", "x [xid]"), moved(1), moved(2), rules=rules)
    assert decide(node("x [xid]"), live, rules=rules, now=NOW + 86399).leave
    assert decide(node("x [xid]"), live, rules=rules, now=NOW + 86400).move


def test_a_job_that_is_left_is_reported_during_a_pause():
    rules = RescueRules(10)
    decide(node(""), rules=rules)
    live = allocation(0, JobID="train")
    decision = decide(node(*["x [xid]"] * 3), live, moved(1), moved(2), rules=rules)
    assert (decision.failed_at_once, len(decision.leave)) == (3, 1)


def test_of_exec_tasks_only_those_with_wrong_nodes_move_however_many_they_are():
    rules, wrong = RescueRules(10), "an exec task of on-0, on-1, on-2 [exec-devices-wrong]"
    on_each = [allocation(gpu) for gpu in range(4)]  # the last is on a GPU that another could open
    decide(node(*[wrong] * 4), *on_each, rules=rules)
    decision = decide(node(*[wrong] * 4), *on_each, rules=rules, now=NOW + 30)
    assert [each.allocation.id for each in decision.move] == ["on-0", "on-1", "on-2"]


@pytest.mark.parametrize(("hours_later", "moves"), [(0, False), (1, True)])
def test_a_stop_from_before_a_gpus_fault_does_not_count_against_the_job(hours_later, moves):
    rules, now = RescueRules(10), NOW + 3600 * hours_later
    drained = [moved(gpu, ClientStatus="complete") for gpu in (0, 1)]
    decide(node("", "", ""), rules=rules, now=now)
    failed = node(*["x [xid]"] * 3)
    live = allocation(2, JobID="train")
    assert (
        bool(decide(failed, *drained, live, rules=rules, now=now + 5, max_failed=9).move) == moves
    )
