"""`make soak`, second part: whole jobs and shares from one pool, in bursts, through mishaps."""

import time
from contextlib import suppress

import pytest

from nomad_gpu.errors import Error
from nomad_gpu.health import reasons
from nomad_gpu.pool.ids import is_share
from tests.soak.soak import MINUTES, Soak
from tests.support import jobs
from tests.support.gpu_tasks import gpu_memory

SHIFT_SECONDS = 50  # between changes of the mix


class PoolSoak(Soak):
    def __init__(self, agent):
        super().__init__(agent)
        self.settings["memory_on_demand"] = True

    def churn(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            with suppress(Error):
                self.note_placements()
                if sum(job["Status"] != "dead" for job in self.agent.api("jobs")) < 10:
                    for _ in range(self.rng.choice([1, 1, 1, 7])):
                        script = self.journal.script(self.rng.uniform(2, 20))
                        self.innocent.append(self.submit(script))
            time.sleep(0.7)

    def submit(self, script, **options):
        share_of_shares = (0.1, 0.5, 0.95)[int(time.monotonic() / SHIFT_SECONDS) % 3]
        if self.rng.random() > share_of_shares:
            return super().submit(script, **options)
        hcl = jobs.shell_job(script, gpu_memory(self.rng.choice([2, 5, 10, 20, 30])), **options)
        return self.agent.wait_for(lambda: self.agent.submit(hcl), "a leader")

    def only_bursts(self):
        self.churn(10)

    def change_settings(self):
        self.settings["placement"] = self.rng.choice(["auto", "scheduler"])
        self.agent.stop()
        self.agent.add_plugin(self.settings)
        self.agent.start()

    def health_in_nomad(self):
        """A GPU that serves shares is as it should be."""
        health = super().health_in_nomad()
        serving = f"[{reasons.BY_THE_GIB.code}]"
        return {
            key: None if text and text.endswith(serving) else text
            for key, text in health.items()
            if not is_share(key)
        }


@pytest.mark.timeout(MINUTES * 60 + 900)
def test_soak_of_one_pool(agent):
    soak = PoolSoak(agent)
    agent.add_plugin(soak.settings)
    agent.start()
    soak.repair()
    soak.only_odd_jobs(MINUTES * 15, [soak.only_bursts, soak.only_bursts, soak.purged_job])
    mishaps = [soak.fault, soak.release, soak.kill_plugin, soak.kill_agent, soak.reboot]
    soak.run(MINUTES * 25, [*mishaps, soak.change_settings, soak.only_bursts, soak.only_bursts])

    soak.wait_for_all_jobs()
    starts = soak.journal.check()
    shares = sum(is_share(soak.journal.placed[allocation][0][1]) for allocation in starts)
    soak.done["GPUs withdrawn for shares"] = agent.log.count("GPU is kept for tasks")
    soak.done["waits for a GPU"] = agent.log.count(reasons.WAITING_FOR_GPU.what)
    print(f"\n{len(starts)} tasks, {shares} of them shares; {dict(soak.done)}")
    assert MINUTES < shares < len(starts) - MINUTES
    assert "internal error" not in agent.log
    agent.wait_for(lambda: not any(d.serves_shares for d in soak.status().devices), "whole GPUs")
