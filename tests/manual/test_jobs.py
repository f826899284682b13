"""docs/jobs.md and docs/scheduling.md, and the example jobs that they link to."""

import os
import re
import sys

import pytest

from tests.manual.node import gpus_in
from tests.manual.pages import follows, snippet
from tests.support import jobs

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

JOBS, SCHEDULING = "docs/jobs.md", "docs/scheduling.md"
RAW_EXEC = snippet("docs/install.md#allow-jobs-without-a-container")
ON_DEMAND = snippet(f"{SCHEDULING}#sharing-a-gpu")


def are_a_pair(node, uuids):
    first, second = map(node.machine.uuids.index, uuids)
    return second in node.machine.spec.gpus[first].nvlinks


@follows(f"{JOBS}#run-a-command")
def test_a_script_runs_on_two_gpus_and_a_shell_on_a_share(new_node, steps, cleanup):
    node = new_node()
    (node.programs / "python").symlink_to(os.path.realpath(sys.executable))
    node.agent.environment["PATH"] = node.terminal.environment["PATH"]
    node.install(ON_DEMAND, agent_config=RAW_EXEC)
    assert are_a_pair(node, gpus_in(node.terminal.follow(steps, through="nvidia-smi"))[0])

    (node.terminal.cwd / "train.py").write_text("import os; print(os.environ['NOMAD_GPU_UUIDS'])")
    output = node.terminal.follow(steps, through="train.py")
    assert are_a_pair(node, re.search(r"(?m)^GPU-\S+", output)[0].split(","))

    keyboard, tty = os.openpty()
    for descriptor in (keyboard, tty):
        cleanup.callback(os.close, descriptor)
    shell = node.terminal.start(steps.popleft(), stdin=tty, stdout=tty)
    cleanup.callback(shell.kill)
    screen = b""
    while not screen.rstrip(b"\x1b[6n").endswith(b"# "):
        screen += os.read(keyboard, 4096)
    os.write(keyboard, b"exit $((NOMAD_GPU_MEMORY_MIB / 1024))\n")
    node.terminal.finish(shell, statuses=[10])


@follows(f"{JOBS}#write-a-job-file", f"{SCHEDULING}#well-linked-gpus", f"{JOBS}#why-a-job-waits")
def test_the_job_file_gets_a_linked_pair_and_why_names_who_is_in_the_way(new_node, steps):
    (node := new_node()).install()
    job_file = snippet(f"{JOBS}#write-a-job-file")
    (node.terminal.cwd / "smi.nomad.hcl").write_text(job_file)
    node.terminal.follow(steps, through="job run")
    jobs.result(node.agent, "smi")
    uuids, nodes = gpus_in(node.terminal.follow(steps, through="alloc logs"))
    assert (are_a_pair(node, uuids), len(nodes)) == (True, 2)
    assert "NV4" in node.terminal.follow(steps, through="topology")

    node.start_job("eval", gpus=3)
    unlimited = job_file.replace("  group ", snippet(f"{JOBS}#why-a-job-waits") + "  group ")
    jobs.wait_until_blocked(node.agent, node.agent.submit(unlimited, "train"))
    shown = snippet(f"{JOBS}#why-a-job-waits", "text").replace("gpu-1", node.agent.node()["Name"])
    assert node.terminal.follow(steps).split() == shown.split()


@follows(f"{SCHEDULING}#sharing-a-gpu")
def test_a_share_runs_on_a_node_with_one_gpu(new_node, steps):
    (node := new_node("h200")).install(ON_DEMAND)
    uuids, nodes = gpus_in(node.terminal.follow(steps))
    assert (uuids, len(nodes)) == (node.machine.uuids, 1)


@follows(f"{SCHEDULING}#mig")
def test_mig_devices_are_created_under_a_running_agent(new_node, steps):
    (node := new_node("h200")).install()
    node.terminal.follow(steps)

    def offered():
        groups = node.agent.device_groups()
        return [group["Type"] for group in groups for _ in group["Instances"]]

    node.agent.wait_for(lambda: offered() == ["gpu-mig"] * 2, "the MIG devices")
    node.wait_until_healthy()


@pytest.mark.parametrize(
    ("example", "setting", "gpus"),
    [
        ("one-gpu", "", 1),
        ("two-gpus", "", 2),
        ("gpu-memory", ON_DEMAND, 1),
        ("gpu-memory", 'memory_gpu_ids = ["all"]', 1),
        ("one-island", 'placement = "scheduler"', 2),
        ("shared", "replicas = 4", 1),
    ],
)
def test_an_example_job_runs_once_raw_exec_is_allowed(new_node, example, setting, gpus):
    (node := new_node()).install(setting, agent_config=RAW_EXEC)
    node.terminal.run(f"nomad job run -detach examples/jobs/{example}.nomad.hcl")
    assert jobs.result(node.agent, example).count("GPU-") == gpus
