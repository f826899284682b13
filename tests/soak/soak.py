"""`make soak`: job churn, odd jobs, faults, changes, kills and reboots under one real agent."""

import json
import os
import random
import re
import signal
import statistics
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import psutil
import pytest

from nomad_gpu.errors import Error
from nomad_gpu.pool.ids import is_slot
from nomad_gpu.sim import answers
from nomad_gpu.sim.spec import Slice
from tests.soak.journal import Journal
from tests.support import jobs
from tests.support.churn import is_live
from tests.support.processes import alive, cli, kill_descendants

MINUTES = float(os.environ.get("SOAK_MINUTES", "15"))
SEED = int(os.environ.get("SOAK_SEED", "1"))
HALF = {"profile": "3g.20gb", "memory_mib": 20096}


class Usage(NamedTuple):
    """What the plugin and its workers take of the machine, at the end of a round."""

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
        # With this mig_type, the same jobs land on whole GPUs and on MIG devices.
        self.settings = {
            "mig_type": "gpu",
            "placement": "auto",
            "fingerprint_period": "5s",
            "replicas": 1,
            "group_by": "model",
        }
        self.mig_devices = {
            gpu: [Slice(uuid=f"MIG-{gpu}-{n}", gpu_instance=n, **HALF) for n in (1, 2)]
            for gpu in (0, 1)  # both in one island, so that a job for four always fits
        }
        parents = {uuid: uuid for uuid in self.machine.uuids}
        for gpu, devices in self.mig_devices.items():
            parents |= {device.uuid: self.machine.uuids[gpu] for device in devices}
        gib = {gpu.uuid: gpu.memory_mib // 1024 for gpu in self.machine.spec.gpus}
        self.journal = Journal(agent.folder / "journal", parents, gib)
        self.done = Counter()
        self.usage = []
        self.processes_seen = set()
        self.innocent = []  # the jobs that have nothing wrong with them

    def status(self):
        return jobs.plugin_status(self.agent)

    def command(self, *words):
        self.status()
        return cli(*words, "--state-dir", self.agent.state_dir)

    def churn(self, seconds):
        """Keeps jobs queued. A few outlast the time that a free GPU takes to get new IDs."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            with suppress(Error):
                self.note_placements()
                if sum(job["Status"] != "dead" for job in self.agent.api("jobs")) < 8:
                    duration = 30 if self.rng.random() < 0.04 else self.rng.uniform(0.2, 4)
                    self.innocent.append(self.submit(self.journal.script(duration)))
            time.sleep(0.4)

    def submit(self, script, **options):
        device = f'device "nvidia/gpu" {{ count = {self.rng.choice([1, 1, 2, 4])} }}'
        hcl = jobs.shell_job(script, device, **options)
        return self.agent.wait_for(lambda: self.agent.submit(hcl), "a leader")

    def failing_job(self):
        poststop = jobs.other_task("poststop", "sleep 70")  # longer than Reserve would wait
        self.submit(f"{self.journal.script(1)}; false", group=poststop)

    def rejected_job(self):
        self.submit("true", group=jobs.REJECTED)

    def deep_job(self):
        self.agent.wait_for(
            lambda: jobs.submit_deep(self.agent, jobs.shell_job("true")), "a leader"
        )

    def purged_job(self):
        """By then it may wait for a GPU, be in Reserve, or run."""
        job = self.submit(self.journal.script(20))
        self.churn(self.rng.uniform(0, 4))
        self.agent.wait_for(lambda: self.agent.api(f"job/{job}", "DELETE"), "a leader")
        self.note_placements()  # the purge deletes its allocation from the servers
        self.agent.api(f"job/{job}?purge=true", "DELETE")

    def only_odd_jobs(self, seconds, actions):
        """With no fault, no GPU may be out even for a moment, and every other job must complete."""
        self.innocent, logged, end = [], len(self.agent.log), time.monotonic() + seconds
        while time.monotonic() < end:
            self.do(self.rng.choice(actions))
        self.wait_for_all_jobs()
        for job in self.innocent:
            assert [entry["ClientStatus"] for entry in self.agent.allocations(job)] == ["complete"]
        assert "GPU is unhealthy" not in self.agent.log[logged:]
        self.agent.wait_for(lambda: not jobs.holders(self.agent), "every hold to end")
        self.done["jobs beside only odd ones"] = len(self.innocent)

    def wait_for_all_jobs(self):
        def none_left():
            self.note_placements()
            return all(job["Status"] == "dead" for job in self.agent.api("jobs"))

        self.agent.wait_for(none_left, "every job to end", 300)

    def do(self, action):
        self.done[action.__name__] += 1
        action()
        self.churn(1)

    def note_placements(self):
        allocations = self.agent.api("allocations?resources=true&task_states=false")
        self.journal.note_placements(allocations)
        # An agent that is killed now and then gets a finished allocation back from its own server,
        # and never starts it. Nomad counts that as running, so it holds its GPUs until stopped.
        for allocation in filter(is_live, allocations):
            if time.time() - allocation["CreateTime"] / 1e9 > 120:
                self.agent.api(f"job/{allocation['JobID']}", "DELETE")
                self.done["stuck in Nomad"] += 1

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

    def change_settings(self):
        self.settings["replicas"] = self.rng.choice([1, 1, 2])
        self.settings["group_by"] = self.rng.choice(["model", "island"])
        self.settings["placement"] = self.rng.choice(["auto", "auto", "scheduler"])
        self.agent.stop()
        self.agent.add_plugin(self.settings)
        self.agent.start()

    def change_mig(self):
        gpu = self.rng.choice(list(self.mig_devices))
        enable = not self.machine.spec.gpus[gpu].mig
        self.command("release")
        self.machine.set(gpu, mig=enable, slices=self.mig_devices[gpu] if enable else [])
        self.command("resume")

    def reboot(self):
        self.agent.stop(signal.SIGKILL)
        kill_descendants(self.agent)
        self.journal.note_reboot()
        self.machine.clear_log()
        for path in self.agent.state_dir.glob("*.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"boot_id": "an old one"}))
        self.agent.start()

    def repair(self):
        """Removes every fault, and waits until the scheduler sees every GPU healthy."""
        with self.machine.edit() as spec:
            spec.faults = []
            for gpu in spec.gpus:
                gpu.recovery_action = 0
        for device in self.status().devices:
            if "Xid" in (device.reason or ""):
                self.command("reset-health", device.uuid)
        deadline = time.monotonic() + 180
        while problems := self.problems():
            assert time.monotonic() < deadline, "\n".join(problems)
            self.churn(1)

    def problems(self):
        """A line for each ID that the plugin or Nomad calls unhealthy, lacks or should not have."""
        ids = [device.uuid for gpu in self.machine.spec.gpus for device in gpu.slices or [gpu]]
        if (replicas := self.settings["replicas"]) > 1:
            ids = [f"{uuid}::{number}" for uuid in ids for number in range(replicas)]
        elif (self.settings["placement"], self.settings["group_by"]) == ("auto", "model"):
            whole = [gpu.uuid for gpu in self.machine.spec.gpus if not gpu.slices]
            slots = {d.uuid: d.ids[0] for d in self.status().devices if is_slot(d.ids[0])}
            ids = [slots.get(key, f"a slot for {key}") if key in whole else key for key in ids]
        by_plugin = {key: device.reason for device in self.status().devices for key in device.ids}
        by_nomad = self.health_in_nomad()
        return [
            f"{key}, by {who}: {reasons.get(key, 'missing') or 'not wanted'}"
            for who, reasons in (("the plugin", by_plugin), ("Nomad", by_nomad))
            for key in sorted({*ids, *reasons})
            if key not in ids or key not in reasons or reasons[key]
        ]

    def health_in_nomad(self):
        return self.agent.wait_for(lambda: jobs.health(self.agent), "GPUs")

    def measure(self):
        plugin = psutil.Process(self.status().pid)
        family = [plugin, *plugin.children()]
        self.processes_seen.update(family)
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
                    sum(map(alive, self.processes_seen)),
                    len(files),
                    sum(path.stat().st_size for path in files) / 1024,
                )
            )

    def run(self, seconds, actions):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for action in self.rng.sample(actions, 3):
                self.do(action)
            self.repair()
            self.measure()


@pytest.mark.timeout(MINUTES * 60 + 900)
def test_soak(agent):
    (agent.config_dir / "stats.hcl").write_text('telemetry { collection_interval = "100ms" }')
    soak = Soak(agent)
    agent.add_plugin(soak.settings)
    agent.start()
    soak.repair()
    odd_jobs = [soak.failing_job, soak.rejected_job, soak.deep_job, soak.purged_job]
    gentle = [soak.fault, soak.fault, soak.release, soak.kill_worker, soak.change_mig, *odd_jobs]
    harsh = [
        soak.kill_plugin,
        soak.kill_agent,
        soak.change_settings,
        soak.change_settings,
        soak.reboot,
    ]
    soak.only_odd_jobs(MINUTES * 6, odd_jobs)
    soak.run(MINUTES * 24, gentle + harsh)
    # A fresh process hides a leak, so one plugin lives through the second half.
    before = len(soak.usage)
    soak.run(MINUTES * 24, gentle)

    soak.wait_for_all_jobs()
    starts = soak.journal.check()
    tasks, soak.done["started twice"] = len(starts), sum(n > 1 for n in starts.values())
    soak.done["held in an old listing"] = agent.log.count("held-in-old-form")
    placed = soak.journal.placed
    soak.done["in slots"] = sum(is_slot(placed[allocation][0][1]) for allocation in starts)
    print(f"\n{tasks} tasks; {len(soak.usage)} rounds; {dict(soak.done)}")
    print(*soak.usage, sep="\n")
    assert tasks > MINUTES * 5
    assert soak.done["in slots"]
    assert "internal error" not in agent.log
    assert not re.search("(?i)hold.* unknown", agent.log)
    second_half = soak.usage[before:]
    assert all(earlier.pid == later.pid for earlier, later in pairwise(second_half))
    third = max(len(second_half) // 3, 1)
    slack = Usage(0, 2, 2, 4, 3, 1, 1, 2)
    for field in Usage._fields[1:]:
        early, late = (
            statistics.median(getattr(usage, field) for usage in part)
            for part in (second_half[:third], second_half[-third:])
        )
        print(f"{field}: {early:.1f} -> {late:.1f}")
        assert late <= early + getattr(slack, field), field
