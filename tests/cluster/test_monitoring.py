"""The examples for Prometheus and Grafana, on real scrapes."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import pytest

from tests.support import jobs, metrics
from tests.support.gpu_tasks import GpuTasks, gpu_memory
from tests.support.prerequisites import need_command
from tests.support.processes import cli


@pytest.fixture
def node(new_agent):
    """A node with one GPU in MIG mode and one that is offered by the GiB.

    The job "train" holds two MIG devices. The job "chat" has reserved 1 GiB, and uses half of it.
    """
    agent = new_agent("a100-mig", dev=False, cgroups=True)
    node, address = GpuTasks(agent, gpu=1), metrics.free_address(agent.sandbox)
    node.address, node.scrape = address, lambda: metrics.fetch(agent.sandbox, address)
    node.until = lambda condition: agent.wait_for(condition, "the metrics", 90)
    agent.add_plugin(
        {"metrics_address": address, "memory_gpu_ids": agent.sandbox.machine.uuids[1:]}
    )
    agent.start()
    jobs.start(
        agent, jobs.shell_job("exec sleep 600", 'device "nvidia/gpu-mig" { count = 2 }'), "train"
    )
    _, node.process = node.start(
        lambda command: agent.submit(jobs.shell_job(f"exec {command}", gpu_memory(1)), "chat")
    )
    node.use(node.process, 512)

    def memory_usage():
        return [
            sample.value for sample in metrics.samples(node.scrape(), "allocation_memory_bytes")
        ]

    node.until(lambda: 2**29 in memory_usage())
    return node


def check_alerts(directory, rules, scrape, expected, *, values="+0x20"):
    """Asserts that after 15 minutes of this scrape exactly the `expected` alerts fire.

    `expected` has labels and a summary by alert name. `values` continues each series for promtool.
    """
    series = []
    for name, value in (line.rsplit(" ", 1) for line in scrape.splitlines() if line[0] != "#"):
        metric, _, labels = name.partition("{")
        # promtool's clock starts at 0, so a real timestamp would lie far in its future.
        first = "600" if metric.endswith("timestamp_seconds") else value
        series.append(
            {"series": f'{metric}{{instance="gpu-1",{labels or "}"}', "values": first + values}
        )
    names = [line.split()[-1] for line in rules.read_text().splitlines() if "- alert:" in line]
    assert expected.keys() <= set(names)
    cases = [{"eval_time": "15m", "alertname": name, "exp_alerts": []} for name in names]
    for case in (case for case in cases if case["alertname"] in expected):
        labels, summary = expected[case["alertname"]]
        case["exp_alerts"] = [{"exp_labels": labels, "exp_annotations": {"summary": summary}}]
    test = {"interval": "1m", "input_series": series, "alert_rule_test": cases}
    (directory / "test.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": [test]}))
    subprocess.run([need_command("promtool"), "test", "rules", directory / "test.yml"], check=True)


def test_one_cause_gives_one_alert_which_names_the_job(node, repository, tmp_path):
    machine, rules = node.agent.sandbox.machine, repository / "examples/alerts.yml"
    gpu, critical = machine.uuids[0], {"instance": "gpu-1", "severity": "critical"}

    def check(marker, expected, **options):
        """Waits for a scrape that contains `marker`, and checks the alerts that it gives."""
        scrape = node.until(lambda: marker in (text := node.scrape()) and text)
        check_alerts(tmp_path, rules, scrape, expected, **options)

    def control(*arguments):
        assert cli(*arguments, "--state-dir", node.agent.state_dir).returncode == 0

    check("held", {})
    gone = "gpu-1 gives no GPU metrics, so its faults go unseen."
    check("held", {"GpuExporterDown": (critical, gone)}, values="+0x4 stale")
    control("cordon", gpu, "--reason", "dust")
    check("cordoned", {})
    check_alerts(tmp_path, rules, node.scrape().replace('"cordoned"', '"in-use-outside"'), {})
    control("uncordon", gpu)

    machine.set(0, ecc_uncorrected=1, remap_pending=True)
    summary = "gpu-1 has GPUs that serve with a fault; see nomad-gpu list. It hits default/train."
    check("remap-pending", {"GpuDegraded": (critical | {"severity": "warning"}, summary)})
    machine.xid(0, 48)
    reason = node.until(lambda: metrics.samples(node.scrape(), "unhealthy_info"))[0].labels[
        "reason"
    ]
    summary = f"{gpu} takes no new work: {reason}. It hits default/train."
    check("Xid 48", {"GpuUnhealthy": (critical | {"gpu_uuid": gpu}, summary)})

    node.use(node.process, 2048)
    node.until(lambda: metrics.samples(node.scrape(), "memory_overrun_timestamp_seconds"))
    control("release")
    job_labels = {"namespace": "default", "job_id": "chat", "severity": "warning"}
    overrun = {
        "GpuMemoryOverrun": (job_labels, "default/chat took more GPU memory than it reserved.")
    }
    node.until(lambda: len(metrics.samples(node.scrape(), "held")) == 2)
    check('mode="released"', overrun)
    with machine.edit() as spec:
        spec.library_version = "590.48.01"
    cli("resume", "--state-dir", node.agent.state_dir)
    summary = "gpu-1 cannot use its GPUs; run nomad-gpu doctor. It hits default/train."
    check('mode="unavailable"', overrun | {"GpuDriverUnavailable": (critical, summary)})


class Prometheus:
    """Scrapes one plugin as examples/prometheus.yml says, but every second."""

    def __init__(self, agent, target, examples, cleanup, directory):
        self.agent, self.address = agent, metrics.free_address(agent.sandbox)
        config = (examples / "prometheus.yml").read_text().replace("15s", "1s")
        config = config.replace("alerts.yml", str(examples / "alerts.yml"))
        (directory / "config.yml").write_text(
            config.replace('"gpu-1:9445", "gpu-2:9445"', f'"{target}"')
        )
        flags = [f"--config.file={directory}/config.yml", f"--storage.tsdb.path={directory}/data"]
        command = [need_command("prometheus"), *flags, f"--web.listen-address={self.address}"]
        process = agent.sandbox.run(subprocess.Popen, command)
        cleanup.callback(lambda: (process.terminate(), process.wait()))
        self.http = cleanup.enter_context(httpx.Client(timeout=60, trust_env=False))
        panels = json.loads((examples / "dashboard.json").read_text())["panels"]
        self.queries = {
            (panel["type"], panel["title"]): panel["targets"][0]["expr"]
            for panel in panels
            if "targets" in panel
        }
        agent.wait_for(self._is_up, "the first scrape", 90)

    def ask(self, expression):
        """The values by job ID, as of a minute ahead, so that a step of the GPU-hours has come."""
        query = {"query": expression.replace("$__range", "1h"), "time": time.time() + 60}
        url = f"http://{self.address}/api/v1/query"
        response = self.agent.sandbox.run(self.http.get, url, params=query)
        results = response.raise_for_status().json()["data"]["result"]
        return {result["metric"].get("job_id"): float(result["value"][1]) for result in results}

    def answer(self, expression):
        """Waits for one, since a scrape that timed out leaves every series stale until the next."""
        return self.agent.wait_for(lambda: self.ask(expression), "an answer", 90)

    def numbers(self):
        """Those of the dashboard's first row, from the left."""
        stats = (query for (kind, _), query in self.queries.items() if kind == "stat")
        return [self.answer(query)[None] for query in stats]

    def _is_up(self):
        with suppress(httpx.HTTPError):
            return self.ask("up == 1")


def test_every_query_of_the_dashboard_has_an_answer(node, repository, cleanup, tmp_path):
    sandbox, examples = node.agent.sandbox, repository / "examples"
    sandbox.machine.set(1, remap_pending=True)
    sandbox.machine.xid(0, 95, gpu_instance=2)
    node.until(
        lambda: all(
            metrics.samples(node.scrape(), f"{state}_info") for state in ("degraded", "unhealthy")
        )
    )
    started = time.time()
    prometheus = Prometheus(node.agent, node.address, examples, cleanup, tmp_path)
    ask, answer, queries = prometheus.ask, prometheus.answer, prometheus.queries
    assert len(queries) == 14
    idle = "table", "Reserved, but idle for 30 minutes"
    assert not ask(queries[idle])  # nothing has been held for so long
    queries[idle] = queries[idle].replace("offset 30m", "offset 30s")
    answers = {panel: answer(expression) for panel, expression in queries.items()}
    assert prometheus.numbers() == [5, 1, 3, 1, 0, 0]
    assert answers[idle] == {"chat": 1}
    assert answers["timeseries", "Memory by job"] == {"chat": 2**29}
    # What is held counts once for every full minute that the query covers.
    held_mib = 1024 + sum(
        device.memory_bytes / 2**20
        for device in jobs.plugin_status(node.agent).devices
        if device.holders and device.uuid != device.gpu_uuid
    )
    most_minutes = 2 + int(time.time() - started) // 60
    hours = [minutes / 60 for minutes in range(1, most_minutes + 1)]
    gpu_hours = "bargauge", "GPU-hours by namespace"
    assert answers[gpu_hours][None] in [pytest.approx(held_mib / 40960 * each) for each in hours]
    # Without their parts of the memory, each of the three devices counts as one.
    without_parts = answer(queries[gpu_hours].replace("held_ratio", "unknown"))[None]
    assert without_parts in [pytest.approx(3 * each) for each in (*hours, hours[-1] + 1 / 60)]


@pytest.mark.extended
def test_a_gpu_that_serves_shares_counts_once_and_raises_no_alert(
    new_agent, repository, cleanup, tmp_path
):
    agent, examples = new_agent("h200", dev=False), repository / "examples"
    address = metrics.free_address(agent.sandbox)
    agent.add_plugin({"metrics_address": address, "memory_on_demand": True})
    agent.start()
    prometheus = Prometheus(agent, address, examples, cleanup, tmp_path)
    agent.wait_for(agent.device_groups, "GPUs")
    job = agent.submit(jobs.shell_job("exec sleep 600", gpu_memory(35)))
    jobs.wait_until_running(agent, job)
    agent.wait_for(lambda: prometheus.numbers() == [1, 0, 1, 0, 1, 0], "the dashboard")
    assert prometheus.answer("nomad_gpu_held_ratio") == {job: pytest.approx(35 * 1024 / 143771)}
    check_alerts(tmp_path, examples / "alerts.yml", metrics.fetch(agent.sandbox, address), {})
    agent.api(f"job/{job}", "DELETE")
    agent.wait_for(lambda: not prometheus.ask("nomad_gpu_held"), "the share to end")
    assert prometheus.numbers() == [1, 0, 1, 0, 1, 0]  # it is not whole again yet
    agent.wait_for(lambda: prometheus.numbers() == [1, 1, 0, 0, 0, 0], "it to be free", 90)


def test_the_dashboard_is_what_its_script_makes(repository):
    generated = subprocess.check_output(
        [sys.executable, "-m", "ci.dashboard"], cwd=repository, text=True
    )
    assert generated == (repository / "examples/dashboard.json").read_text()
