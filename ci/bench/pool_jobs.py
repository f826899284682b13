"""The jobs of the pool's benchmark, and the figures that a run of them gives."""

import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import ceil, nan
from typing import NamedTuple

GPUS, GIB = 8, 79  # an HGX H100 board, and what each of its GPUs offers

# Per cent of whole jobs, by number of GPUs. None asks for eight, which no static split could run.
GPU_COUNTS = {1: 42, 2: 39, 4: 19}
SHARE_SIZES = 4, 8, 12, 16, 24, 40  # in GiB, and all as likely
MIXES = 0.05, 0.25, 0.5  # the fraction of the load that is shares, in each period of a trace

# A share that starts later than this after its placement has waited for more than a withdrawal.
START_SECONDS = 20


class Ask(NamedTuple):
    whole: bool
    number: int  # of GPUs, or of GiB

    @property
    def gib(self) -> int:
        return self.number * GIB if self.whole else self.number


class Job(NamedTuple):
    arrives: float
    ask: Ask
    seconds: float


class Run(NamedTuple):
    """A job whose task has run. Its times are on the trace's clock."""

    job: Job
    node: int
    gpus: tuple[str, ...]
    placed: float
    started: float
    ended: float


class Outcome(NamedTuple):
    runs: list[Run]
    writes: list[float]  # when a node told the servers of a change to its devices


def trace(seed: int, nodes: int, load: float, period: float, mean_seconds: float) -> list[Job]:
    """Jobs that arrive at random, for one period of each mix. In every period they ask for this
    fraction of the cluster's memory. Their lengths are exponential."""
    rng, jobs = random.Random(seed), []
    for number, mix in enumerate(rng.sample(MIXES, len(MIXES))):
        for whole, fraction in ((False, mix), (True, 1 - mix)):
            work = fraction * load * nodes * GPUS * GIB * period
            while work > 0:
                sizes = GPU_COUNTS if whole else dict.fromkeys(SHARE_SIZES, 1)
                ask = Ask(whole, *rng.choices(list(sizes), list(sizes.values())))
                seconds = rng.expovariate(1 / mean_seconds)
                jobs.append(Job(period * (number + rng.random()), ask, seconds))
                work -= ask.gib * seconds
    return sorted(jobs)


def figures(jobs: Sequence[Job], outcome: Outcome, nodes: int) -> dict[str, float]:
    """Waits count every job that ran. Means over time end with the last arrival."""
    runs, end = outcome.runs, jobs[-1].arrives
    shares = [run for run in runs if not run.job.ask.whole]
    on_node = [wait for run in shares if (wait := run.started - run.placed) > START_SECONDS]
    booked = sum(run.job.ask.gib * max(min(run.ended, end) - run.started, 0) for run in runs)
    return {
        "Mean wait of whole jobs, s": _mean_wait(run for run in runs if run.job.ask.whole),
        "Mean wait of shares, s": _mean_wait(shares),
        "Memory booked, %": 100 * booked / (nodes * GPUS * GIB * end),
        "Shares that waited on their node, %": 100 * len(on_node) / max(len(shares), 1),
        "Their median wait there, s": statistics.median(on_node or [0]),
        "Their longest wait there, s": max(on_node, default=0),
        "GPUs with shares": _gpus_needed(shares, end, lambda run: (run.node, run.gpus)),
        "The fewest, on the same nodes": _gpus_needed(shares, end, lambda run: run.node),
        "The fewest, on any nodes": _gpus_needed(shares, end, lambda run: None),
        "Writes of a node in an hour": 3600 * sum(t < end for t in outcome.writes) / end / nodes,
        "Jobs that never ran": len(jobs) - len(runs),
        "Starts on a GPU with no room": overbooked(runs),
    }


def overbooked(runs: Iterable[Run]) -> int:
    used, count = Counter[tuple[int, str]](), 0
    for _, sign, run in _changes(runs):
        for gpu in run.gpus:
            used[run.node, gpu] += sign * run.job.ask.gib // len(run.gpus)
        count += sign > 0 and any(used[run.node, gpu] > GIB for gpu in run.gpus)
    return count


def _mean_wait(runs: Iterable[Run]) -> float:
    return statistics.fmean([run.started - run.job.arrives for run in runs] or [nan])


def _gpus_needed(shares: Iterable[Run], end: float, within: Callable[[Run], object]) -> float:
    """The mean number of GPUs that the shares would fill, if their GiB could be moved at will
    among the GPUs that `within` has one value for."""
    used, gpu_seconds = Counter[object](), 0.0
    for time, sign, run in _changes(shares):
        before = ceil(used[place := within(run)] / GIB)
        used[place] += sign * run.job.ask.gib
        gpu_seconds += (ceil(used[place] / GIB) - before) * max(end - time, 0)
    return gpu_seconds / end


def _changes(runs: Iterable[Run]) -> list[tuple[float, int, Run]]:
    """Each start, with 1, and each end, with -1. Of those at one moment, the ends come first."""
    return sorted(each for run in runs for each in ((run.started, 1, run), (run.ended, -1, run)))
