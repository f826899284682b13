"""`status`, `why` and `rescue` on nodes with `memory_on_demand`, under a real scheduler."""

import json
import signal

import pytest

from nomad_gpu.cluster import reports, rescue, rescue_waiting, spare, status
from nomad_gpu.cluster.rescue import RescueOptions, Rescuer
from tests.support import jobs
from tests.support import made_up_nodes as made
from tests.support.gpu_tasks import gpu_memory
from tests.support.made_up_nodes import block, constraint, group, task
from tests.support.made_up_pool import GIB, MODEL, PoolNode, without_pool
from tests.support.marks import extended
from tests.support.processes import cli

WITH_AND_WITHOUT_SLOTS = pytest.mark.parametrize("slots", [False, extended(True)])


def share(gib, *constraints):
    return block("nvidia/gpu-memory", gib, constraints)


@pytest.fixture
def server(new_server, monkeypatch):
    monkeypatch.setattr(rescue, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(spare, "_RECHECK_SECONDS", 0)
    return new_server()


def report(server):
    return server.inside(reports.cluster_report, server.client, with_stats=False)


def why(server, job_id):
    job_report = server.inside(reports.job_report, server.client, "default", job_id)
    ((_, explanation),) = job_report.explanations
    return explanation.cause, ". ".join(explanation.statements), explanation.remedy


def ask(server, *blocks, count=1):
    """What `why` says of a job that the scheduler cannot place all of. The job is then removed."""
    assert len(server.run(made.job("asked", group(task(*blocks), Count=count)))) < count
    answer = why(server, "asked")
    end(server, "asked")
    return answer


def end(server, job_id):
    server.stop_job(job_id, "?purge=true")
    server.report(server.live(job_id), "complete")


def rescue_once(server, *, max_failed=16, dry_run=False):
    """Gives its success, its first line, and each later event's kind and job."""
    events = []

    def end_what_is_stopped(event):
        events.append(event)
        server.soon(lambda: not server.api("evaluations?status=pending"), "the scheduler")
        for each in (each for each in server.live() if each["DesiredStatus"] == "stop"):
            update = {"ID": each["ID"], "NodeID": each["NodeID"], "ClientStatus": "complete"}
            secret = server.nodes[each["NodeID"]]["SecretID"]
            server.call("Node.UpdateAlloc", Alloc=[update], AuthToken=secret)

    rescuer = Rescuer(server.client, RescueOptions(100, max_failed, dry_run), end_what_is_stopped)
    succeeded = server.inside(rescuer.run_once)
    outcomes = sorted((event.kind, event.holder and event.holder.job_id) for event in events[1:])
    return succeeded, events[0].message, outcomes


@WITH_AND_WITHOUT_SLOTS
def test_status_counts_each_gpu_once_and_rescue_moves_only_a_failed_gpus_shares(server, slots):
    node = PoolNode(server, "only", 5, slots=slots)
    for job_id, gib, gpu in (("a", 10, 0), ("b", 25, 0), ("c", 30, 1)):
        node.run(job_id, share(gib), gpu, Type="service")
    node.returning.add(2)
    node.relist()
    node.run("whole", block())
    gpus = report(server).gpus
    assert [(gpu.state, gpu.ids_held, gpu.id_count, gpu.gib_free) for gpu in gpus[:3]] == [
        ("held", 35, GIB, 4),
        ("held", 30, GIB, 9),
        ("held", 0, 1, 0),
    ]
    assert [[holder.job_id for holder in gpu.holders] for gpu in gpus[:2]] == [["a", "b"], ["c"]]
    variables = {"NOMAD_ADDR": server.address}
    text = cli("status", "-v", "--by", "namespace", sandbox=server.sandbox, env=variables).stdout
    assert text.startswith(
        "GPUs: 5, of which 1 free, 4 held and 0 out\n"
        "Serving shares now: 3, with 65 GiB held and 13 GiB free\n"
    )
    assert ["default", "1", "0", "0", "65", "-", "-"] in map(str.split, text.splitlines())
    assert ("held 35/39 GiB" in text, "held for shares" in text) == (True, True)

    node.run("last", block())  # so that the spare is unhealthy too
    node.faults[1] = "cordoned"
    node.relist()
    assert rescue_once(server) == (True, "watching 5 GPUs", [])
    node.faults[0] = "xid"
    node.relist()
    counts = status.counts(report(server).gpus)
    assert (counts.whole_gpus.out, counts.shares.gib_free) == (2, 0)
    # With its whole ID and all its shares, the GPU counts as one.
    assert rescue_once(server, max_failed=1)[2] == [("moved", "a"), ("moved", "b")]


@WITH_AND_WITHOUT_SLOTS
def test_why_names_the_jobs_that_keep_gpus_in_the_other_form(server, slots):
    node = PoolNode(server, "only", 2, slots=slots)
    node.run("a", share(10), 0)
    node.run("b", share(25), 0)
    node.run("whole", block())

    cause, what, remedy = ask(server, share(12))
    assert (cause, remedy) == ("busy", "wait for default/a to end, or stop it")
    assert "more than 4 free; in use by default/a, default/b, default/whole" in what
    assert "no GPU that suits it is idle on only" in what
    assert ask(server, share(GIB))[2] == "wait for default/whole to end, or stop it"
    assert ask(server, share(GIB + 1))[0] == "too-many"
    assert ask(server, block(f"nvidia/gpu-memory/{MODEL}", 2))[2].startswith(
        'write "nvidia/gpu-memory" for'
    )
    assert ask(server, block(count=2), share(5))[0] == "not-together"

    cause, what, remedy = ask(server, block(count=2))
    assert (cause, remedy.count("to end, or stop it")) == ("busy", 3)
    assert "1 GPU serves shares now, on only" in what
    assert "memory_on_demand" not in what

    end(server, "whole")  # the spare is not healthy yet
    cause, what, _ = ask(server, share(12))
    assert (cause, "there is room on only, but it is not offered yet" in what) == ("busy", True)
    node.faults[0] = node.faults[1] = "xid"
    node.relist()
    cause, _, remedy = ask(server, share(12))
    assert (cause, remedy.count("back in service")) == ("unhealthy", 1)
    assert node.uuids[1] in remedy


def test_why_names_the_setting_only_if_it_would_help(server):
    def help_with(*blocks):
        said = ask(server, *blocks)[1].split(". ")
        return next((each.partition(" with ")[0] for each in said if "on_demand" in each), None)

    server.register(made.node("other-plugin", made.device_group("L4", 1)))
    server.run(made.job("on-l4", group(task(block()))))
    assert help_with(share(10)) is None
    server.register(without_pool("whole", 1))
    assert help_with(share(GIB)) == "it would fit on whole"
    assert help_with(share(GIB + 1)) is None
    assert help_with(share(10, constraint("${device.attr.model}", "=", "L4"))) is None
    assert help_with(block(count=2)) is None
    assert help_with(block(), share(10)) is None
    server.run(made.job("on-a100", group(task(block()))))
    assert help_with(share(10)) == "it would have its turn on whole"

    server.register(without_pool("split", 1, by_the_gib=1))
    assert help_with(block(count=2)) == "it would fit on split"
    assert help_with(block(count=3)) is None
    server.run(made.job("big-share", group(task(share(30)))))
    assert help_with(block(count=2)) is None
    assert help_with(share(10)) == "it would fit on split"
    server.run(made.job("last", group(task(block()))))
    assert help_with(share(10)) is None


def lose_a_race(node, job_id="late", **more):
    """A whole job and a share are placed before the servers learn of either."""
    node.run(f"before-{job_id}", block(), relist=False)
    return node.run(job_id, share(10), **more)


def test_a_task_that_waits_on_its_node_is_shown_as_that(server):
    node = PoolNode(server, "full", 1)
    late = lose_a_race(node, Priority=60)["ID"][:8]
    variables = {"NOMAD_ADDR": server.address}
    arguments = "status", "--json", "--by", "namespace"
    shown = json.loads(cli(*arguments, sandbox=server.sandbox, env=variables).stdout)
    ((waiting,), (use,)) = shown["waiting"], shown["namespaces"]
    assert (waiting["job_id"], waiting["node"], waiting["priority"]) == ("late", "full", 60)
    assert (use["gpus"], use["gib"], use["waiting_for"]) == (1, 0, {"nvidia/gpu-memory": 10})

    cause, what, remedy = why(server, "late")
    assert (cause, remedy) == ("waiting-for-gpu", "wait for default/before-late to end, or stop it")
    assert what.startswith(f"allocation {late} is placed on full, and waits there for a GPU")
    server.run(made.job("next", group(task(block()))))
    warnings = server.inside(reports.job_report, server.client, "default", "next").warnings
    assert warnings == ["other jobs wait too, and may get the room first: default/late"]
    end(server, "next")
    PoolNode(server, "idle", 1)
    _, what, remedy = why(server, "late")
    assert what.endswith("there is room for it on idle")
    assert f"`nomad alloc stop -namespace default {late}`" in remedy
    end(server, "before-late")
    assert "it should start within 30 s" in why(server, "late")[1]


@pytest.mark.extended
def test_a_whole_job_that_was_placed_on_a_gpu_with_shares_waits_too(server):
    node = PoolNode(server, "only", 1)
    node.run("share", share(10), 0, relist=False)
    server.run(made.job("whole", group(task(block()))))
    node.relist()
    assert [(each.job_id, each.node) for each in report(server).waiting] == [("whole", "only")]
    assert why(server, "whole")[::2] == (
        "waiting-for-gpu",
        "wait for default/share to end, or stop it",
    )


def test_rescue_moves_a_waiting_task_only_to_sure_room(server, monkeypatch):
    full = PoolNode(server, "full", 1)
    lose_a_race(full)
    other = PoolNode(server, "other", 2)
    assert rescue_once(server)[::2] == (True, [])  # it has only just been placed
    monkeypatch.setattr(rescue_waiting, "MIN_AGE_SECONDS", 0)
    other.run("big", share(35), 0)
    other.run("whole", block(), relist=False)  # its spare is still healthy
    assert rescue_once(server)[::2] == (True, [])

    end(server, "big")
    other.run("small", share(2), 0)  # this makes it the node that the scheduler prefers
    assert rescue_once(server, dry_run=True)[::2] == (True, [("would-move", "late")])
    assert len(server.allocations("late")) == 1
    assert rescue_once(server)[::2] == (True, [("moved", "late")])
    (replacement,) = server.live("late")
    assert (replacement["NodeName"], replacement["RescheduleTracker"]) == ("other", None)


@pytest.mark.extended
def test_rescue_leaves_a_waiting_task_that_keeps_coming_back(server, monkeypatch):
    monkeypatch.setattr(rescue_waiting, "MIN_AGE_SECONDS", 0)
    full = PoolNode(server, "full", 1)
    lose_a_race(full)
    PoolNode(server, "empty", 1)  # the scheduler prefers the fuller node
    assert rescue_once(server)[2] == [("left", "late")] + [("moved", "late")] * 3


@pytest.mark.extended
def test_under_a_real_agent(new_cluster, repository):
    """Two GPUs: one gets two shares, and the other a whole job that a third share waits for."""
    two_gpus = {"ignored_gpu_ids": ["0000:41:00.0", "0000:61:00.0"]}
    cluster = new_cluster(two_gpus | {"memory_on_demand": True})
    server, (client,), token = cluster.server, cluster.clients, cluster.token
    policy = (repository / "examples/status.policy.hcl").read_text()
    outsider = cluster.token_with("team", policy.replace('"default"', '"team"'))

    def submit(job_id, device):
        hcl = jobs.shell_job("echo $NOMAD_GPU_UUIDS; exec sleep 600", device)
        return server.submit(hcl.replace("reschedule { attempts = 0 }", ""), job_id)

    def shown(used_token):
        gpus = cluster.report(used_token).gpus
        return sorted((gpu.state, gpu.ids_held, gpu.id_count, gpu.gib_free) for gpu in gpus)

    for job_id, gib in (("a", 30), ("b", 10)):
        submit(job_id, gpu_memory(gib))
    uuid = jobs.output(server, jobs.wait_until_running(server, "a")[0])
    jobs.wait_until_running(server, "b")
    expected = [("free", 0, 1, None), ("held", 40, 47, 7)]
    server.wait_for(lambda: shown(token) == shown(outsider) == expected, "true counts")
    jobs.wait_until_blocked(server, submit("pair", 'device "nvidia/gpu" { count = 2 }'))
    assert "1 GPU serves shares now" in cluster.run(token, "why", "pair").stdout
    server.api("job/pair", "DELETE")

    # The servers cannot learn of the first placement while the client is frozen.
    client.process.send_signal(signal.SIGSTOP)
    try:
        for job_id, device in (("late", gpu_memory(20)), ("whole", jobs.ONE_GPU)):
            submit(job_id, device)
            server.wait_for(lambda job_id=job_id: server.allocations(job_id), "its placement")
    finally:
        client.process.send_signal(signal.SIGCONT)
    (waiting,) = server.wait_for(lambda: cluster.report(token).waiting, "the share to wait")
    assert (waiting.job_id, waiting.node) == ("late", client.name)
    (verdict,) = json.loads(cluster.run(token, "why", "late", "--json").stdout)["verdicts"]
    assert verdict["cause"] == "waiting-for-gpu"
    assert "more than 7 free; in use by default/a, default/b, default/whole" in verdict["what"]

    client.sandbox.machine.xid(client.sandbox.machine.uuids.index(uuid), 79)
    server.wait_for(lambda: shown(token) == [("held", 1, 1, None), ("out", 40, 47, 0)], "the fault")
    result = cluster.run(token, "rescue", "--once", "--json", "--max-failed=1")
    watching, *events = map(json.loads, result.stdout.splitlines())
    assert (result.returncode, watching["message"]) == (0, "watching 2 GPUs")
    moves = sorted((each["event"], each["holder"]["job_id"], each["gpu"]) for each in events)
    assert moves == [("moved", "a", uuid), ("moved", "b", uuid)]


@pytest.mark.extended
def test_a_real_waiting_task_is_moved_and_spends_no_attempt(new_cluster):
    one_gpu = {"ignored_gpu_ids": ["0000:21:00.0", "0000:41:00.0", "0000:61:00.0"]}
    cluster = new_cluster(*[one_gpu | {"memory_on_demand": True}] * 2)
    server, (full, idle) = cluster.server, cluster.clients

    def set_eligibility(client, value):
        server.api(f"node/{client.node()['ID']}/eligibility", "POST", {"Eligibility": value})

    set_eligibility(idle, "ineligible")
    share = jobs.shell_job("true", gpu_memory(10)).replace("reschedule { attempts = 0 }", "")
    server.submit(share, "late")
    server.wait_for(lambda: server.allocations("late"), "its placement")
    jobs.start(server, jobs.shell_job("exec sleep 600"))
    server.wait_for(lambda: cluster.report(cluster.token).waiting, "the share to wait")
    set_eligibility(idle, "eligible")

    def rescue():
        cluster.run(cluster.token, "rescue", "--once")
        return jobs.in_state(server, "late", "complete")

    (ended,) = server.wait_for(rescue, "it to be moved", 200)
    assert (ended["NodeName"], ended["RescheduleTracker"]) == (idle.name, None)
    # The scheduler prefers the fuller node, so the first stop put it back where it was.
    assert [each["NodeName"] for each in server.allocations("late")].count(full.name) == 2
