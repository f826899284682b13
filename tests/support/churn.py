"""Unchanged jobs of 1, 2, 4 and 8 GPUs, which come and go under a real agent outside dev mode.

They are judged by their own locks, Nomad's log and the simulator's wiring, never by the plugin.
"""

import os
import random
import re
import signal
import time
from contextlib import suppress
from datetime import datetime
from itertools import combinations
from typing import NamedTuple

from nomad_gpu.errors import Error
from tests.support import jobs
from tests.support.processes import kill_descendants

SIZES = {1: 40, 2: 38, 4: 18, 8: 4}  # per cent of jobs
ARRIVALS_A_SECOND = 1.5

_TASK = """
for gpu in ${NOMAD_GPU_UUIDS//,/ }; do
  exec {lock}>> "$1/$gpu"
  flock --nonblock $lock && echo $NOMAD_ALLOC_ID > "$1/$gpu" ||
    echo $NOMAD_ALLOC_ID $(< "$1/$gpu") >> "$1/clashes"
done
echo $NOMAD_JOB_ID $NOMAD_ALLOC_ID $NOMAD_GPU_UUIDS >> "$1/starts"
sleep $2
"""
# A Reserve that is cut off by a kill fails its allocation.
_RETRY = 'reschedule {\nattempts = 3\ninterval = "1h"\ndelay = "5s"\n}'
_HOOK = re.compile(
    r"^\s*(\S+) .*(running|finished) prestart hook: alloc_id=(\S+) task=main name=devices",
    re.MULTILINE,
)
_STORED_WITHIN = 1.0  # seconds from a task's end until the agent has written that down
_STUCK_SECONDS = 40


class Run(NamedTuple):
    gpus: frozenset[str]
    asked: float  # when Nomad called Reserve
    answered: float
    ended: float


class Churn:
    def __init__(self, agent, placement, seed=1):
        self.agent, self.rng = agent, random.Random(seed)
        self.wiring = {gpu.uuid: (n, gpu) for n, gpu in enumerate(agent.sandbox.machine.spec.gpus)}
        self.folder, self.sizes, self.kills = agent.folder / "locks", {}, []
        self.folder.mkdir()
        (self.folder / "task").write_text(_TASK)
        for name in ("starts", "clashes"):
            (self.folder / name).touch()
        (agent.config_dir / "trace.hcl").write_text('log_level = "trace"')
        agent.environment["TMPDIR"] = str(self.folder)  # killed helpers leave their sockets
        agent.add_plugin({"placement": placement})

    def run(self, count, kill_every):
        """Returns when every job has run. The plugin and the agent are killed in turn."""
        try:
            self.agent.start()
            self.agent.wait_for(self.agent.device_groups, "GPUs")
            for number in range(1, count + 1):
                self._submit([*SIZES][number - 1] if number <= len(SIZES) else None)
                time.sleep(self.rng.expovariate(ARRIVALS_A_SECOND))
                if number % kill_every == 0 and number < count:
                    self._kill()
                self._is_over()
            self.agent.wait_for(self._is_over, "every job", 180)
            self.runs = list(self._runs())
        finally:
            self.agent.stop()
            kill_descendants(self.agent)
        return self

    @property
    def clashes(self):
        """An agent that is killed as it starts a task starts it again, beside itself."""
        return [line for line in self._lines("clashes") if len(set(line)) > 1 or len(line) < 2]

    @property
    def never_ran(self):
        ran = {(job, len(set(gpus.split(",")))) for job, _, gpus in self._lines("starts")}
        return self.sizes.items() - ran

    @property
    def worse_than_was_free(self):
        """A GPU counts as free if nobody can have had it at any moment of the job's Reserve."""
        found = []
        for run in self.runs:
            others = (one for one in self.runs if one is not run and one.asked <= run.answered)
            busy = [one.gpus for one in others if one.ended + _STORED_WITHIN >= run.asked]
            free = set(self.wiring).difference(*busy) | run.gpus
            if max(map(self._links, combinations(free, len(run.gpus)))) > self._links(run.gpus):
                found.append(run)
        return found

    def split_share(self, *sizes):
        """Of jobs of these sizes, those that got fewer NVLinks than an idle machine would give."""
        best = {n: max(self._links(its)[0] for its in combinations(self.wiring, n)) for n in sizes}
        runs = [run for run in self.runs if len(run.gpus) in sizes]
        return sum(self._links(run.gpus)[0] < best[len(run.gpus)] for run in runs) / len(runs)

    @property
    def busy_share(self):
        held = sum(len(run.gpus) * (run.ended - run.asked) for run in self.runs)
        span = max(run.ended for run in self.runs) - min(run.asked for run in self.runs)
        return held / span / len(self.wiring)

    @property
    def reserve_seconds(self):
        """But for those that waited for a killed plugin or agent to come back."""
        calm = (r for r in self.runs if not any(r.answered > t > r.asked - 5 for t in self.kills))
        return [run.answered - run.asked for run in calm]

    def _submit(self, size):
        size = size or self.rng.choices(list(SIZES), SIZES.values())[0]
        model = self.rng.choice(["", f"/{next(iter(self.wiring.values()))[1].name}"])
        script = f"exec bash {self.folder}/task {self.folder} {self.rng.uniform(0.5, 3.5):.1f}"
        waits = jobs.other_task("prestart", "sleep 1") if self.rng.random() < 0.15 else ""
        hcl = jobs.shell_job(
            script, f'device "nvidia/gpu{model}" {{ count = {size} }}', group=waits
        )
        hcl = hcl.replace("reschedule { attempts = 0 }", _RETRY)
        self.sizes[self.agent.wait_for(lambda: self.agent.submit(hcl), "a leader")] = size

    def _kill(self):
        self.kills.append(time.time())
        if len(self.kills) % 2:
            os.kill(jobs.plugin_status(self.agent).pid, signal.SIGKILL)
        else:
            self.agent.stop(signal.SIGKILL)
            self.agent.start()

    def _is_over(self):
        """A killed agent can get a finished allocation back from its server, and never end it."""
        with suppress(Error):
            for one in self.agent.api("allocations?task_states=false"):
                live = (
                    one["ClientStatus"] in ("pending", "running") and one["DesiredStatus"] == "run"
                )
                if live and time.time() - one["CreateTime"] / 1e9 > _STUCK_SECONDS:
                    self.agent.api(f"job/{one['JobID']}", "DELETE")
            return all(job["Status"] == "dead" for job in self.agent.api("jobs"))
        return False

    def _runs(self):
        times = {}
        for moment, kind, allocation in _HOOK.findall(self.agent.log):
            times.setdefault((allocation, kind), []).append(_seconds(moment))
        stubs = {one["ID"]: one for one in self.agent.api("allocations")}
        for allocation, gpus in {(one, gpus) for _, one, gpus in self._lines("starts")}:
            finished = (stubs[allocation]["TaskStates"] or {}).get("main", {}).get("FinishedAt")
            ended = _seconds(finished) if finished else stubs[allocation]["ModifyTime"] / 1e9
            asked, answered = times[allocation, "running"][0], times[allocation, "finished"][-1]
            yield Run(frozenset(gpus.split(",")), asked, answered, ended)

    def _links(self, uuids):
        every = list(combinations((self.wiring[uuid] for uuid in uuids), 2))
        near = [
            (a.numa_node == b.numa_node, a.pcie_switch, b.pcie_switch) for (_, a), (_, b) in every
        ]
        return (
            sum(a.nvlinks.count(position) for (_, a), (position, _) in every),
            sum(4 if a == b and a is not None else same_node for same_node, a, b in near),
        )

    def _lines(self, name):
        return [line.split() for line in (self.folder / name).read_text().splitlines()]


def _seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()
