"""`status`, `cordon` and `rescue` under real agents, with the documented ACL policies."""

import json
import re
import signal

import pytest

from nomad_gpu import executables
from nomad_gpu.errors import Error
from tests.support import jobs
from tests.support.gpu_tasks import gpu_memory
from tests.support.processes import cli

UUIDS = {"placement": "scheduler"}
SHOW_GPU_AND_STAY = "echo $NOMAD_GPU_UUIDS; exec sleep 600"


def service(client=None, device=jobs.ONE_GPU, group=""):
    """A service job that prints its GPU's UUID. It prefers `client`, but may be moved."""
    if client:
        group += f"""
        affinity {{
          attribute = "${{node.unique.name}}"
          value     = "{client.name}"
          weight    = 100
        }}"""
    hcl = jobs.shell_job(SHOW_GPU_AND_STAY, device, group=group).replace('"batch"', '"service"')
    return hcl.replace("reschedule { attempts = 0 }", "")


def in_team(hcl):
    return hcl.replace("type ", 'namespace = "team"\ntype ', 1)


def gpu_of(server, allocation):
    return server.wait_for(lambda: server.output(allocation, "main"), "its GPU's UUID").strip()


def running_ids(server, job_id):
    return [allocation["ID"] for allocation in jobs.in_state(server, job_id, "running")]


def control(client, *arguments):
    """Runs a subcommand that talks to this client's plugin, and returns its output."""
    result = cli(*arguments, "--state-dir", client.state_dir)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wait_until_unhealthy(agent, count):
    """Until the servers show so many of this agent's device IDs as unhealthy."""
    agent.wait_for(lambda: sum(map(bool, jobs.health(agent).values())) == count, "the servers")


def has_device_stats(server, client):
    """This takes a connection from the client to the server, and a first sample of its GPUs."""
    return server.api(f"client/stats?node_id={client.node()['ID']}")["DeviceStats"]


def test_status_agrees_with_the_allocations(new_cluster, repository):
    replicas = {"replicas": 3, "shared_gpu_ids": ["0000:01:00.0"], "shared_type": "gpu-shared"}
    cluster = new_cluster(UUIDS, {}, replicas | {"memory_gpu_ids": ["0000:21:00.0"]})
    server, (plain, slots, mixed) = cluster.server, cluster.clients
    rules = (repository / "examples/status.policy.hcl").read_text()
    narrow = cluster.token_with("narrow", rules)
    token = cluster.token_with("status", rules.replace('"default"', '"*"'))
    server.api("namespace/team", "POST", {"Name": "team"})
    server.submit(in_team(service(mixed, gpu_memory(5))), "theirs")
    (theirs,) = server.wait_for(lambda: server.api("job/theirs/allocations?namespace=team"), "it")
    allocations = [
        jobs.start(server, hcl)
        for hcl in (
            service(plain),
            service(slots),
            service(mixed, gpu_memory(10)),
            service(mixed, 'device "nvidia/gpu-shared" {}'),
        )
    ]
    held = {gpu_of(server, allocation): allocation["ID"] for allocation in allocations}
    cordoned = next(uuid for uuid in plain.sandbox.machine.uuids if uuid not in held)
    control(plain, "cordon", cordoned[:12], "--reason", "fan {0} [xid]")
    server.api(f"node/{mixed.node()['ID']}/eligibility", "POST", {"Eligibility": "ineligible"})
    waiting = server.submit(service(device='device "nvidia/gpu" { count = 4 }'), "big\x1b[2J")
    jobs.wait_until_blocked(server, "big%1B%5B2J")
    wait_until_unhealthy(plain, 1)
    all_uuids = {uuid for client in cluster.clients for uuid in client.sandbox.machine.uuids}

    def stats_are_current():
        """Only a node's stats say which GPU is behind a slot, and they lag behind a change."""
        gpus = {gpu.uuid: gpu for gpu in cluster.report(token, with_stats=True).gpus}
        is_complete = gpus.keys() == all_uuids and gpus[cordoned].utilization_percent is not None
        return is_complete and all(gpus[uuid].holders for uuid in held)

    server.wait_for(stats_are_current, "each GPU with its stats")
    result = cluster.run(token, "status", "--verbose", "--json")
    report = json.loads(result.stdout)
    gpus = {gpu["uuid"]: gpu for gpu in report["gpus"]}
    assert (result.stderr, gpus.keys()) == ("", all_uuids)
    assert list(report) == [
        "total",
        "slices",
        "by_the_gib",
        "shares",
        "models",
        "nodes",
        "waiting",
        "warnings",
        "gpus",
    ]
    assert report["total"] == {"free": 5, "held": 4, "out": 3}
    assert report["nodes"][mixed.name] == {"free": 0, "held": 2, "out": 2}
    assert report["models"] == {"NVIDIA RTX A6000": report["total"]}
    by_the_gib = mixed.sandbox.machine.uuids[1]
    holds = {(uuid, holder["alloc_id"]) for uuid, gpu in gpus.items() for holder in gpu["holders"]}
    assert holds == {*held.items(), (by_the_gib, theirs["ID"])}
    assert (gpus[by_the_gib]["ids_held"], gpus[by_the_gib]["ids"]) == (15, 47)
    assert (gpus[cordoned]["codes"], gpus[cordoned]["utilization_percent"]) == (["cordoned"], 0)
    wants = [(group["job_id"], group["wants"]) for group in report["waiting"]]
    assert wants == [(waiting, ["4 x nvidia/gpu"])]

    text = cluster.run(token, "status", "--verbose").stdout
    text += cluster.run(token, "why", waiting).stdout
    for words in ("12, of which 5 free", "held 15/47", "fan {0} [xid]", "big\\x1b[2J", ": busy"):
        assert words in text
    assert "\x1b" not in text

    read_nodes, read_jobs = 'node { policy = "read" }', 'namespace "*" { policy = "read" }'
    # A token for "team" alone gets the same counts: of whole GPUs, slots, replicas and GiB.
    only_team = cluster.token_with("team", rules.replace('"default"', '"team"'))

    def counts(used_token):
        report = cluster.report(used_token)
        return [(gpu.id, gpu.state, gpu.ids_held) for gpu in report.gpus], report.warnings

    for used_token in (narrow, only_team):
        server.wait_for(lambda used=used_token: counts(used) == counts(token), "true counts")
    server.submit(in_team(service(device='device "nvidia/gpu" { count = 4 }')), "four")
    hidden = cluster.run(only_team, "why", "team/four")
    assert (": busy" in hidden.stdout, "other namespaces" in hidden.stdout) == (True, True)
    assert "job-" not in hidden.stdout + cluster.run(only_team, "status", "--verbose").stdout
    assert cluster.report(cluster.token).warnings == []
    for used_token, changes, words in (
        (cluster.token_with("jobs", read_jobs), {}, read_nodes),
        (cluster.token_with("nodes", read_nodes), {}, "read-job"),
        (token, {"NOMAD_CACERT": ""}, "TLS failed"),
        (token, {"NOMAD_ADDR": "https://127.0.0.1:1"}, "connection refused"),
        (token, {"NOMAD_REGION": "nowhere"}, "NOMAD_REGION"),
    ):
        with pytest.raises(Error, match=re.escape(words)) as raised:
            cluster.report(used_token, **changes)
        assert "\n" not in str(raised.value)
    denied = cluster.run("", "status")
    assert (denied.returncode, denied.stdout, denied.stderr.count("\n")) == (1, "", 1)
    assert "NOMAD_TOKEN" in denied.stderr
    server.api("job/big%1B%5B2J?purge=true", "DELETE")


def test_a_service_leaves_its_failed_gpu_and_nothing_else_moves(
    new_cluster, repository, cleanup, tmp_path
):
    cluster = new_cluster(UUIDS, {}, {})
    server, (plain, slots, released) = cluster.server, cluster.clients
    rules = (repository / "examples/rescue.policy.hcl").read_text()
    token = cluster.token_with("rescue", rules)
    workload = {"Namespace": "default", "JobID": "gpu-rescue"}
    server.api("acl/policy/job", "POST", {"Name": "job", "Rules": rules, "JobACL": workload})
    example = (repository / "examples/jobs/rescue.nomad.hcl").read_text()
    program = str(executables.find("nomad-gpu"))
    rescuer = jobs.start(server, example.replace("/opt/nomad-gpu/bin/nomad-gpu", program))

    victim = jobs.start(server, service(slots))
    opted_out = jobs.start(server, service(plain, group='meta { nomad_gpu_rescue = "false" }'))
    neighbours = [jobs.start(server, service(client)) for client in (slots, plain, released)]
    victims_gpu, opted_outs_gpu, _, cordoned, _ = (
        gpu_of(server, allocation) for allocation in (victim, opted_out, *neighbours)
    )
    control(released, "release")
    control(plain, "cordon", cordoned, "--reason", "noisy [xid]")

    # A second copy of rescue, which loses its server for a while.
    second_copy = cluster.spawn(token, log := tmp_path / "rescue.log", "rescue", "--json")
    cleanup.callback(lambda: (second_copy.terminate(), second_copy.wait()))
    server.wait_for(log.read_text, "the second copy")
    server.stop()
    plain.wait_for(lambda: '"trouble"' in log.read_text(), "it to report the outage")
    server.start()
    server.wait_for(lambda: log.read_text().count("watching 12 GPUs") >= 2, "it to recover")
    for client in cluster.clients:
        server.wait_for(lambda client=client: has_device_stats(server, client), "a client", 120)
    wait_until_unhealthy(released, 4)
    wait_until_unhealthy(plain, 1)

    for client, uuid in ((slots, victims_gpu), (plain, opted_outs_gpu)):
        client.sandbox.machine.xid(client.sandbox.machine.uuids.index(uuid), 79)
    job_id = victim["JobID"]
    (replacement_id,) = server.wait_for(
        lambda: set(running_ids(server, job_id)) - {victim["ID"]}, "the replacement", 120
    )
    assert gpu_of(server, {"ID": replacement_id}) != victims_gpu

    def messages():
        from_log = (json.loads(line)["message"] for line in log.read_text().splitlines())
        return [*server.output(rescuer, "main").splitlines(), *from_log]

    def containing(words):
        return [message for message in messages() if words in message]

    server.wait_for(lambda: containing("moved ") and containing("opts out")[1:], "both copies")
    # With --once it ends only when no allocation is left that it might move later.
    last_run = cluster.run(token, "rescue", "--once", "--json")
    kinds = [json.loads(line)["event"] for line in last_run.stdout.splitlines()]
    assert (last_run.returncode, kinds) == (0, ["watching", "left"])
    assert len(server.allocations(job_id)) == 2
    for allocation in (opted_out, *neighbours):
        (only,) = server.allocations(allocation["JobID"])
        assert (only["ClientStatus"], only["DesiredStatus"]) == ("running", "run")

    assert messages()[0].endswith(" watching 12 GPUs")
    moves = containing("moved ")
    assert len(moves) in (1, 2)  # both copies may stop it at the same moment
    assert all(word in move for move in moves for word in (job_id, victims_gpu, "Xid 79"))
    assert len(containing("its job opts out")) == 2


@pytest.mark.extended
def test_a_dry_run_moves_nothing_and_once_moves_a_batch_job(gpu_agent):
    agent = gpu_agent("dual-socket-8", dev=False)
    hcl = jobs.shell_job(SHOW_GPU_AND_STAY)
    movable = jobs.start(agent, hcl.replace("reschedule { attempts = 0 }", ""), "movable")
    pinned = jobs.start(agent, hcl, "pinned")
    machine, variables = agent.sandbox.machine, {"NOMAD_ADDR": agent.address}
    for allocation in (movable, pinned):
        machine.xid(machine.uuids.index(gpu_of(agent, allocation)), 79)
    wait_until_unhealthy(agent, 2)

    def rescue(*flags):
        """The exit status, and the allocation of each event after "watching"."""
        result = cli("rescue", "--once", "--json", *flags, sandbox=agent.sandbox, env=variables)
        events = map(json.loads, result.stdout.splitlines()[1:])
        by_kind = {event["event"]: event.get("holder", {}).get("alloc_id") for event in events}
        return result.returncode, by_kind

    assert rescue("--max-failed=1") == (1, {"left": pinned["ID"], "standing-still": None})
    assert rescue("--dry-run") == (0, {"would-move": movable["ID"], "left": pinned["ID"]})
    assert len(agent.allocations("movable")) == 1
    assert rescue() == (0, {"moved": movable["ID"], "left": pinned["ID"]})
    assert rescue() == (0, {"left": pinned["ID"]})
    agent.wait_for(lambda: len(agent.allocations("movable")) == 2, "its replacement")


def test_a_cordon_spares_the_allocation_that_has_the_gpu(new_cluster, tmp_path):
    one_gpu = {"ignored_gpu_ids": ["0000:21:00.0", "0000:41:00.0", "0000:61:00.0"]}
    cluster = new_cluster(one_gpu | {"replicas": 2})
    server, (client,) = cluster.server, cluster.clients
    uuid = client.sandbox.machine.uuids[0]
    assert len(jobs.health(client)) == 2
    gate = jobs.other_task("prestart", jobs.waiting_for(tmp_path / "gate"))
    holder = jobs.start(server, jobs.shell_job(SHOW_GPU_AND_STAY, group=gate))

    # The second job must be placed after the cordon, but before the servers learn of it. They
    # cannot learn of it while the client is frozen, and its plugin keeps running.
    client.process.send_signal(signal.SIGSTOP)
    try:
        assert holder["ID"][:8] in control(client, "cordon", uuid, "--reason", "to be cleaned")
        latecomer = server.submit(jobs.shell_job("true"))
        server.wait_for(lambda: server.allocations(latecomer), "the second job to be placed")
    finally:
        client.process.send_signal(signal.SIGCONT)
    (tmp_path / "gate").touch()
    assert gpu_of(server, holder) == uuid
    assert "to be cleaned" in jobs.failure(server, latecomer)
