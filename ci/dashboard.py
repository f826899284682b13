"""Prints the Grafana dashboard. `make dashboard` writes it to examples/dashboard.json."""

from grafana_foundation_sdk.builders import bargauge, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DataSourceRef, DataTransformerConfig
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")
DEVICE = "on (instance, uuid)"
JOB = "by (namespace, job_id)"
# Where a holder's part of the GPU's memory is unknown, the device's holders have equal parts.
EQUAL_PARTS = f"nomad_gpu_held / {DEVICE} group_left count by (instance, uuid) (nomad_gpu_held)"
HELD = f"(nomad_gpu_held_ratio or {EQUAL_PARTS})"
SERVES_SHARES = "nomad_gpu_serves_shares == 1"
TAKEN = f"(nomad_gpu_held or {SERVES_SHARES})"
BUSY = "nomad_gpu_utilization_ratio"


def query(expression: str, legend: str = "") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).legend_format(legend)


def number(title: str, expression: str, total: str = "count") -> stat.Panel:
    target = query(f"{total}({expression}) or vector(0)").instant()
    return stat.Panel().title(title).datasource(SOURCE).span(4).height(4).with_target(target)


def graph(title: str, expression: str, legend: str, unit: str) -> timeseries.Panel:
    panel = timeseries.Panel().title(title).datasource(SOURCE).span(12).height(8)
    return panel.unit(unit).min(0).with_target(query(expression, legend))


def listing(title: str, expression: str) -> table.Panel:
    labels_only = {"excludeByName": {"Time": True, "Value": True}}
    return (
        table.Panel()
        .title(title)
        .datasource(SOURCE)
        .span(12)
        .height(8)
        .with_target(query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(DataTransformerConfig(id_val="organize", options=labels_only))
    )


def gpu_hours() -> bargauge.Panel:
    hours = f"sum by (namespace) (sum_over_time({HELD}[$__range:1m])) / 60"
    panel = bargauge.Panel().title("GPU-hours by namespace").datasource(SOURCE).span(12).height(8)
    return panel.decimals(1).min(0).with_target(query(hours, "{{namespace}}").instant())


def build() -> dashboard.Dashboard:
    job, sound = "{{namespace}}/{{job_id}}", "(nomad_gpu_healthy == 1)"
    memory = "on (instance, uuid, alloc_id) group_left nomad_gpu_allocation_memory_bytes"
    idle = (
        f"nomad_gpu_held and nomad_gpu_held offset 30m and {DEVICE} max_over_time({BUSY}[30m]) == 0"
    )
    return (
        dashboard.Dashboard("GPUs under Nomad")
        .uid("nomad-gpu")
        .refresh("1m")
        .time("now-24h", "now")
        .with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
        .with_row(dashboard.Row("Fleet"))
        .with_panel(number("GPUs and MIG devices", "nomad_gpu_healthy"))
        .with_panel(number("Free", f"{sound} unless {DEVICE} {TAKEN}"))
        .with_panel(number("Held", f"{sound} and {DEVICE} {TAKEN}"))
        .with_panel(number("Out", "nomad_gpu_healthy == 0"))
        .with_panel(number("Serving shares", SERVES_SHARES))
        .with_panel(number("Tasks that wait on a node", "nomad_gpu_waiting_tasks", "sum"))
        .with_panel(graph("Use by model", f"avg by (model) ({BUSY})", "{{model}}", "percentunit"))
        .with_panel(
            graph(
                "Hottest GPU",
                "max by (instance) (nomad_gpu_temperature_celsius)",
                "{{instance}}",
                "celsius",
            )
        )
        .with_row(dashboard.Row("Health"))
        .with_panel(listing("Out", "max by (instance, uuid, reason) (nomad_gpu_unhealthy_info)"))
        .with_panel(listing("Degraded", "max by (instance, uuid, code) (nomad_gpu_degraded_info)"))
        .with_row(dashboard.Row("Jobs"))
        .with_panel(
            graph(
                "Use of a job's GPUs",
                f"avg {JOB} (nomad_gpu_held * {DEVICE} group_left {BUSY})",
                job,
                "percentunit",
            )
        )
        .with_panel(
            graph(
                "Memory by job",
                f"sum {JOB} (nomad_gpu_held * {memory})",
                job,
                "bytes",
            )
        )
        .with_panel(
            listing(
                "Reserved, but idle for 30 minutes",
                f"max by (namespace, job_id, instance, uuid) ({idle})",
            )
        )
        .with_panel(gpu_hours())
    )


if __name__ == "__main__":
    print(JSONEncoder(sort_keys=True, indent=2).encode(build().build()))
