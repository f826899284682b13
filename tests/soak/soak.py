"""`make soak`: job churn, faults, releases and kills under one real agent, for a long time."""

import os
import random
import signal
import statistics
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import psutil
import pytest

from nomad_gpu.errors import Error
from nomad_gpu.node import client
from nomad_gpu.sim import answers
from tests.support import jobs
from tests.support.processes import alive, cli

MINUTES = float(os.environ.get("SOAK_MINUTES", "15"))
SEED = int(os.environ.get("SOAK_SEED", "1"))


class Usage(NamedTuple):
    pid: int
    plugin_mib: float
    worker_mib: float
    descriptors: int
    threads: int
    processes: int
    state_files: int
    state_kib: float


class Soak:
    def __init__(self, agent):
        self.agent = agent
        self.machine = agent.sandbox.machine
        self.rng = random.Random(SEED)
        self.journal = agent.folder / "journal"
        self.journal.touch()
        self.done = Counter()
        self.usage = []
        self.seen = set()

    def status(self):
        return self.agent.wait_for(
            lambda: client.ask(self.agent.state_dir, client.GetStatus()).status, "the plugin"
        )

    def command(self, *words):
        self.status()
        return cli(*words, "--state-dir", self.agent.state_dir)

    def churn(self, seconds):
        """Keeps jobs queued. Each notes when it takes its GPUs, and when it leaves them."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            with suppress(Error):
                if sum(job["Status"] != "dead" for job in self.agent.api("jobs")) < 8:
                    note = f"echo $0 $NOMAD_ALLOC_ID $NOMAD_GPU_UUIDS >> {self.journal}"
                    hold = self.rng.uniform(0.2, 4)
                    script = (
                        f"{note.replace('$0', '+')}; sleep {hold:.1f}; {note.replace('$0', '-')}"
                    )
                    device = f'device "nvidia/gpu" {{ count = {self.rng.choice([1, 1, 2, 4])} }}'
                    self.agent.submit(jobs.shell_job(script, device))
            time.sleep(0.4)

    def fault(self):
        gpu, kind = (
            self.rng.randrange(8),
            self.rng.choice(["lost", "xid", "hang", "crash", "state"]),
        )
        if kind == "lost":
            self.machine.lose(gpu)
        elif kind == "xid":
            self.machine.xid(gpu, self.rng.choice([13, 48, 79, 94, 119]))
        elif kind == "state":
            self.machine.set(gpu, recovery_action=1)
        else:
            call = self.rng.choice(
                [None, "nvmlDeviceGetPowerUsage", self.rng.choice(answers.CALLS)]
            )
            self.machine.fault(call, gpu=gpu, fate=kind)
        self.churn(12 if kind == "hang" else 4)

    def release(self):
        assert self.command("release").returncode == 0
        assert not self.machine.holders()
        self.churn(2)
        self.command("resume")

    def kill_worker(self):
        for worker in psutil.Process(self.status().pid).children():
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def kill_plugin(self):
        os.kill(self.status().pid, signal.SIGKILL)

    def kill_agent(self):
        self.agent.stop(signal.SIGKILL)
        self.agent.start()

    def mend(self):
        """Every GPU must come back, in the scheduler's eyes."""
        with self.machine.edit() as spec:
            spec.faults = []
            for gpu in spec.gpus:
                gpu.recovery_action = 0
        for device in self.status().devices:
            if "Xid" in (device.reason or ""):
                self.command("reset-health", device.uuid)
        deadline = time.monotonic() + 120
        while not self.all_healthy():
            assert time.monotonic() < deadline, jobs.health(self.agent)
            self.churn(1)

    def all_healthy(self):
        by_plugin = [device.healthy for device in self.status().devices]
        by_nomad = list(self.agent.wait_for(lambda: jobs.health(self.agent), "GPUs").values())
        return by_plugin == [True] * 8 and by_nomad == [None] * 8

    def measure(self):
        plugin = psutil.Process(self.status().pid)
        family = [plugin, *plugin.children()]
        self.seen.update(family)
        files = [path for path in self.agent.state_dir.rglob("*") if path.is_file()]
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            sizes = [process.memory_info().rss / 2**20 for process in family]
            self.usage.append(
                Usage(
                    plugin.pid,
                    sizes[0],
                    max(sizes[1:], default=0),
                    sum(process.num_fds() for process in family),
                    sum(process.num_threads() for process in family),
                    sum(map(alive, self.seen)),
                    len(files),
                    sum(path.stat().st_size for path in files) / 1024,
                )
            )

    def run(self, seconds, actions):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for action in self.rng.sample(actions, 3):
                self.done[action.__name__] += 1
                action()
                self.churn(1)
            self.mend()
            self.measure()

    def check_journal(self):
        """Lines are appended whole and in order, so this is who held what, when."""
        holders, starts = defaultdict(list), Counter()
        for sign, allocation, uuids in map(str.split, self.journal.read_text().splitlines()):
            starts[allocation] += sign == "+"
            for uuid in uuids.split(","):
                (holders[uuid].append if sign == "+" else holders[uuid].remove)(allocation)
                assert len(set(holders[uuid])) <= 1, (uuid, holders[uuid])
        # An agent that is killed as it starts a task starts it again, so a list is kept.
        self.done["started twice"] = sum(count > 1 for count in starts.values())
        return len(starts)


@pytest.mark.timeout(MINUTES * 60 + 600)
def test_soak(new_agent):
    agent = new_agent("dual-socket-8", dev=False)
    (agent.config_dir / "stats.hcl").write_text('telemetry { collection_interval = "100ms" }')
    agent.add_plugin({"fingerprint_period": "5s"})
    agent.start()
    soak = Soak(agent)
    soak.mend()
    gentle = [soak.fault, soak.fault, soak.release, soak.kill_worker]
    soak.run(MINUTES * 30, [*gentle, soak.kill_plugin, soak.kill_agent])
    # A fresh process hides a leak, so one plugin lives through the second half.
    before = len(soak.usage)
    soak.run(MINUTES * 30, gentle)

    tasks = soak.check_journal()
    print(f"\n{tasks} tasks; {len(soak.usage)} rounds; {dict(soak.done)}")
    print(*soak.usage, sep="\n")
    assert tasks > MINUTES * 5
    assert "internal error" not in agent.log
    lasting = soak.usage[before:]
    assert all(a.pid == b.pid for a, b in pairwise(lasting))
    third = max(len(lasting) // 3, 1)
    slack = Usage(0, 2, 2, 4, 3, 1, 1, 2)
    for field in Usage._fields[1:]:
        early, late = (
            statistics.median(getattr(one, field) for one in part)
            for part in (lasting[:third], lasting[-third:])
        )
        print(f"{field}: {early:.1f} -> {late:.1f}")
        assert late <= early + getattr(slack, field), field
