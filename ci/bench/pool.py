"""Measures `memory_on_demand` beside an ideal pool and static splits, for docs/performance.md."""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence

from ci.bench import pool_check
from ci.bench.placement_check import mean_and_range
from ci.bench.pool_jobs import GPUS, Job, figures, trace
from ci.bench.pool_model import Cluster, Ideal, Nomad

NODES, PERIOD_SECONDS, MEAN_SECONDS = 4, 8 * 3600, 1800
MODERATE_LOAD, FULL_LOAD = 0.6, 1.0
TARGET = 95  # per cent of the memory that the ideal pool books at full load

IDEAL = "Ideal pool"
POOLS = {"One pool": False, "One pool, with the affinity": True}
BOOKED = "Memory booked, %"

Results = dict[str, dict[str, list[float]]]  # by cluster and figure, the value for each seed


def clusters(jobs: Sequence[Job], seed: int) -> Iterator[tuple[str, Cluster]]:
    yield IDEAL, Ideal(jobs, NODES)
    for name, affinity in POOLS.items():
        yield name, Nomad(jobs, [None] * NODES, seed, affinity=affinity)
    for gpus in range(1, GPUS):
        yield f"Static, {gpus} of each node's GPUs", Nomad(jobs, [gpus] * NODES, seed)
    for nodes in range(1, NODES):
        static = [GPUS] * nodes + [0] * (NODES - nodes)
        yield f"Static, {nodes} of the nodes", Nomad(jobs, static, seed)


def measure(load: float, seeds: Sequence[int]) -> Results:
    results = Results()
    for seed in seeds:
        jobs = trace(seed, NODES, load, PERIOD_SECONDS, MEAN_SECONDS)
        for name, cluster in clusters(jobs, seed):
            for figure, value in figures(jobs, cluster.run(), NODES).items():
                results.setdefault(name, {}).setdefault(figure, []).append(value)
    return results


def show_load(load: float, seeds: Sequence[int]) -> Results:
    results = measure(load, seeds)
    print(f"\n{NODES} nodes at {load:.0%} load: the mean and range of {len(seeds)} seeds")
    for name in (IDEAL, *POOLS):
        print(f"\n{name}")
        for figure, values in results[name].items():
            print(f"{figure:40}{mean_and_range(values)}")
    columns = "Mean wait of whole jobs, s", "Mean wait of shares, s", BOOKED, "Jobs that never ran"
    print(f"\n{'':30}{'   '.join(columns)}")
    for name, each in results.items():
        means = (f"{statistics.mean(each[column]):{len(column)}.1f}" for column in columns)
        print(f"{name:30}{'   '.join(means)}")
    return results


def show_model(seeds: Sequence[int]) -> None:
    show_load(MODERATE_LOAD, seeds)
    results = show_load(FULL_LOAD, seeds)
    print("\nMemory booked at full load, as per cent of the ideal pool's")
    for name in POOLS:
        pairs = zip(results[name][BOOKED], results[IDEAL][BOOKED], strict=True)
        parts = [100 * booked / ideal for booked, ideal in pairs]
        verdict = "met" if statistics.mean(parts) >= TARGET else "MISSED"
        print(f"{name:40}{mean_and_range(parts)}   {verdict}: at least {TARGET}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("model", "delays", "check"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="of the traces")
    parser.add_argument("--repeats", type=int, default=3, help="of each delay")
    parser.add_argument("--seconds", type=int, default=480, help="of the trace that is checked")
    arguments = parser.parse_args()
    if arguments.only in (None, "model"):
        show_model(arguments.seeds)
    if arguments.only in (None, "delays"):
        pool_check.delays(arguments.repeats)
    if arguments.only in (None, "check") and not pool_check.check(
        arguments.seconds, arguments.seeds[0]
    ):
        sys.exit(1)


if __name__ == "__main__":
    main()
