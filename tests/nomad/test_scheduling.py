"""Health, islands and sharing, as real Nomad's scheduler acts on them."""

import json
import re

import pytest

from tests.support import jobs
from tests.support.prerequisites import need_command
from tests.support.processes import cli


@pytest.fixture
def example(repository):
    """A job from examples/, which holds its GPUs for `seconds`."""

    def read(name, *, seconds=0, gpus=None, copies=1):
        text = (repository / f"examples/jobs/{name}.nomad.hcl").read_text()
        text = text.replace("seconds = 1", f"seconds = {seconds}")
        text = text.replace("count = 2", f"count = {gpus or 2}")
        return text.replace('group "main" {', f'group "main" {{\ncount = {copies}')

    return read


def running(agent, job, count):
    agent.wait_for(lambda: len(jobs.in_state(agent, job, "running")) == count, f"{count} tasks")
    return [jobs.device_ids(agent, one) for one in jobs.in_state(agent, job, "running")]


@pytest.mark.parametrize("fault", ["lost", "xid", "crash"])
def test_jobs_avoid_a_sick_gpu_and_use_it_again(gpu_agent, example, fault):
    agent = gpu_agent("nvlink-pairs-4")
    machine = agent.sandbox.machine
    sick = machine.uuids[1]
    {
        "lost": lambda: machine.lose(1),
        "xid": lambda: machine.xid(1, 48),
        "crash": lambda: machine.fault(gpu=1, fate="crash"),
    }[fault]()
    agent.wait_for(lambda: jobs.health(agent)[sick], "the GPU to be withdrawn")
    job = agent.submit(example("one-gpu", seconds=300, copies=4))
    jobs.wait_until_blocked(agent, job)
    assert sorted(running(agent, job, 3)) == sorted([u] for u in machine.uuids if u != sick)
    machine.heal()
    if fault == "xid":
        assert cli("reset-health", sick, "--state-dir", agent.state_dir).returncode == 0
    assert [sick] in running(agent, job, 4)


def test_an_xid_outlives_the_agent(gpu_agent):
    agent = gpu_agent("rtx2080")
    agent.sandbox.machine.xid(0, 79)
    agent.wait_for(lambda: all(jobs.health(agent).values()), "the GPU to be withdrawn")
    agent.stop()
    agent.start()
    (reason,) = agent.wait_for(lambda: jobs.health(agent), "the GPU").values()
    assert "Xid 79" in reason


def test_a_late_driver_and_a_release_need_no_restart(new_agent, example):
    agent = new_agent("rtx2080")
    machine = agent.sandbox.machine
    with machine.edit() as spec:
        spec.driver_version = None
    agent.add_plugin()
    agent.start()
    with machine.edit() as spec:
        spec.driver_version = spec.library_version
    assert jobs.run(agent, example("one-gpu")) == machine.uuids[0]
    assert cli("release", "--state-dir", agent.state_dir).returncode == 0
    agent.wait_for(lambda: all(jobs.health(agent).values()), "the GPU to be withdrawn")
    job = agent.submit(example("one-gpu", seconds=300), "after")
    jobs.wait_until_blocked(agent, job)
    assert not machine.holders()
    cli("resume", "--state-dir", agent.state_dir)
    assert running(agent, job, 1) == [machine.uuids]


@pytest.mark.parametrize(("group_by", "job"), [("island", "two-gpus"), ("model", "one-island")])
def test_no_job_spans_islands(gpu_agent, example, group_by, job):
    agent = gpu_agent("dual-socket-8", {"group_by": group_by})
    socket_of = {gpu.uuid: gpu.numa_node for gpu in agent.sandbox.machine.spec.gpus}
    for number, gpus in enumerate([2, 2, 2, 4] * 10):
        output = jobs.run(agent, example(job, gpus=gpus).replace(f'"{job}"', f'"job-{number}"'))
        assert len(set(output.split(","))) == gpus
        assert len({socket_of[uuid] for uuid in output.split(",")}) == 1


def test_by_default_a_job_may_take_all_eight(gpu_agent, example):
    agent = gpu_agent("dual-socket-8")
    output = jobs.run(agent, example("two-gpus", gpus=8))
    assert sorted(output.split(",")) == sorted(agent.sandbox.machine.uuids)


def test_four_share_a_gpu_a_fifth_waits_and_an_xid_withdraws_all(gpu_agent, example):
    agent = gpu_agent("dual-socket-8", {"replicas": 4, "shared_gpu_ids": ["0000:3d:00.0"]})
    machine = agent.sandbox.machine
    uuid = machine.uuids[2]
    replicas = [f"{uuid}::{number}" for number in range(4)]
    job = agent.submit(example("shared", seconds=300, copies=5))
    jobs.wait_until_blocked(agent, job)
    assert sorted(running(agent, job, 4)) == [[one] for one in replicas]
    for allocation in agent.allocations(job):
        assert agent.wait_for(lambda a=allocation: agent.output(a, "main"), "output") == f"{uuid}\n"
    machine.xid(2, 79)
    agent.wait_for(lambda: any(jobs.health(agent).values()), "the GPU to be withdrawn")
    assert sorted(one for one, reason in jobs.health(agent).items() if reason) == replicas


def test_shared_type_keeps_plain_jobs_off(gpu_agent):
    agent = gpu_agent("rtx2080", {"replicas": 2, "shared_type": "gpu-shared"})
    jobs.wait_until_blocked(agent, agent.submit(jobs.shell_job("true")))
    asking = jobs.shell_job("echo $NOMAD_GPU_UUIDS", 'device "nvidia/gpu-shared" { count = 2 }')
    assert jobs.run(agent, asking) == agent.sandbox.machine.uuids[0]


@pytest.mark.parametrize("driver", ["raw_exec", "exec"])
def test_list_names_the_allocation_on_a_gpu(new_agent, driver):
    agent = new_agent("rtx2080", files=True)
    chroot = f'client {{ chroot_env {{ "{need_command("busybox")}" = "/bin/sh" }} }}'
    (agent.config_dir / "chroot.hcl").write_text(chroot)
    agent.add_plugin()
    agent.start()
    # With an empty environment, so that only its cgroup can tell.
    job = agent.submit(jobs.shell_job("exec env -i sleep 299", driver=driver))
    running(agent, job, 1)
    pid = agent.wait_for(lambda: jobs.process_id(agent, "299"), "the task's process")
    agent.sandbox.machine.set(0, processes=[{"pid": pid, "memory_mib": 2}])
    allocation = agent.allocations(job)[0]["ID"]
    (gpu,) = json.loads(cli("list", "--json", "--state-dir", agent.state_dir).stdout)["gpus"]
    assert gpu["allocations"] == [{"id": allocation, "memory_bytes": 2 * 2**20}]
    assert re.search(f"38C {allocation[:8]}$", cli("list", "--state-dir", agent.state_dir).stdout)
