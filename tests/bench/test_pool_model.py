"""The model behind the figures on the pool. `make bench` checks it against a real agent."""

from functools import partial

import pytest

from ci.bench import pool_model
from ci.bench.pool_check import TURNOVER, turnover_seconds
from ci.bench.pool_jobs import GIB, GPUS, MIXES, Ask, Job, Outcome, Run, figures, overbooked, trace
from ci.bench.pool_model import Ideal, Nomad
from ci.bench.pool_node import H100S, Group, Plugin
from nomad_gpu.nomad import fingerprint
from nomad_gpu.pool.ids import is_share
from tests.support.state_rig import StateRig


def share(arrives, gib, seconds):
    return Job(arrives, Ask(False, gib), seconds)


def whole(arrives, gpus, seconds):
    return Job(arrives, Ask(True, gpus), seconds)


def starts(cluster):
    return [run.started for run in sorted(cluster.run().runs)]


def test_each_period_of_a_trace_asks_for_its_load_with_another_mix():
    jobs, mixes = trace(0, 4, 0.6, 1000, 5), []
    for period in range(len(MIXES)):
        some = [job for job in jobs if job.arrives // 1000 == period]
        work = sum(job.ask.gib * job.seconds for job in some)
        assert work / (4 * GPUS * GIB * 1000) == pytest.approx(0.6, abs=0.005)
        mixes.append(sum(job.ask.gib * job.seconds for job in some if not job.ask.whole) / work)
    assert sorted(mixes) == pytest.approx(MIXES, abs=0.005)


def test_the_figures_of_a_run_that_is_small_enough_to_count():
    jobs = [
        share(0, 30, 100),
        share(0, 30, 50),
        share(0, 30, 50),
        whole(0, 2, 90),
        whole(100, 1, 1),
    ]
    runs = [
        Run(jobs[0], 0, ("a",), 0, 0, 100),
        Run(jobs[1], 0, ("b",), 0, 0, 50),
        Run(jobs[2], 1, ("a",), 30, 75, 125),
        Run(jobs[3], 1, ("b", "c"), 10, 10, 100),
    ]
    assert figures(jobs, Outcome(runs, [10, 110]), 2) == pytest.approx(
        {
            "Mean wait of whole jobs, s": 10,
            "Mean wait of shares, s": 25,
            "Memory booked, %": (30 * 175 + 2 * GIB * 90) / (2 * GPUS * GIB),
            "Shares that waited on their node, %": 100 / 3,
            "Their median wait there, s": 45,
            "Their longest wait there, s": 45,
            "GPUs with shares": 1.75,
            "The fewest, on the same nodes": 1.25,
            "The fewest, on any nodes": 1,
            "Writes of a node in an hour": 18,
            "Jobs that never ran": 1,
            "Starts on a GPU with no room": 0,
        }
    )


@pytest.mark.parametrize(
    ("job", "started", "count"),
    [
        (share(0, 39, 5), 5, 0),
        (share(0, 40, 5), 5, 1),
        (whole(0, 1, 5), 5, 1),
        (whole(0, 1, 5), 10, 0),
    ],
)
def test_a_start_on_a_gpu_with_no_room_is_counted(job, started, count):
    first = Run(share(0, 40, 10), 0, ("a",), 0, 0, 10)
    assert overbooked([first, Run(job, 0, ("a",), started, started, started + 5)]) == count


def test_the_ideal_pool_packs_shares_and_starts_the_oldest_job_that_fits():
    jobs = [share(0, 40, 10), share(1, 39, 19), whole(2, 7, 28), whole(3, 2, 1), share(4, 40, 1)]
    assert starts(Ideal(jobs, 1)) == [0, 1, 2, 30, 10]


def test_a_static_split_keeps_each_kind_from_the_gpus_of_the_other():
    jobs = [share(0, 50, 100), share(1, 50, 100), whole(300, 7, 100), whole(301, 1, 100)]
    assert starts(Nomad(jobs, [1], 0)) == pytest.approx([0, 100, 300, 400], abs=1)
    assert starts(Nomad(jobs, [None], 0)) == pytest.approx([16, 25, 300, 301], abs=5)


@pytest.mark.parametrize("seed", range(5))
def test_a_gpu_changes_hands_within_the_targets(seed):
    first, later, back = turnover_seconds(sorted(Nomad(TURNOVER, [None], seed).run().runs))
    assert 15 < first < 20
    assert later < 1
    assert 20 < back < 30


def test_a_share_that_loses_the_race_for_the_last_gpu_waits_on_its_node():
    first, second = sorted(Nomad([share(0, 10, 5), whole(1, 8, 100)], [None], 0).run().runs)
    assert (first.placed, second.placed) == (0, 1)
    assert first.started == pytest.approx(second.ended + 16, abs=1)


def test_the_affinity_draws_a_share_to_the_node_that_has_others():
    jobs = [
        whole(0, 7, 500),
        whole(1, 2, 500),
        share(2, 70, 50),
        share(30, 40, 500),
        share(200, 10, 1),
    ]

    def shares_a_node(**options):
        *_, running, last = sorted(Nomad(jobs, [None, None], 0, **options).run().runs)
        return running.node == last.node

    assert shares_a_node(affinity=True)
    assert not shares_a_node(affinity=False)


@pytest.mark.parametrize("seed", range(3))
def test_short_jobs_at_full_load_all_run_and_no_gpu_is_overbooked(seed):
    jobs = trace(seed, 2, 1.0, 120, 40)
    result = figures(jobs, Nomad(jobs, [None, None], seed).run(), 2)
    assert result["Jobs that never ran"] == result["Starts on a GPU with no room"] == 0


def test_the_reads_that_the_model_leaves_out_would_change_nothing():
    jobs = trace(0, 1, 0.8, 200, 40)
    outcome, every_read = Nomad(jobs, [None], 0).run(), Nomad(jobs, [None], 0)
    for second in range(int(max(run.ended for run in outcome.runs))):
        every_read.at(second + 0.999, partial(every_read.read_soon, *every_read.nodes))
    assert every_read.run() == outcome


class PluginWithState(Plugin):
    """Takes its answers from all of `State`, and its groups from the Fingerprint message."""

    def __init__(self, static):
        self.rig = StateRig(*H100S.values(), holds=[], memory_on_demand=True)
        super().__init__(static)

    @property
    def contents(self):
        return fingerprint.message(fingerprint.contents(self.rig.snapshot))

    def groups(self):
        for group in self.contents.device_group:
            healthy = [device.id for device in group.devices if device.healthy]
            spare = group.attributes["spare"].bool_val
            yield Group(group.device_type, group.device_name, healthy, spare)

    def _plan(self, now):
        super()._plan(now)
        rig = self.rig
        rig.now, rig.holds, rig.tasks = 3600 + now, self._snapshot.pool.holds, self._snapshot.tasks
        rig.read()

    def _answer(self, ids, call, now):
        super()._answer(ids, call, now)
        if not is_share(ids[0]):
            return tuple(self.rig.reserve(*ids))
        answer = self.rig.reserve_share(*ids)
        return (answer,) if isinstance(answer, str) else None


def test_all_of_the_plugins_state_would_decide_as_the_part_that_the_model_runs(monkeypatch):
    jobs = trace(2, 1, 0.9, 60, 30)
    outcome = Nomad(jobs, [None], 0).run()
    monkeypatch.setattr(pool_model, "Plugin", PluginWithState)
    assert Nomad(jobs, [None], 0).run() == outcome
