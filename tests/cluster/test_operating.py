"""`status`, `cordon` and `rescue`, with the documented policies."""

import json
import time

from nomad_gpu import executables
from tests.support import jobs
from tests.support.processes import cli
from tests.support.tenants import share
from tests.support.waiting import holds, until

STAY = "echo $NOMAD_GPU_UUIDS; exec sleep 600"


def service(client=None, device=jobs.ONE_GPU, group=""):
    """It prefers this client."""
    if client:
        group += f"""
        affinity {{
          attribute = "${{node.unique.name}}"
          value     = "{client.folder.name}"
          weight    = 100
        }}"""
    hcl = jobs.shell_job(STAY, device, group=group).replace('"batch"', '"service"')
    return hcl.replace("reschedule { attempts = 0 }", "")


def gpu_of(cluster, allocation):
    return cluster.server.wait_for(
        lambda: cluster.server.output(allocation, "main"), "output"
    ).strip()


def running(cluster, job):
    return {one["ID"]: one for one in jobs.in_state(cluster.server, job, "running")}


def order(client, *arguments):
    return cli(*arguments, "--state-dir", client.state_dir)


def test_status_agrees_with_the_allocations(new_cluster, repository):
    shared = {"replicas": 3, "shared_gpu_ids": ["0000:01:00.0"], "shared_type": "gpu-shared"}
    cluster = new_cluster(
        {}, {"placement": "best-linked"}, shared | {"memory_gpu_ids": ["0000:21:00.0"]}
    )
    server, (plain, slots, mixed) = cluster.server, cluster.clients
    token = cluster.token_with("status", (repository / "examples/status.policy.hcl").read_text())
    server.api("namespace/team", "POST", {"Name": "team"})
    server.submit(
        service(mixed, share(5)).replace("type ", 'namespace = "team"\ntype ', 1), "theirs"
    )
    placed = [
        jobs.start(server, service(*where))
        for where in (
            (plain,),
            (slots,),
            (mixed, share(10)),
            (mixed, 'device "nvidia/gpu-shared" {}'),
        )
    ]
    held = {gpu_of(cluster, one): one["ID"] for one in placed}
    spare = next(uuid for uuid in plain.sandbox.machine.uuids if uuid not in held)
    assert order(plain, "cordon", spare[:12], "--reason", "fan {0} [xid]").returncode == 0
    server.api(f"node/{mixed.node()['ID']}/eligibility", "POST", {"Eligibility": "ineligible"})
    waiting = server.submit(service(device='device "nvidia/gpu" { count = 4 }'), "big\x1b[2J")
    jobs.wait_until_blocked(server, "big%1B%5B2J")
    plain.wait_for(lambda: jobs.health(plain)[spare], "the cordon")

    done = cluster.run(token, "status", "--verbose", "--json")
    report = json.loads(done.stdout)
    assert (done.stderr, report["total"]) == ("", {"free": 5, "held": 4, "out": 3})
    assert report["nodes"][mixed.folder.name] == {"free": 0, "held": 2, "out": 2}
    assert report["models"] == {"NVIDIA RTX A6000": report["total"]}
    gpus = {one["uuid"]: one for one in report["gpus"]}
    assert gpus.keys() == {uuid for one in cluster.clients for uuid in one.sandbox.machine.uuids}
    theirs = server.api("job/theirs/allocations?namespace=team")[0]["ID"]
    found = {(uuid, h["alloc_id"]) for uuid, one in gpus.items() for h in one["holders"]}
    assert found == {*held.items(), (mixed.sandbox.machine.uuids[1], theirs)}
    assert (gpus[spare]["codes"], gpus[spare]["utilization_percent"]) == (["cordoned"], 0)
    assert [(one["job_id"], one["wants"]) for one in report["waiting"]] == [
        (waiting, ["4 x nvidia/gpu"])
    ]

    text = (
        cluster.run(token, "status", "--verbose").stdout + cluster.run(token, "why", waiting).stdout
    )
    for words in ("12, of which 5 free", "held 15/47", "fan {0} [xid]", "big\\x1b[2J", ": busy"):
        assert words in text
    assert "\x1b" not in text

    narrow = cluster.token_with(
        "narrow", 'node { policy = "read" }\nnamespace "default" { policy = "read" }'
    )
    assert "may not read every namespace" in cluster.run(narrow, "status").stderr
    assert cluster.run(cluster.token, "status").stderr == ""
    for who, changes, words in (
        (
            cluster.token_with("jobs", 'namespace "*" { policy = "read" }'),
            {},
            'node { policy = "read" }',
        ),
        (cluster.token_with("nodes", 'node { policy = "read" }'), {}, "read-job"),
        ("", {}, "NOMAD_TOKEN"),
        (token, {"NOMAD_CACERT": ""}, "TLS failed"),
        (token, {"NOMAD_ADDR": "https://127.0.0.1:1"}, "connection refused"),
        (token, {"NOMAD_REGION": "nowhere"}, "NOMAD_REGION"),
    ):
        failed = cluster.run(who, "status", **changes)
        assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1)
        assert words in failed.stderr
    server.api("job/big%1B%5B2J?purge=true", "DELETE")


def test_a_service_leaves_its_dead_gpu_and_nothing_else_moves(new_cluster, repository, cleanup):
    cluster = new_cluster({}, {"placement": "best-linked"}, {})
    server, (plain, slots, released) = cluster.server, cluster.clients
    rules = (repository / "examples/rescue.policy.hcl").read_text()
    token = cluster.token_with("rescue", rules)
    bound = {
        "Name": "job",
        "Rules": rules,
        "JobACL": {"Namespace": "default", "JobID": "gpu-rescue"},
    }
    server.api("acl/policy/job", "POST", bound)
    example = (repository / "examples/jobs/rescue.nomad.hcl").read_text()
    rescuer = jobs.start(
        server, example.replace("/opt/nomad-gpu/bin/nomad-gpu", str(executables.find("nomad-gpu")))
    )

    opts_out = 'meta { nomad_gpu_rescue = "false" }'
    victim, stubborn, *neighbours = (
        jobs.start(server, hcl)
        for hcl in (
            service(slots),
            service(plain, group=opts_out),
            service(slots),
            service(plain),
            service(released),
        )
    )
    dead, its, _, cordoned, _ = (gpu_of(cluster, one) for one in (victim, stubborn, *neighbours))
    assert order(released, "release").returncode == 0
    assert order(plain, "cordon", cordoned, "--reason", "noisy [xid]").returncode == 0

    # A second copy, which loses its server for a while.
    copy = cluster.spawn(token, log := server.folder / "rescue.log", "rescue", "--json")
    cleanup.callback(lambda: (copy.terminate(), copy.wait()))
    until(log.read_text)
    server.stop()
    until(lambda: "trouble" in log.read_text())
    server.start()
    until(lambda: log.read_text().count("watching 12 GPUs") == 2, 30)
    time.sleep(10)  # for the clients to find it too

    slots.sandbox.machine.xid(slots.sandbox.machine.uuids.index(dead), 79)
    plain.sandbox.machine.xid(plain.sandbox.machine.uuids.index(its), 79)
    job = victim["JobID"]
    (new,) = until(
        lambda: [one for one in running(cluster, job).values() if one["ID"] != victim["ID"]], 30
    )
    assert gpu_of(cluster, new) != dead
    others = [stubborn, *neighbours]
    holds(lambda: all(list(running(cluster, one["JobID"])) == [one["ID"]] for one in others), 7)
    assert len(server.allocations(job)) == 2
    assert all(len(server.allocations(one["JobID"])) == 1 for one in others)

    said = server.output(rescuer, "main").splitlines()
    assert said[0].endswith(" watching 12 GPUs")
    said += (json.loads(line)["message"] for line in log.read_text().splitlines())
    moves = [line for line in said if "moved " in line]
    assert len(moves) in (1, 2)
    assert all(word in line for line in moves for word in (job, dead, "Xid 79"))
    assert sum("its job opts out" in line for line in said) == 2


def test_a_dry_run_moves_nothing_and_once_moves_a_batch_job(gpu_agent):
    agent = gpu_agent("dual-socket-8", dev=False)
    may_move = jobs.shell_job(STAY).replace("reschedule { attempts = 0 }", "")
    movable, fixed = jobs.start(agent, may_move), jobs.start(agent, jobs.shell_job(STAY))
    machine, variables = agent.sandbox.machine, {"NOMAD_ADDR": agent.address}
    for (uuid,) in (jobs.device_ids(agent, one) for one in (movable, fixed)):
        machine.xid(machine.uuids.index(uuid), 79)
    agent.wait_for(lambda: sum(map(bool, jobs.health(agent).values())) == 2, "the faults")

    def rescue(*flags):
        done = cli("rescue", "--once", "--json", *flags, sandbox=agent.sandbox, env=variables)
        events = map(json.loads, done.stdout.splitlines()[1:])
        return done.returncode, {e["event"]: e.get("holder", {}).get("alloc_id") for e in events}

    assert rescue("--max-failed=1") == (1, {"standing-still": None})
    assert rescue("--dry-run") == (0, {"would-move": movable["ID"], "left": fixed["ID"]})
    assert len(agent.allocations(movable["JobID"])) == 1
    assert rescue() == (0, {"moved": movable["ID"], "left": fixed["ID"]})
    assert rescue() == (0, {"left": fixed["ID"]})
    agent.wait_for(lambda: len(agent.allocations(movable["JobID"])) == 2, "its replacement")


def test_a_cordon_spares_the_allocation_that_has_the_gpu(gpu_agent):
    agent = gpu_agent("rtx2080", {"replicas": 2}, dev=False)
    (uuid,) = agent.sandbox.machine.uuids
    waits = jobs.other_task("prestart", jobs.waiting_for(gate := agent.folder / "gate"))
    first = jobs.start(agent, jobs.shell_job(STAY, group=waits))
    assert first["ID"][:8] in order(agent, "cordon", uuid, "--reason", "to be cleaned").stdout
    late = agent.submit(jobs.shell_job("true"))  # before the servers know
    gate.touch()
    assert agent.wait_for(lambda: agent.output(first, "main"), "its GPU").strip() == uuid
    assert "to be cleaned" in jobs.failure(agent, late)
