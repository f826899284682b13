"""GPU memory by the GiB, under a real agent. tests/plugin/test_memory_limits.py has the rules."""

import json
from pathlib import Path

import pytest

from nomad_gpu.sim import nomad_binary
from tests.support import jobs
from tests.support.gpu_tasks import GpuTasks, gpu_memory
from tests.support.marks import extended
from tests.support.prerequisites import obtain
from tests.support.processes import alive, cli


@pytest.fixture
def new_node(new_agent):
    """Starts an agent whose first GPU, of 47 GiB, is offered by the GiB."""

    def start(version="1.11.3"):
        binary = obtain(nomad_binary.obtain, version)
        agent = new_agent("nvlink-pairs-4", files=True, cgroups=True, dev=False, binary=binary)
        jobs.allow_exec_driver(agent)
        agent.add_plugin({"memory_gpu_ids": agent.sandbox.machine.uuids[:1]})
        agent.start()
        agent.wait_for(agent.device_groups, "GPUs")
        return GpuTasks(agent)

    return start


def stderr(agent, allocation):
    return (agent.folder / f"data/alloc/{allocation['ID']}/alloc/logs/main.stderr.0").read_text()


def doctors_codes(agent):
    """Those of its warnings and failures about GPU memory."""
    arguments = "doctor", "--json", "--config", agent.config_dir
    report = json.loads(cli(*arguments, sandbox=agent.sandbox, env=agent.environment).stdout)
    codes = {finding["code"] for finding in report["findings"] if finding["link"] == "memory"}
    assert codes
    return codes - {"ok"}


@pytest.mark.parametrize(
    ("version", "drivers"), [("1.11.3", ["raw_exec", "exec"]), extended("1.7.7", ["raw_exec"])]
)
def test_a_task_that_overruns_is_killed_and_its_neighbour_is_not(new_node, version, drivers):
    node = new_node(version)
    agent, uuid = node.agent, node.agent.sandbox.machine.uuids[0]
    echo = "echo $NOMAD_GPU_UUIDS $NOMAD_GPU_MEMORY_MIB; "
    _, neighbour = node.shell(gpu_memory(20))
    node.use(neighbour, 20 * 1024)
    tasks = [node.shell(gpu_memory(10), echo, driver=driver) for driver in drivers]
    for allocation, process in tasks:
        assert jobs.output(agent, allocation) == f"{uuid} 10240"
        node.use(process, 10240)
    waiting = agent.submit(jobs.shell_job(echo, gpu_memory(27)))
    jobs.wait_until_blocked(agent, waiting)
    assert not doctors_codes(agent)

    for _, process in tasks:
        node.use(process, 10241)
    assert jobs.result(agent, waiting) == f"{uuid} {27 * 1024}"
    assert alive(neighbour)
    assert node.overruns == {allocation["ID"]: None for allocation, _ in tasks}
    for allocation, process in tasks:
        assert not alive(process)
        agent.wait_for(lambda task=allocation: "uses 10241 MiB" in stderr(agent, task), "a notice")


def test_nobody_is_killed_whose_cgroup_another_job_names_as_its_own(new_node):
    node = new_node()
    agent = node.agent
    victim, process = node.shell(gpu_memory(1))

    def submit_intruder(command):
        key = f'cgroup_v2_override = "nomad.slice/share.slice/{victim["ID"]}.main.scope"'
        if ":freezer:" in Path(f"/proc/{process.pid}/cgroup").read_text():
            key = f'cgroup_v1_override = {{ freezer = "nomad/{victim["ID"]}.main" }}'
        job = jobs.shell_job(f"exec {command}", device="")
        return agent.submit(job.replace("config {", f"config {{\n{key}"))

    _, intruder = node.start(submit_intruder)
    _, outsider = node.shell(device="")
    assert jobs.holders(agent)  # asking makes the plugin read of the new jobs
    for user in (outsider, intruder, process):
        node.use(user, 2048)
    agent.wait_for(lambda: "reserved_mib=1024" in agent.log, "the overrun")
    assert "overrides" in node.overruns[victim["ID"]]
    assert doctors_codes(agent) == {"limits-not-kept", "memory-taken"}
    assert all(map(alive, [process, intruder, outsider]))


def test_the_example_packs_gpus_and_doctor_says_that_dev_mode_keeps_no_limits(
    gpu_agent, repository
):
    agent = gpu_agent("dual-socket-8", {"memory_gpu_ids": ["all"]}, files=True)
    text = (repository / "examples/jobs/gpu-memory.nomad.hcl").read_text()
    text = text.replace("seconds = 1", "seconds = 300")
    text = text.replace('group "main" {', 'group "main" {\ncount = 5')
    model = 'constraint {\nattribute = "${device.attr.model}"\nvalue = "NVIDIA A100-PCIE-40GB"\n}'
    job = agent.submit(text.replace("count = 10", f"count = 10\n{model}"))
    gpus = [
        jobs.device_ids(agent, allocation)[0].partition("::")[0]
        for allocation in jobs.wait_until_running(agent, job, 5)
    ]
    assert [gpus.count(uuid) for uuid in agent.sandbox.machine.uuids[:2]] == [4, 1]
    assert doctors_codes(agent) == {"limits-not-kept"}
