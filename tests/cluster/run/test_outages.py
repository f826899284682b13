"""`nomad-gpu run` on a cluster with TLS and ACLs, and while its servers or agents are away."""

import signal

import pytest

from nomad_gpu.sim import nomad_binary
from tests.cluster.run.rig import Client, Terminal, run, until_file
from tests.support.prerequisites import obtain
from tests.support.processes import kill_descendants
from tests.support.waiting import until

pytestmark = pytest.mark.extended
TEAM = 'namespace "team" { capabilities = ["submit-job", "read-job", "read-logs"] }'


@pytest.fixture(params=["1.7.7", "1.11.3"])
def nomad(request):
    return obtain(nomad_binary.obtain, request.param)


def as_team(cluster, rules=TEAM, policy="team"):
    """The options for a client whose token has only these rules."""
    cluster.server.api("namespace/team", "POST", {"Name": "team"})
    return {"env": cluster.environment(cluster.token_with(policy, rules), NOMAD_NAMESPACE="team")}


def restart(agent, while_away=lambda: None):
    agent.stop(signal.SIGKILL)
    while_away()
    agent.start()


def test_a_token_with_the_rights_of_one_namespace(new_cluster, new_directory):
    cluster, go = new_cluster({}), new_directory() / "go"
    server, team = cluster.server, as_team(cluster)
    script = f"echo out; echo err >&2; {until_file(go)}; exit 3"
    with Client(server, "--gpus", 4, "--", "sh", "-c", script, **team) as holder:
        holder.wait_for("out")
        with Client(server, "true", **team) as waiter:
            waiter.wait_for("the nodes that suit it are busy (devices")
            go.touch()
            assert (holder.wait(), holder.stdout, waiter.wait()) == (3, b"out\n", 0)
        assert holder.stderr.endswith("err\n")
    for arguments, words in [
        (["--gpus", 5], "no node that is ready has 5 whole GPUs"),
        (["--gpu-memory", "500GiB"], "no node that is ready has 500 GiB of one GPU"),
        (["--model", "T4"], 'has 1 whole GPU of model "T4"'),
        (["--ram", "900TiB"], "lower --ram"),
        (["--image", "any"], "has the driver docker or podman"),
        (["--pty"], 'lacks alloc-exec and alloc-node-exec in namespace "team"'),
        (["--namespace", "default"], "lacks submit-job and read-job and read-logs"),
    ]:
        with Client(server, *arguments, "true", **team) as client:
            assert (client.wait(), client.jobs()) == (125, [])
            assert words in client.stderr
    writer = as_team(cluster, 'namespace "te*" { policy = "write" }', "writer")
    assert "or give --image" in run(server, "--pty", "true", **writer)[2]
    shell = as_team(cluster, TEAM.replace("[", '["alloc-exec", "alloc-node-exec", '), "shell")
    with Terminal(server, "--", "sh", "-c", "tty; exit 7", **shell) as client:
        assert (client.wait(), client.stdout[:9]) == (7, b"/dev/pts/"), client.stderr


def test_without_raw_exec_it_names_image(new_cluster):
    cluster = new_cluster({})
    (node,), server = cluster.clients, cluster.server
    restart(node, (node.config_dir / "01-raw-exec.hcl").unlink)
    node.wait_for(lambda: not node.node()["Drivers"]["raw_exec"]["Detected"], "raw_exec to go")
    node.wait_for(node.device_groups, "GPUs")
    for options in ({"env": cluster.environment(cluster.token)}, as_team(cluster)):
        status, _, stderr = run(server, "true", **options)
        assert (status, "has the driver raw_exec; give --image" in stderr) == (125, True), stderr


def test_it_outlasts_restarts_and_so_does_the_stop_after_a_kill(new_cluster, new_directory):
    cluster, directory = new_cluster({}), new_directory()
    (node,), server, team = cluster.clients, cluster.server, as_team(cluster)
    script = "".join(f"echo step {n}; {until_file(n)}; " for n in range(2)) + "echo end; exit 3"
    with (
        Client(server, "--", "sh", "-c", script, cwd=directory, **team) as client,
        Client(server, "--", "sh", "-c", "echo ready; sleep 600", **team) as doomed,
    ):
        client.wait_for("step 0")
        doomed.wait_for("ready")

        def without_the_server():
            doomed.process.kill()
            (directory / "0").touch()
            client.wait_for("this keeps trying")

        restart(server, without_the_server)
        client.wait_for("step 1")
        doomed.wait_until_released()
        restart(node, (directory / "1").touch)
        assert (client.wait(), client.stdout) == (3, b"step 0\nstep 1\nend\n")
        assert "lost" not in client.stderr


def test_it_outlasts_an_agent_that_misses_its_heartbeats(new_cluster, new_directory):
    cluster, go = new_cluster({}, {}), new_directory() / "go"
    server, team = cluster.server, as_team(cluster)
    short = 'server { heartbeat_grace = "3s"\n min_heartbeat_ttl = "2s" }'
    (server.config_dir / "short.hcl").write_text(short)
    restart(server)
    for node in cluster.clients:
        restart(node)
    with Client(server, "sh", "-c", f"echo ready; {until_file(go)}; exit 3", **team) as client:
        client.wait_for("ready")
        (node,) = (n for n in cluster.clients if n.name == client.allocations()[0]["NodeName"])
        restart(node, lambda: client.wait_for("has stopped answering"))
        until(lambda: client.allocations()[0]["ClientStatus"] == "running")
        go.touch()
        assert (client.wait(), client.stdout) == (3, b"ready\n")
        assert len(client.allocations()) == 1


def test_a_node_that_is_removed_loses_the_command(new_cluster):
    cluster = new_cluster({})
    (node,), server = cluster.clients, cluster.server
    with Client(server, "sh", "-c", "echo ready; sleep 600", **as_team(cluster)) as client:
        client.wait_for("ready")
        node_id = node.node()["ID"]
        node.stop(signal.SIGKILL)
        kill_descendants(node)
        server.api(f"node/{node_id}/purge", "POST")
        assert client.wait() == 125
        assert "the command was lost" in client.stderr


@pytest.mark.parametrize("detach", [False, True])
def test_a_reboot_does_not_run_it_twice(new_cluster, new_directory, detach):
    cluster, runs = new_cluster({}), new_directory() / "runs"
    (node,), server = cluster.clients, cluster.server
    command = ("--detach",) * detach + ("sh", "-c", f"echo once >> {runs}; sleep 600")
    with Client(server, *command, **as_team(cluster)) as client:
        until(lambda: [each for each in client.allocations() if each["ClientStatus"] == "running"])
        until(runs.exists)
        restart(node, lambda: kill_descendants(node))
        assert client.wait() == (0 if detach else 125)
        assert detach or "the command was lost: Nomad restarted its task" in client.stderr
        until(lambda: client.allocations()[0]["ClientStatus"] in ("failed", "complete"))
    assert runs.read_text() == "once\n"


def test_a_detached_job_that_is_moved_does_not_run_twice(new_cluster, new_directory):
    cluster, runs = new_cluster({}, {}), new_directory() / "runs"
    server, command = cluster.server, ("sh", "-c", f"echo once >> {runs}; sleep 600")
    with Client(server, "--detach", *command, **as_team(cluster)) as client:
        assert (client.wait(), client.stdout.decode()) == (0, f"{client.jobs()[0]['ID']}\n")
        until(runs.exists)
        (first,) = client.allocations()
        server.api(f"node/{first['NodeID']}/eligibility", "POST", {"Eligibility": "ineligible"})
        server.api(f"allocation/{first['ID']}/stop?namespace=team", "POST")
        second = until(
            lambda: [a for a in client.allocations()[1:] if a["ClientStatus"] == "failed"]
        )
        log = f"client/fs/logs/{second[0]['ID']}?namespace=team&task=main&type=stderr&plain=true"
        until(lambda: "is not run again" in server.api(log))
    assert runs.read_text() == "once\n"
