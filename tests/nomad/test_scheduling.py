"""Health, islands and sharing, as real Nomad's scheduler acts on them."""

import pytest

from tests.support import jobs
from tests.support.processes import cli


@pytest.fixture
def example(repository):
    """A job from examples/, which holds its GPUs for `seconds`."""

    def read(name, *, seconds=0, gpus=2, copies=1):
        text = (repository / f"examples/jobs/{name}.nomad.hcl").read_text()
        text = text.replace("seconds = 1", f"seconds = {seconds}")
        text = text.replace("count = 2", f"count = {gpus}")
        return text.replace('group "main" {', f'group "main" {{\ncount = {copies}')

    return read


def running_on(agent, job, count):
    """The device IDs of the job's allocations, sorted, once so many are running."""
    allocations = jobs.wait_until_running(agent, job, count)
    return sorted(key for entry in allocations for key in jobs.device_ids(agent, entry))


def unhealthy(agent):
    return {device_id: reason for device_id, reason in jobs.health(agent).items() if reason}


def test_jobs_avoid_unhealthy_gpus_and_use_them_again(gpu_agent, example):
    agent = gpu_agent("nvlink-pairs-4")
    machine = agent.sandbox.machine
    healthy, _, with_xid, _ = machine.uuids
    machine.lose(1)
    machine.xid(2, 48)
    machine.fault(gpu=3, fate="crash")
    agent.wait_for(lambda: len(unhealthy(agent)) == 3, "three unhealthy GPUs")
    job = agent.submit(example("one-gpu", seconds=300, copies=4))
    jobs.wait_until_blocked(agent, job)
    assert running_on(agent, job, 1) == [healthy]
    assert len(agent.allocations(job)) == 1
    machine.heal()
    assert cli("reset-health", with_xid, "--state-dir", agent.state_dir).returncode == 0
    assert running_on(agent, job, 4) == sorted(machine.uuids)


def test_a_missing_driver_holds_up_no_agent_and_a_late_one_needs_no_restart(new_agent, example):
    agent = new_agent("rtx2080")
    machine = agent.sandbox.machine
    with machine.edit() as spec:
        spec.driver_version = None
    agent.add_plugin()
    agent.start()
    agent.wait_for(lambda: machine.loads() >= 3, "the plugin to try again")
    assert not agent.device_groups()
    assert agent.log.count("kernel module is not loaded; run `modprobe nvidia`") == 1
    # Nomad logs this when a plugin has sent nothing for 50 s.
    assert "timeout waiting for plugin manager to be ready" not in agent.log
    with machine.edit() as spec:
        spec.driver_version = spec.library_version
    assert jobs.run(agent, example("one-gpu")) == machine.uuids[0]

    assert cli("release", "--state-dir", agent.state_dir).returncode == 0
    agent.wait_for(lambda: unhealthy(agent), "the GPU to be unhealthy")
    job = agent.submit(example("one-gpu", seconds=300), "after")
    jobs.wait_until_blocked(agent, job)
    assert not machine.holders()
    cli("resume", "--state-dir", agent.state_dir)
    assert running_on(agent, job, 1) == machine.uuids


@pytest.mark.parametrize(("group_by", "name"), [("island", "two-gpus"), ("model", "one-island")])
@pytest.mark.extended
def test_no_job_spans_islands(gpu_agent, example, group_by, name):
    agent = gpu_agent("dual-socket-8", {"group_by": group_by})
    machine = agent.sandbox.machine
    socket_of = {gpu.uuid: gpu.numa_node for gpu in machine.spec.gpus}
    for number, count in enumerate([2, 4, 2, 4]):
        job = example(name, gpus=count).replace(f'"{name}"', f'"job-{number}"')
        uuids = set(jobs.run(agent, job).split(","))
        assert len(uuids) == count
        assert len({socket_of[uuid] for uuid in uuids}) == 1
    if group_by == "model":  # the default, under which a job with no constraint may take all
        output = jobs.run(agent, example("two-gpus", gpus=8))
        assert sorted(output.split(",")) == sorted(machine.uuids)


def test_four_share_a_gpu_a_fifth_waits_and_an_xid_marks_all_beyond_a_restart(gpu_agent, example):
    agent = gpu_agent("dual-socket-8", {"replicas": 4, "shared_gpu_ids": ["0000:3d:00.0"]})
    machine = agent.sandbox.machine
    uuid = machine.uuids[2]
    replicas = [f"{uuid}::{number}" for number in range(4)]
    job = agent.submit(example("shared", seconds=300, copies=5))
    jobs.wait_until_blocked(agent, job)
    assert running_on(agent, job, 4) == replicas
    assert [jobs.output(agent, entry) for entry in agent.allocations(job)] == [uuid] * 4
    machine.xid(2, 79)
    assert sorted(agent.wait_for(lambda: unhealthy(agent), "the fault")) == replicas
    agent.stop()  # in dev mode that ends the tasks, and the agent forgets everything
    agent.start()
    agent.wait_for(lambda: sorted(unhealthy(agent)) == replicas, "the fault")
    assert all("Xid 79" in reason for reason in unhealthy(agent).values())
