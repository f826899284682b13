"""Show the cluster's GPUs, free, held and out, and the jobs that wait for one.

It reaches Nomad as the nomad command does, by NOMAD_ADDR, NOMAD_TOKEN and the TLS variables. The
token needs to read nodes, and read-job in the namespaces whose jobs are to be shown.
"""

import argparse
import os
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec
from msgspec.structs import astuple

from nomad_gpu.api.nomad import NomadClient
from nomad_gpu.cli import options, output
from nomad_gpu.cluster import reports, status
from nomad_gpu.cluster.namespaces import NamespaceUse, by_namespace
from nomad_gpu.cluster.reports import ClusterReport
from nomad_gpu.cluster.status import ClusterGpu, StateCounts
from nomad_gpu.cluster.waiting import WaitingGroup
from nomad_gpu.gpu import selectors


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verbose", "-v", action="store_true", help="also each GPU's holders, use and reason"
    )
    parser.add_argument(
        "--by",
        choices=["namespace"],
        help="what each namespace holds and waits for, in place of the models and nodes",
    )
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    report = reports.cluster_report(NomadClient(os.environ), with_stats=arguments.verbose)
    namespaces = by_namespace(report.gpus, report.waiting) if arguments.by else None
    if arguments.json:
        document = msgspec.to_builtins(status.counts(report.gpus))
        document |= {"waiting": report.waiting, "warnings": report.warnings}
        if namespaces is not None:
            document["namespaces"] = namespaces
        if arguments.verbose:
            document["gpus"] = report.gpus
        output.print_json(document)
    else:
        print(*_sections(report, namespaces, verbose=arguments.verbose), sep="\n\n")
    for warning in report.warnings:
        output.warn(warning)
    return 0


def _sections(
    report: ClusterReport, namespaces: list[NamespaceUse] | None, *, verbose: bool
) -> Iterator[str]:
    counts = status.counts(report.gpus)
    totals = [_total("GPUs", counts.whole_gpus)]
    if any(astuple(counts.by_the_gib)):
        offered = _total("Of those, offered only by the GiB", counts.by_the_gib)
        totals += [offered, '  Ask for them as "nvidia/gpu-memory", whose count is GiB.']
    if counts.shares.gpus:
        gpus, held, free = astuple(counts.shares)
        totals.append(f"Serving shares now: {gpus}, with {held} GiB held and {free} GiB free")
    if any(astuple(counts.mig_devices)):
        totals.append(_total("MIG devices", counts.mig_devices))
    yield "\n".join(totals)
    if namespaces:
        yield _namespace_table(namespaces)
    if report.gpus and namespaces is None:
        yield _counts_table("MODEL", counts.models)
        yield _counts_table("NODE", counts.nodes)
    if report.gpus and verbose:
        yield _gpu_table(report.gpus)
    if report.waiting:
        yield f"{_waiting_table(report.waiting)}\n`nomad-gpu why JOB` says why."


def _total(noun: str, counts: StateCounts) -> str:
    free, held, out = astuple(counts)
    return f"{noun}: {free + held + out}, of which {free} free, {held} held and {out} out"


def _counts_table(title: str, counts_by_name: dict[str, StateCounts]) -> str:
    rows = [(name, *astuple(counts)) for name, counts in counts_by_name.items()]
    return output.table((title, "FREE", "HELD", "OUT"), rows)


def _namespace_table(namespaces: list[NamespaceUse]) -> str:
    rows = [
        (
            use.namespace or "(others)",
            *(use.gpus, use.mig_devices, use.replicas, use.gib),
            *_waiting_cells(use),
        )
        for use in namespaces
    ]
    header = ("NAMESPACE", "GPUS", "MIG", "REPLICAS", "GIB", "LONGEST WAIT", "WAITS FOR")
    return output.table(header, rows)


def _waiting_cells(use: NamespaceUse) -> tuple[str, str]:
    if not use.waiting_since:
        return ("-", "-") if use.namespace else ("N/A", "N/A")
    wants = (f"{count} x {name}" for name, count in use.waiting_for.items())
    return _age(use.waiting_since), ", ".join(wants)


def _gpu_table(gpus: list[ClusterGpu]) -> str:
    node_names = status.node_names(gpus)
    short_ids = selectors.short(gpu.uuid or gpu.id for gpu in gpus)
    rows = [(node_names[gpu.node_id], short_ids[gpu.uuid or gpu.id], *_cells(gpu)) for gpu in gpus]
    header = ("NODE", "GPU", "MODEL", "STATE", "USE", "MEMORY", "HOLDERS AND REASON")
    return output.table(header, rows)


def _cells(gpu: ClusterGpu) -> tuple[str, ...]:
    """A GPU's row, from MODEL on."""
    holders = ", ".join(
        f"{holder.namespace}/{holder.job_id} ({holder.alloc_id[:8]}, {_age(holder.since)})"
        for holder in gpu.holders
    )
    if gpu.ids_held and not holders:
        holders = "a job of another namespace"
    state = (
        f"{gpu.state} {gpu.ids_held}/{gpu.id_count}"
        if gpu.id_count > 1 and gpu.ids_held
        else gpu.state
    )
    if gpu.serves_shares:
        state += " GiB" if gpu.ids_held else " for shares"
    return (
        gpu.model.removeprefix("NVIDIA "),
        state,
        "N/A" if gpu.utilization_percent is None else f"{gpu.utilization_percent}%",
        "N/A" if gpu.memory_used_mib is None else f"{gpu.memory_used_mib} MiB",
        "; ".join(filter(None, [holders, gpu.reason])),
    )


def _waiting_table(groups: list[WaitingGroup]) -> str:
    rows = [
        (
            f"{group.namespace}/{group.job_id}",
            group.task_group,
            _age(group.since),
            group.priority,
            group.allocations,
            ", ".join(group.wants)
            + (f" (placed, and waits on {group.node})" if group.node else ""),
        )
        for group in groups
    ]
    return output.table(("WAITING JOB", "GROUP", "AGE", "PRIORITY", "ALLOCS", "WANTS"), rows)


def _age(since: datetime) -> str:
    """Such as "45s", "12m", "3h05m" or "2d04h". The servers' clock may be ahead of this one."""
    minutes, seconds = divmod(max(int((datetime.now(UTC) - since).total_seconds()), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m" if minutes else f"{seconds}s"
