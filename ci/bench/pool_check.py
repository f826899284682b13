"""The pool under a real agent, outside dev mode: its delays, and a check of the model."""

import statistics
import time
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from math import inf
from pathlib import Path

from ci.bench import holders
from ci.bench.placement_check import mean_and_range
from ci.bench.plugin import show
from ci.bench.pool_jobs import GPUS, MIXES, START_SECONDS, Ask, Job, Outcome, Run, figures, trace
from ci.bench.pool_model import WRITE_DELAY, Nomad
from nomad_gpu.errors import Error
from nomad_gpu.pool.pool import SERVER_DELAY_SECONDS
from nomad_gpu.sim.agent import Agent
from tests.support import jobs as hcl
from tests.support.gpu_tasks import gpu_memory

# Jobs this short, on a node this busy, lose races far more often than in real use.
LOAD, MEAN_SECONDS = 0.85, 30
REPEATS = 100  # of the model, since a second's difference can change all that follows
REST_SECONDS = SERVER_DELAY_SECONDS + max(WRITE_DELAY) + 5  # until the spare is open again

# A share on an idle node, another beside it, and a job that needs their GPU back. That one runs
# until the servers know that no GPU is idle.
TURNOVER = Job(0, Ask(False, 10), 12), Job(21, Ask(False, 10), 1), Job(22, Ask(True, GPUS), 15)

_TASK = (
    "a=$(date +%s.%N); sleep {:.2f}; echo $NOMAD_JOB_ID $NOMAD_GPU_UUIDS $a $(date +%s.%N) >> {}"
)


def delays(repeats: int) -> None:
    rounds = []
    with _agent() as agent:
        for _ in range(repeats):
            time.sleep(REST_SECONDS)
            rounds.append(turnover_seconds(sorted(play(agent, TURNOVER).runs)))
        (after_whole,) = play(agent, [Job(0, Ask(False, 10), 0)]).runs
    print(f"\nA real agent: the time until a task starts, slowest of {repeats}")
    first, later, whole = map(max, zip(*rounds, strict=True))
    show("The first share on an idle GPU", first, "s", START_SECONDS)
    show("A later share", later, "s", 1)
    show("A whole job after the last share", whole, "s", 30)
    show("A share just after a whole job, once", after_whole.started, "s")


def turnover_seconds(runs: Sequence[Run]) -> tuple[float, float, float]:
    """The three delays in a run of `TURNOVER`."""
    first, later, whole = runs
    return first.started, later.started - later.job.arrives, whole.started - first.ended


def check(seconds: float, seed: int) -> bool:
    """Prints a run beside the model. Says whether every job ran, and had its memory to itself."""
    jobs = trace(seed, 1, LOAD, seconds / len(MIXES), MEAN_SECONDS)
    with _agent() as agent:
        time.sleep(REST_SECONDS)
        outcome = play(agent, jobs)
    replays = [Nomad(jobs, [None], each).run() for each in range(REPEATS)]
    real, modelled = figures(jobs, outcome, 1), [figures(jobs, replay, 1) for replay in replays]
    print(f"\nA real agent: {len(jobs)} jobs, {sum(job.ask.whole for job in jobs)} of them whole")
    for name, value in real.items():
        values = [each[name] for each in modelled]
        print(f"{name:40}{value:8.1f}      the model: {mean_and_range(values)}")
    # The run beside each replay, and then the replays beside each other.
    near = [_started_alike(outcome, replay) for replay in replays]
    between = [_started_alike(a, b) for a, b in pairwise(replays)]
    label, value = "Starts within 5 s of a replay's, %", statistics.mean(near)
    print(f"{label:40}{value:8.1f}      the model: {mean_and_range(between)}")
    return not (real["Jobs that never ran"] or real["Starts on a GPU with no room"])


def play(agent: Agent, jobs: Sequence[Job]) -> Outcome:
    """Runs the jobs. Their GPUs, starts and ends are those that the tasks themselves note."""
    (notes := agent.folder / "runs").write_text("")
    coming, submitted, writes = deque(jobs), {}, []
    began, index = time.time(), agent.node()["ModifyIndex"]
    while coming or any(job["Status"] != "dead" for job in agent.api("jobs")):
        if (now := time.time() - began) > jobs[-1].arrives + 900:
            raise Error("jobs still wait 15 minutes after the last arrival")
        if coming and coming[0].arrives <= now:
            job = coming.popleft()
            submitted[agent.submit(_as_hcl(job, notes))] = job
            continue
        if index != (index := agent.node()["ModifyIndex"]):
            writes.append(now)
        time.sleep(min(max(began + coming[0].arrives - time.time(), 0), 1) if coming else 1)
    placed = {each["JobID"]: each["CreateTime"] / 1e9 for each in agent.api("allocations")}
    runs = []
    for name, gpus, *times in map(str.split, notes.read_text().splitlines()):
        since = (float(each) - began for each in (placed[name], *times))
        runs.append(Run(submitted[name], 0, tuple(gpus.split(",")), *since))
    return Outcome(runs, writes)


def _agent() -> AbstractContextManager[Agent]:
    return holders.agent_on_h100s({"memory_on_demand": True})


def _as_hcl(job: Job, notes: Path) -> str:
    whole, number = job.ask
    device = f'device "nvidia/gpu" {{ count = {number} }}' if whole else gpu_memory(number)
    return str(hcl.shell_job(_TASK.format(job.seconds, notes), device))


def _started_alike(one: Outcome, other: Outcome) -> float:
    """Per cent of jobs whose starts in the two runs are at most 5 s apart."""
    started = {run.job: run.started for run in other.runs}
    near = sum(abs(run.started - started.get(run.job, inf)) <= 5 for run in one.runs)
    return 100 * near / len(one.runs)
