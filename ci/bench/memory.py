"""Measures what offering cards by the GiB costs under a real agent, for docs/performance.md."""

import argparse
import time

import psutil

from ci.bench import holders, usage
from ci.bench.plugin import minute, show
from nomad_gpu.sim.spec import Process
from tests.support import jobs
from tests.support.tenants import share

TASKS_A_CARD = 4


def cost(seconds: int, *, in_units: bool) -> list[tuple[float, float]]:
    """CPU seconds a minute and MiB: idle, and with every card held and in use."""
    settings = {"memory_gpu_ids": ["all"] if in_units else []}
    with holders.agent_on_h100s(settings, memory_mib=80 * 1024) as agent:
        machine, plugin = agent.sandbox.machine, psutil.Process(holders.plugin_pid(agent))
        family = [plugin.pid, *(worker.pid for worker in plugin.children())]
        assert machine
        found = [(minute(machine, family, seconds)[0], usage.memory_mib(family))]
        device, count = (
            (share(80 // TASKS_A_CARD), 8 * TASKS_A_CARD) if in_units else (jobs.ONE_GPU, 8)
        )
        job = agent.submit(jobs.shell_job("exec sleep 3600", device, count=count))
        agent.wait_for(lambda: len(jobs.in_state(agent, job, "running")) == count, "tasks", 300)
        time.sleep(2)
        with machine.edit() as spec:
            cards = {gpu.uuid: gpu for gpu in spec.gpus}
            for task in psutil.Process(plugin.ppid()).children(recursive=True):
                if task.name() == "sleep":
                    card = cards[task.environ()["NOMAD_GPU_UUIDS"]]
                    card.processes.append(Process(pid=task.pid, memory_mib=1024))
        return [*found, (minute(machine, family, seconds)[0], usage.memory_mib(family))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="of each CPU measurement")
    seconds = parser.parse_args().seconds
    whole, units = cost(seconds, in_units=False), cost(seconds, in_units=True)
    for load, (base, least), (cpu, mib) in zip(("idle", "full"), whole, units, strict=True):
        show(f"8 whole cards, {load}: CPU per minute", base, "s")
        show(f"8 whole cards, {load}: memory", least, "MiB")
        show(f"8 x 80 units, {load}: CPU per minute", cpu, "s")
        show(f"8 x 80 units, {load}: times that", cpu / base, "", 2)
        show(f"8 x 80 units, {load}: memory", mib, "MiB", 60)


if __name__ == "__main__":
    main()
