"""`memory_on_demand` under a real agent. tests/unit/pool/test_on_demand.py has the rules."""

import json
import signal

import pytest

from nomad_gpu.sim import nomad_binary
from tests.support import jobs
from tests.support.gpu_tasks import GpuTasks, gpu_memory
from tests.support.marks import extended
from tests.support.prerequisites import obtain
from tests.support.processes import alive, cli

ECHO = "echo $NOMAD_GPU_UUIDS $NOMAD_GPU_MEMORY_MIB; "


def waiting(agent):
    """The allocations that have no GPU to start on."""
    tasks = jobs.plugin_status(agent).waiting
    return {task.holder.alloc_id for task in tasks if not task.gpu_uuid}


def events_of(allocation):
    return json.dumps(allocation["TaskStates"]["main"]["Events"])


@pytest.mark.parametrize("version", ["1.11.3", extended("1.7.7")])
def test_one_gpu_serves_shares_and_then_a_whole_job(gpu_agent, version):
    binary = obtain(nomad_binary.obtain, version)
    settings = {"memory_on_demand": True}
    agent = gpu_agent("h200", settings, files=True, cgroups=True, dev=False, binary=binary)
    node, (uuid,) = GpuTasks(agent), agent.sandbox.machine.uuids
    first, neighbour = node.shell(gpu_memory(100), ECHO)
    second, greedy = node.shell(gpu_memory(10), ECHO)
    outputs = [jobs.output(agent, allocation) for allocation in (first, second)]
    assert outputs == [f"{uuid} {100 * 1024}", f"{uuid} {10 * 1024}"]
    assert agent.log.count("GPU is kept for tasks by the GiB") == 1
    assert "GPU is unhealthy" not in agent.log
    assert "serves tasks by the GiB" in node.listed()
    arguments = "doctor", "--json", "--config", agent.config_dir
    findings = json.loads(cli(*arguments, sandbox=agent.sandbox, env=agent.environment).stdout)
    assert {f["code"] for f in findings["findings"] if f["link"] in ("nomad", "memory")} == {"ok"}

    whole = agent.submit(jobs.shell_job(ECHO))
    jobs.wait_until_blocked(agent, whole)
    node.use(neighbour, 100 * 1024)
    node.use(greedy, 10 * 1024 + 1)
    agent.wait_for(lambda: not alive(greedy), "the overrun to be killed")
    assert alive(neighbour)
    assert not agent.allocations(whole)
    neighbour.kill()
    agent.sandbox.machine.set(0, processes=[])
    assert jobs.result(agent, whole) == uuid
    assert node.overruns == {second["ID"]: None}


def test_shares_that_lose_the_only_gpu_wait_for_it_through_kills(gpu_agent):
    agent = gpu_agent("h200", {"memory_on_demand": True}, dev=False)
    (uuid,), done = agent.sandbox.machine.uuids, agent.folder / "done"
    # These come within the time that the servers take to hear that the GPU is withdrawn.
    share = jobs.shell_job(ECHO, gpu_memory(10))
    batch = agent.submit(share.replace("reschedule { attempts = 0 }", ""), "batch")
    stopped = agent.submit(share, "stopped")
    service = share.replace('"batch"', '"service"').replace("reschedule { attempts = 0 }", "")
    service = agent.submit(service, "service")
    jobs.start(agent, jobs.shell_job(jobs.waiting_for(done)))
    agent.wait_for(lambda: len(waiting(agent)) >= 2, "the shares to wait")
    assert "waits for a GPU with 10 GiB free" in GpuTasks(agent).listed()

    agent.api(f"job/{stopped}", "DELETE")
    assert not jobs.wait_until_ended(agent, stopped)["TaskStates"]["main"]["StartedAt"]
    assert "other tasks have taken the GPUs" in events_of(jobs.wait_until_ended(agent, service))
    agent.api(f"job/{service}", "DELETE")
    (first_try,) = agent.allocations(batch)
    assert waiting(agent) == {first_try["ID"]}

    # This fails the task. Its one retry would be lost if it found no room at once.
    jobs.replace_plugin(agent)
    (retry,) = agent.wait_for(lambda: waiting(agent) - {first_try["ID"]}, "the retry to wait")
    agent.stop(signal.SIGKILL)
    agent.start()
    agent.wait_for(lambda: waiting(agent) == {retry}, "it to wait again")
    done.touch()
    (ended,) = agent.wait_for(lambda: jobs.in_state(agent, batch, "complete"), "it", jobs.TIMEOUT)
    assert (ended["ID"], jobs.output(agent, ended)) == (retry, f"{uuid} {10 * 1024}")


@pytest.mark.extended
def test_the_example_packs_a_burst_and_leaves_pairs_whole(gpu_agent, repository):
    agent = gpu_agent("nvlink-pairs-4", {"memory_on_demand": True}, dev=False)
    text = (repository / "examples/jobs/on-demand.nomad.hcl").read_text()
    text = text.replace("seconds = 1", "seconds = 300")
    job = agent.submit(text.replace('group "main" {', 'group "main" {\ncount = 6'))
    outputs = [jobs.output(agent, each) for each in jobs.wait_until_running(agent, job, 6)]
    gpus = [agent.sandbox.machine.uuids.index(output.split()[-1]) for output in outputs]
    pair = jobs.run(agent, jobs.shell_job(ECHO, 'device "nvidia/gpu" { count = 2 }'))
    whole = {agent.sandbox.machine.uuids.index(uuid) for uuid in pair.split(",")}
    assert sorted(map(gpus.count, set(gpus))) == [2, 4]
    assert sorted([set(gpus), whole], key=min) == [{0, 2}, {1, 3}]  # the bridged pairs
