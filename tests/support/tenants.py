"""Tasks whose processes the simulated driver shows on a card."""

import json
from itertools import count

import psutil

from tests.support import jobs
from tests.support.processes import alive, cli
from tests.support.waiting import until

_marks = count(1000)


def share(gib):
    return f'device "nvidia/gpu-memory" {{ count = {gib} }}'


class Tenants:
    def __init__(self, agent, gpu=0):
        self.agent, self.gpu, self._using = agent, gpu, {}

    def start(self, submit):
        """The allocation and the process. `submit` is given the command to run."""
        mark = f"{next(_marks)}.{self.agent.process.pid}"
        job = submit(f"sleep {mark}")
        (allocation,) = self.agent.wait_for(
            lambda: jobs.in_state(self.agent, job, "running"), "the job", 180
        )
        every = psutil.process_iter
        found = until(
            lambda: [p for p in every(["cmdline"]) if p.info["cmdline"] == ["sleep", mark]]
        )
        return allocation, found[0]

    def shell(self, device, before="", **options):
        def submit(command):
            return self.agent.submit(jobs.shell_job(f"{before}exec {command}", device, **options))

        return self.start(submit)

    def use(self, process, mib, **more):
        self._using[process] = {"pid": process.pid, "memory_mib": mib, **more}
        running = [entry for one, entry in self._using.items() if alive(one)]
        self.agent.sandbox.machine.set(self.gpu, processes=running)

    def listed(self, *arguments):
        return cli("list", "--state-dir", self.agent.state_dir, *arguments).stdout

    @property
    def account(self):
        found = (gpu["memory_account"] for gpu in json.loads(self.listed("--json"))["gpus"])
        return next(filter(None, found))

    @property
    def overruns(self):
        """Why each was spared, by allocation."""
        return {one["holder"]["alloc_id"]: one["spared"] for one in self.account["overruns"]}
