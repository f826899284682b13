"""What `status` and `why` say of waiting jobs, on made-up nodes under a real scheduler."""

import json
import re
import socket
from datetime import datetime

import pytest

from nomad_gpu.cluster import reports
from nomad_gpu.errors import NotFoundError
from tests.support import jobs
from tests.support import made_up_nodes as made
from tests.support.made_up_nodes import block, constraint, device_group, group, task
from tests.support.processes import cli


def why(server, name, namespace="default"):
    ((_, explanation),) = server.inside(
        reports.job_report, server.client, namespace, name
    ).explanations
    return explanation.cause, ". ".join(explanation.statements), explanation.remedy


def waiting(server):
    report = server.inside(reports.cluster_report, server.client, with_stats=False)
    assert report.warnings == []
    return [(each.job_id, each.allocations) for each in report.waiting]


def test_the_words_for_each_shortage_and_mistake(new_server):
    server = new_server()
    busy, idle = (
        server.register(made.node(name, device_group("A100", 1))) for name in ("busy", "idle")
    )
    server.run(made.only_on(busy, made.job("innocent", group(task(block())))))

    def ask(*arguments, **options):
        server.run(made.job("asked", group(*arguments, **options)))
        answer = why(server, "asked")
        server.stop_job("asked", "?purge=true")
        server.report(server.live("asked"), "complete")
        return answer

    assert ask(task(block(), MemoryMB=90000)) == (
        "not-the-gpus",
        "on busy, idle, it needs 90000 MB of RAM, and the most that a node has for tasks is 15000",
        "ask for at most 15000 MB of RAM in the group",
    )
    assert ask(task(block(constraints=[constraint("memory", ">=", "2 GiB")]))) == (
        "constraint-never-holds",
        (
            "`memory >= 2 GiB` can never hold: both of its sides are plain text; "
            "the nearest attribute is ${device.attr.memory}"
        ),
        (
            'change `memory >= 2 GiB` to attribute = "${device.attr.memory}", operator = ">=" '
            'and value = "2 GiB"'
        ),
    )
    misplaced = constraint("${device.attr.memory}", ">=", "2 GiB")
    cause, _, remedy = ask(task(block()) | {"Constraints": [misplaced]})
    assert cause == "constraint-never-holds"
    assert remedy == "move `${device.attr.memory} >= 2 GiB` into the device block"

    server.api(f"node/{busy['ID']}/drain", "POST", {"DrainSpec": {"Deadline": 0}})
    cause, what, remedy = ask(
        task(block()), Constraints=[constraint("${node.unique.name}", "=", "busy")]
    )
    assert (cause, what.split(". ")[0]) == ("nodes-unavailable", "busy is draining")
    assert remedy.startswith("(1) end the drain of busy")
    server.remove(busy["ID"])
    server.stop_job("innocent", "?purge=true")

    idle["NodeResources"]["Devices"] = [device_group("A100", 2)]
    server.register(idle)
    assert ask(task(block()), Count=2, Constraints=[constraint("", "distinct_hosts", "true")]) == (
        "not-the-gpus",
        (
            "1 of 2 is placed and holds GPUs. "
            "on idle, the job has an allocation already, and distinct_hosts allows no second"
        ),
        "remove the constraint `distinct_hosts true`",
    )

    idle["NodeResources"]["Devices"] = [
        device_group(f"A100 {n}", 47, kind="gpu-memory") for n in (0, 1)
    ]
    server.register(idle)
    _, what, remedy = ask(task(block()))
    assert "2 free GPUs are offered only by the GiB" in what
    assert 'write "nvidia/gpu-memory" for "nvidia/gpu"; (2) set count = 47, which is GiB' in remedy
    cause, what, remedy = ask(task(block("nvidia/gpu-memory", 60)))
    assert (cause, "count is GiB of one GPU" in what, "count = 47" in remedy) == (
        "too-many",
        True,
        True,
    )
    text = cli("status", sandbox=server.sandbox, env={"NOMAD_ADDR": server.address}).stdout
    assert "offered only by the GiB: 2, of which 2 free" in text
    assert "count is GiB" in text


def test_a_job_is_found_as_status_prints_it_and_while_it_is_queued(new_server):
    server = new_server()
    server.register(made.node("only", device_group("A100", 2)))
    server.api("namespace/nlp", "POST", {"Name": "nlp"})
    # This leaves a job as Nomad 2.1's batch queue does: with an evaluation that stays pending.
    server.api("operator/scheduler/configuration", "POST", {"PauseEvalBroker": True})
    for job_id, gpus, count in (("four", 4, 1), ("a/b", 1, 2)):
        job = made.job(job_id, group(task(block(count=gpus)), Count=count), Namespace="nlp")
        server.api("jobs", "POST", {"Job": job})
    assert waiting(server) == [("four", 1), ("a/b", 2)]
    assert why(server, "nlp/four")[0] == "too-many"
    assert why(server, "nlp/a/b")[0] == why(server, "a/b", "nlp")[0] == "queued"
    with pytest.raises(NotFoundError, match='"five" in namespace "nlp"'):
        why(server, "nlp/five")


def test_status_says_who_holds_and_who_has_waited_longest(new_server):
    server = new_server()
    gpus = device_group("A100", 3), device_group("A100 0", 39, kind="gpu-memory")
    server.register(made.node("only", *gpus))
    server.api("namespace/nlp", "POST", {"Name": "nlp"})
    server.run(made.job("sweep", group(task(block()), Count=5), Priority=30))
    share = task(block("nvidia/gpu-memory", 30))
    server.run(made.job("chat", group(share, Count=2), Namespace="nlp", Priority=70))
    server.run(made.job("big", group(task(block(count=2)), Count=2)))

    def status(*flags):
        return cli("status", *flags, sandbox=server.sandbox, env={"NOMAD_ADDR": server.address})

    before = server.inside(reports.cluster_report, server.client, with_stats=False).waiting
    # This replaces its blocked evaluation, as any change to a node that it runs on does.
    server.finish(server.api("job/sweep/evaluate", "POST", {"JobID": "sweep"})["EvalID"])
    report = json.loads(status("--by", "namespace", "--verbose", "--json").stdout)
    waits = [(each["job_id"], each["priority"]) for each in report["waiting"]]
    assert waits == [("sweep", 30), ("chat", 70), ("big", 50)]
    assert datetime.fromisoformat(report["waiting"][0]["since"]) == before[0].since
    nothing = {"gpus": 0, "mig_devices": 0, "replicas": 0, "gib": 0}
    assert report["namespaces"] == [
        nothing
        | {"namespace": "default", "gpus": 3, "waiting_allocations": 4}
        | {"waiting_for": {"nvidia/gpu": 6}, "waiting_since": report["waiting"][0]["since"]},
        nothing
        | {"namespace": "nlp", "gib": 30, "waiting_allocations": 1}
        | {
            "waiting_for": {"nvidia/gpu-memory": 30},
            "waiting_since": report["waiting"][1]["since"],
        },
    ]
    placed = {each["ID"]: each["CreateTime"] / 1e9 for each in server.live("sweep")}
    for (holder,) in (gpu["holders"] for gpu in report["gpus"][:3]):
        since = datetime.fromisoformat(holder["since"]).timestamp()
        assert since == pytest.approx(placed[holder["alloc_id"]], abs=0.001)

    text = status("--by", "namespace", "--verbose").stdout
    assert re.search(r"^nlp +0 +0 +0 +30 +\d+[sm] +30 x nvidia/gpu-memory$", text, re.MULTILINE)
    assert re.search(r"^default/sweep +main +\d+[sm] +30 +2 +1 x nvidia/gpu$", text, re.MULTILINE)
    assert re.search(r"nlp/chat \(\w{8}, \d+[sm]\)", text)

    # Once it has had all that it asked for, its next wait is a new one.
    for count in (3, 4):
        scale = {"Target": {"Group": "main"}, "Count": count}
        server.finish(server.api("job/sweep/scale", "POST", scale)["EvalID"])
    assert waiting(server) == [("chat", 1), ("big", 2), ("sweep", 1)]


def test_every_waiting_job_is_listed_when_nomad_has_few_connections_left(new_server, cleanup):
    server = new_server()
    for number in range(30):
        server.run(made.job(f"job-{number}", group(task(block()))))
    for _ in range(95):  # of the 100 that Nomad allows one address
        address = "127.0.0.1", server.port
        cleanup.enter_context(server.inside(socket.create_connection, address))
    assert len(waiting(server)) == 30


def test_no_name_or_value_hides_a_job(new_server):
    server = new_server()
    server.register(made.node("only", device_group("A100", 1)))
    # Nomad's API has paths that end in these words. That of "default/deployment" has an ID too.
    server.run(made.job("default", group(task(), Update={"MaxParallel": 1}), Type="service"))
    names = ["deployment", "evaluate", "summary", "team/evaluate", "team/scale"]
    for name in names:
        server.run(made.job(name, group(task(block(count=2)))))
    hcl = jobs.shell_job("true", 'device "nvidia/gpu" { count = 2 }').replace("dc1", "east")
    jobs.wait_until_blocked(server, deep := jobs.submit_deep(server, hcl))
    assert waiting(server) == [(name, 1) for name in (*names, deep)]
    assert {why(server, f"default/{name}")[0] for name in (*names, deep)} == {"too-many"}
    with pytest.raises(NotFoundError):
        why(server, "default/plan")


def test_no_other_job_is_blamed_for_what_a_node_lacks(new_server):
    server = new_server()
    kept = {"Networks": {"ReservedHostPorts": "22,8000-8100"}}
    server.register(only := made.node("only", device_group("A100", 1), ReservedResources=kept))
    server.run(made.job("innocent", group(task(block()))))

    def ask(**options):
        server.run(made.job("asked", group(task(block()), **options)))
        return why(server, "asked")

    cause, what, remedy = ask(Networks=[{"ReservedPorts": [{"Label": "http", "Value": 8080}]}])
    assert (cause, what) == ("not-the-gpus", "on only, the node keeps port 8080 for itself")
    assert remedy.startswith("(1) use another static port than 8080")

    networks = [{"DynamicPorts": [{"Label": "nccl", "HostNetwork": "fabric"}]}]
    cause, _, remedy = ask(Networks=networks)
    assert cause == "not-the-gpus"
    assert remedy.startswith('(1) set up the host network "fabric" on only')
    assert remedy.endswith("`nomad job eval -namespace default asked`")
    only["NodeResources"]["NodeNetworks"][0]["Addresses"].append(
        {"Family": "ipv4", "Alias": "fabric", "Address": "127.0.0.2"}
    )
    server.register(only)
    assert ask(Networks=networks)[0] == "busy"

    modes = {"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}
    _, what, _ = ask(Volumes={"data": {"Type": "csi", "Source": "absent"} | modes})
    assert "it uses a CSI volume, which may also stop it" in what
    assert "missing CSI Volume absent" in what


def test_a_periodic_job_with_no_waiting_child_is_not_said_to_wait(new_server):
    server = new_server()
    only = server.register(made.node("only", device_group("A100", 1)))
    server.api(f"node/{only['ID']}/eligibility", "POST", {"Eligibility": "ineligible"})
    yearly = {"Spec": "0 0 1 7 *", "SpecType": "cron", "Enabled": True}
    server.api("jobs", "POST", {"Job": made.job("parent", group(task(block())), Periodic=yearly)})
    _, what, remedy = why(server, "parent")
    assert what.startswith("none of its children waits")
    assert "job eval" not in remedy  # which Nomad refuses for such a job
