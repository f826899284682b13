"""The examples for Prometheus and Grafana, on real scrapes."""

import json
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest

from tests.support import jobs, metrics
from tests.support.prerequisites import need_command
from tests.support.processes import cli
from tests.support.tenants import Tenants, share
from tests.support.waiting import until


@pytest.fixture
def node(new_agent):
    """It has a card in slices, and one in units. A job holds two slices, and another has units."""
    agent = new_agent("a100-mig", dev=False)
    node, address = Tenants(agent, gpu=1), metrics.free_address(agent.sandbox)
    node.address, node.scrape = address, lambda: metrics.fetch(agent.sandbox, address)
    agent.add_plugin(
        {"metrics_address": address, "memory_gpu_ids": agent.sandbox.machine.uuids[1:]}
    )
    agent.start()
    jobs.start(
        agent, jobs.shell_job("exec sleep 600", 'device "nvidia/gpu" { count = 2 }'), "train"
    )
    _, node.process = node.start(
        lambda command: agent.submit(jobs.shell_job(f"exec {command}", share(1)), "chat")
    )
    node.use(node.process, 512)
    until(lambda: metrics.samples(node.scrape(), "allocation_memory_bytes"))
    return node


def check_alerts(folder, rules, scrape, expected, *, values="+0x20"):
    """After 15 minutes of this scrape, these alerts fire and no others."""
    series = []
    for name, read in (line.rsplit(" ", 1) for line in scrape.splitlines() if line[0] != "#"):
        metric, _, labels = name.partition("{")
        value = (
            "600" if metric.endswith("timestamp_seconds") else read
        )  # promtool's clock is its own
        series.append(
            {"series": f'{metric}{{instance="gpu-1",{labels or "}"}', "values": value + values}
        )
    names = [line.split()[-1] for line in rules.read_text().splitlines() if "- alert:" in line]
    assert expected.keys() <= set(names)
    cases = [{"eval_time": "15m", "alertname": name, "exp_alerts": []} for name in names]
    for case in (case for case in cases if case["alertname"] in expected):
        labels, summary = expected[case["alertname"]]
        case["exp_alerts"] = [{"exp_labels": labels, "exp_annotations": {"summary": summary}}]
    test = {"interval": "1m", "input_series": series, "alert_rule_test": cases}
    (folder / "test.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": [test]}))
    subprocess.run([need_command("promtool"), "test", "rules", folder / "test.yml"], check=True)


def test_one_cause_gives_one_alert_which_names_the_job(node, repository, tmp_path):
    machine, rules = node.agent.sandbox.machine, repository / "examples/alerts.yml"
    card, critical = machine.uuids[0], {"instance": "gpu-1", "severity": "critical"}

    def check(sign, expected, **options):
        scrape = until(lambda: sign in (text := node.scrape()) and text)
        check_alerts(tmp_path, rules, scrape, expected, **options)

    def order(*arguments):
        assert cli(*arguments, "--state-dir", node.agent.state_dir).returncode == 0

    check("held", {})
    gone = "gpu-1 gives no GPU metrics, so its faults go unseen."
    check("held", {"GpuExporterDown": (critical, gone)}, values="+0x4 stale")
    order("cordon", card, "--reason", "dust")
    check("cordoned", {})
    order("uncordon", card)

    machine.set(0, ecc_uncorrected=1, remap_pending=True)
    summary = "gpu-1 has GPUs that serve with a fault; see nomad-gpu list. It hits default/train."
    check("remap-pending", {"GpuDegraded": (critical | {"severity": "warning"}, summary)})
    machine.xid(0, 48)
    reason = until(lambda: metrics.samples(node.scrape(), "unhealthy_info"))[0].labels["reason"]
    summary = f"{card} takes no new work: {reason}. It hits default/train."
    check("Xid 48", {"GpuUnhealthy": (critical | {"gpu_uuid": card}, summary)})

    node.use(node.process, 2048)
    until(lambda: node.overruns)
    order("release")
    whose = {"namespace": "default", "job_id": "chat", "severity": "warning"}
    overrun = {"GpuMemoryOverrun": (whose, "default/chat took more GPU memory than it reserved.")}
    until(lambda: len(metrics.samples(node.scrape(), "held")) == 2)
    check('mode="released"', overrun)
    with machine.edit() as spec:
        spec.library_version = "590.48.01"
    cli("resume", "--state-dir", node.agent.state_dir)
    summary = "gpu-1 cannot use its GPUs; run nomad-gpu doctor. It hits default/train."
    check('mode="unavailable"', overrun | {"GpuDriverUnavailable": (critical, summary)})


def test_every_query_of_the_dashboard_has_an_answer(node, repository, cleanup, tmp_path):
    sandbox, examples = node.agent.sandbox, repository / "examples"
    sandbox.machine.set(1, remap_pending=True)
    sandbox.machine.xid(0, 95, gpu_instance=2)
    until(
        lambda: all(
            metrics.samples(node.scrape(), f"{one}_info") for one in ("degraded", "unhealthy")
        )
    )
    config = (
        (examples / "prometheus.yml")
        .read_text()
        .replace("alerts.yml", str(examples / "alerts.yml"))
    )
    config = config.replace('"gpu-1:9445", "gpu-2:9445"', f'"{node.address}"').replace("15s", "1s")
    (tmp_path / "config.yml").write_text(config)
    address = metrics.free_address(sandbox)
    flags = [f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"]
    command = [need_command("prometheus"), *flags, f"--web.listen-address={address}"]
    prometheus = sandbox.run(subprocess.Popen, command)
    cleanup.callback(lambda: (prometheus.terminate(), prometheus.wait()))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(expression):
        """A minute ahead, so that a step of the GPU-hours has come."""
        query = urllib.parse.urlencode(
            {"query": expression.replace("$__range", "1h"), "time": time.time() + 60}
        )
        with sandbox.run(opener.open, f"http://{address}/api/v1/query?{query}") as response:
            found = json.load(response)["data"]["result"]
        return {one["metric"].get("job_id"): float(one["value"][1]) for one in found}

    def is_up():
        with suppress(OSError):
            return ask("up == 1")

    until(is_up, 60)
    panels = [
        one
        for one in json.loads((examples / "dashboard.json").read_text())["panels"]
        if "targets" in one
    ]
    answers = {(one["type"], one["title"]): ask(one["targets"][0]["expr"]) for one in panels}
    assert len(answers) == 12
    idle = "table", "Reserved, but idle for 30 minutes"
    assert not answers[idle]  # nothing has been held for so long
    (query,) = (one["targets"][0]["expr"] for one in panels if one["title"] == idle[1])
    answers[idle] = ask(query.replace("offset 30m", "offset 30s"))
    assert all(answers.values()), answers
    counts = [answers["stat", title][None] for title in ("GPUs and slices", "Free", "Held", "Out")]
    assert counts == [5, 1, 3, 1]
    assert answers[idle] == {"chat": 1}
    assert answers["timeseries", "Memory by job"] == {"chat": 2**29}
    assert answers["bargauge", "GPU-hours by namespace"][None] in (3 / 60, 6 / 60)


def test_the_dashboard_is_what_its_script_makes(repository):
    made = subprocess.check_output(
        [sys.executable, "-m", "ci.dashboard"], cwd=repository, text=True
    )
    assert made == (repository / "examples/dashboard.json").read_text()
