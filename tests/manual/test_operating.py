"""docs/operating.md, whose runbooks must stop no training job."""

import re
from pathlib import Path

import pytest

from tests.cluster.conftest import new_cluster  # noqa: F401
from tests.manual.node import NEW_DRIVER
from tests.manual.pages import follows, snippet
from tests.manual.terminal import SYSTEM_PATH, Terminal
from tests.support import jobs

pytestmark = pytest.mark.timeout(900)  # with the wait for another test's Docker daemon

PAGE = "docs/operating.md"


def fail_gpu_of(node, allocation):
    """Returns the GPU's UUID, once the servers know of its fault."""
    uuid = jobs.output(node.agent, allocation)
    node.machine.xid(node.machine.uuids.index(uuid), 48)
    node.agent.wait_for(lambda: any(jobs.health(node.agent).values()), "the fault to be known")
    return uuid


@follows(f"{PAGE}#a-gpu-has-failed", f"{PAGE}#keep-a-gpu-out-of-service")
def test_a_failed_gpu_is_repaired(new_node, steps):
    (node := new_node()).install()
    training, victim = node.start_job("training"), node.start_job("victim", "service")
    uuid = fail_gpu_of(node, victim)
    for number, line in enumerate(list(steps)):
        own = re.sub(r"GPU-fef8089b\S+", uuid, line).replace("GPU-fef8089b", uuid[:12])
        steps[number] = own.replace("3b3a9581", victim["ID"][:8])

    status = node.terminal.follow(steps, through="status")
    assert re.search(f"{uuid[:12]} .*victim .*{victim['ID'][:8]}.*Xid 48.*reset the GPU", status)
    node.terminal.follow(steps, through="alloc stop")
    moved = node.replacement(victim)
    assert jobs.output(node.agent, moved) != uuid
    node.drain_beside(training, steps.popleft())

    node.terminal.follow(steps, through="drain -disable")
    node.wait_until_healthy()
    node.replacement(moved)

    assert "is cordoned" in node.terminal.follow(steps, through="cordon")
    assert f"{uuid} is healthy" in node.terminal.follow(steps)


@follows(f"{PAGE}#upgrade-the-driver")
def test_the_driver_is_upgraded_without_a_reboot(new_node, steps):
    (node := new_node("rtx2080")).install()
    node.drain_beside(node.start_job("training"), steps.popleft())
    node.terminal.follow(steps, through="systemctl stop")
    with node.machine.edit() as spec:  # as the package manager does
        spec.library_version = NEW_DRIVER
    assert f"driver {NEW_DRIVER}" in node.terminal.follow(steps, through="doctor")
    node.terminal.follow(steps)
    assert [jobs.output(node.agent, node.start_job("next"))] == node.machine.uuids


@pytest.mark.extended
@follows(f"{PAGE}#move-work-off-failed-gpus-automatically")
def test_rescue_runs_as_a_service_beside_a_nomad_without_raw_exec(new_node, steps):
    (node := new_node()).install()
    victim = node.start_job("victim", "service")
    uuid = fail_gpu_of(node, victim)
    assert "would move default/victim" in node.terminal.follow(steps, through="--dry-run")
    assert len(node.agent.allocations("victim")) == 1

    variables = Path("/etc/nomad-gpu/rescue.env")
    node.sandbox.run(variables.write_text, f"NOMAD_ADDR={node.agent.address}\n")
    node.terminal.follow(steps)
    assert jobs.output(node.agent, node.replacement(victim)) != uuid


@pytest.mark.extended
@follows(f"{PAGE}#see-the-cluster", f"{PAGE}#see-one-node")
def test_a_holder_shows_in_every_view(new_node, steps, repository):
    (node := new_node()).install(snippet(f"{PAGE}#metrics-and-alerts"))
    training = node.start_job("training")
    follow = node.terminal.follow
    assert "3 free, 1 held" in follow(steps, through="status")
    assert "default/training" in follow(steps, through="--verbose")
    assert re.search(r"(?m)^default +1\b", follow(steps, through="--by namespace"))
    assert f"held by default/training, allocation {training['ID'][:8]}" in follow(steps, "list")
    assert "0 failures" in follow(steps)

    # Prometheus is on another host, so the plugin must listen on more than 127.0.0.1.
    port = re.search(r'"gpu-1:(\d+)"', (repository / "examples/prometheus.yml").read_text())[1]
    scrape = f"busybox wget -Y off -qO- http://127.0.0.2:{port}/metrics"
    assert training["ID"] in node.terminal.run(scrape)


@pytest.mark.extended
@follows(f"{PAGE}#access-control")
def test_the_token_for_rescue_works(new_cluster, new_directory, steps):  # noqa: F811
    cluster = new_cluster({})
    variables = cluster.environment(cluster.token, PATH=f"{cluster.nomad.parent}:{SYSTEM_PATH}")
    output = Terminal(cluster.server.sandbox, new_directory(), variables).follow(steps)
    result = cluster.run(re.search(r"Secret ID += (\S+)", output)[1], "rescue", "--once")
    assert (result.returncode, result.stderr) == (0, "")
    assert "watching 4 GPUs" in result.stdout
