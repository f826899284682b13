"""Show each GPU or MIG device: its health, its load, who holds it and what runs on it.

It asks the running plugin, or NVML itself if there is none.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from nomad_gpu.cli import options, output
from nomad_gpu.gpu import selectors
from nomad_gpu.gpu.model import GIB, MIB
from nomad_gpu.node import probe
from nomad_gpu.node.status import DeviceStatus, Status, WaitingTask
from nomad_gpu.pool.ids import is_slot
from nomad_gpu.pool.memory import MemoryUsage
from nomad_gpu.tasks.cgroups import memory_by_allocation
from nomad_gpu.text import printable

_WATCH_SECONDS = 2.0
_HEADER = ("GPU", "MODEL", "HEALTH", "MEMORY MiB", "USE", "POWER", "TEMP", "ALLOC")
_MODEL_COLUMN, _HEALTH_COLUMN, _NUMBER_COLUMNS = 1, 2, range(3, 7)
_STYLES = {"ok": "green", "degraded": "bold yellow", "out": "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="keep it up to date until Ctrl-C")
    options.add_state_dir(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    console = _console()
    with probe.status_source(arguments.state_dir, processes=True) as read_status:
        if not arguments.watch:
            status = read_status()
            if arguments.json:
                output.print_json(_as_json(status))
            elif status.devices or status.unoffered:
                show(status)
            probe.require_gpus(status)
            return 0
        with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
            while True:
                if arguments.json:  # one object a line
                    print(msgspec.json.encode(_as_json(read_status())).decode(), flush=True)
                elif console.is_terminal:
                    live.update(_table(read_status(), console.width), refresh=True)
                else:
                    console.print(_table(read_status(), console.width), "")
                time.sleep(_WATCH_SECONDS)


def show(status: Status) -> None:
    """Prints the table once."""
    console = _console()
    console.print(_table(status, console.width))
    if status.holders_unknown:
        print(f"note: holders are unknown: {status.holders_unknown}", file=sys.stderr)


def _console() -> Console:
    """Lines are fitted to a terminal, but never cut or wrapped for a pipe."""
    return Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)


def _as_json(status: Status) -> dict[str, Any]:
    return {
        "mode": status.mode,
        "problem": status.problem,
        "driver": status.inventory.driver,
        "gpus": [_device_json(device) for device in status.devices],
        "unidentified": status.unidentified,
        "unoffered": status.unoffered,
        "holders_unknown": status.holders_unknown and str(status.holders_unknown),
        "waiting": status.waiting,
    }


def _device_json(device: DeviceStatus) -> dict[str, Any]:
    allocations = None
    if device.processes is not None:
        allocations = [
            {"id": alloc_id, "memory_bytes": used_bytes}
            for alloc_id, used_bytes in memory_by_allocation(device.processes).items()
            if alloc_id
        ]
    fields: dict[str, Any] = msgspec.to_builtins(device)
    return fields | {"reason": device.reason, "allocations": allocations}


def _table(status: Status, width: int) -> RenderableType:
    """One row for each device, followed by lines for its holders, reasons and other notes."""
    short_ids = selectors.short([*(device.uuid for device in status.devices), *status.unoffered])
    short_parent_ids = selectors.short(gpu.uuid for gpu in status.inventory.gpus)
    unoffered = [
        Text(f"{short_ids[gpu]} offers nothing: {reason}")
        for gpu, reason in status.unoffered.items()
    ]
    if not status.devices:
        return Group(*unoffered or [Text(f"No GPUs: {status.problem or 'none yet'}")])
    rows = [_row(device, short_ids[device.uuid]) for device in status.devices]
    widths = _column_widths(rows, width)
    lines: list[RenderableType] = [_line(_HEADER, widths, width, "bold")]
    for device, row in zip(status.devices, rows, strict=True):
        lines.append(_line(row, widths, width, _STYLES[row[_HEALTH_COLUMN]]))
        notes = _notes(device, short_parent_ids, status.problem)
        lines += (Padding(Text(note), (0, 0, 0, 2), expand=False) for note in notes)
    lines += (
        Text(f"GPU {index} has no known UUID: {reason}")
        for index, reason in status.unidentified.items()
    )
    lines += unoffered
    lines += (Text(_waiting_note(task, short_ids)) for task in status.waiting)
    if status.problem:
        lines.append(Text(f"All are unhealthy: {status.problem}"))
    return Group(*lines)


def _waiting_note(task: WaitingTask, short_ids: dict[str, str]) -> str:
    who, gpu = f"{task.holder} (task {printable(task.task)})", short_ids.get(task.gpu_uuid or "")
    if task.gib is None:
        return f"{who} waits until the tasks by the GiB on {gpu} have ended"
    if gpu:
        return f"{who} gets {task.gib} GiB of {gpu} once that is withdrawn from whole jobs"
    return f"{who} waits for a GPU with {task.gib} GiB free"


def _column_widths(rows: list[tuple[str, ...]], width: int) -> list[int]:
    """If the table is wider than `width`, MODEL is narrowed."""
    widths = [max(map(len, column)) for column in zip(_HEADER, *rows, strict=True)]
    widths[-1] = 8  # room for one allocation ID; further ones wrap
    excess = max(sum(widths) + len(widths) - 1 - width, 0)
    widths[_MODEL_COLUMN] = max(widths[_MODEL_COLUMN] - excess, len(_HEADER[_MODEL_COLUMN]))
    return widths


def _notes(
    device: DeviceStatus, short_parent_ids: dict[str, str], node_problem: str | None
) -> Iterator[str]:
    """The lines below a device's row. `node_problem` is left out, as it is shown once for all."""
    if device.gpu_uuid != device.uuid:
        yield f"MIG device of {short_parent_ids[device.gpu_uuid]}"
    yield from (f"offered as {device_id}" for device_id in device.ids if is_slot(device_id))
    if device.serves_shares:
        yield "serves tasks by the GiB"
    yield from _holder_notes(device)
    if device.reason and device.reason != node_problem:
        yield device.reason
    yield from map(str, device.degraded)


def _holder_notes(device: DeviceStatus) -> Iterator[str]:
    """Who holds the device and, if it is offered by the GiB, how much each reserves and uses."""
    usage = device.memory_account or MemoryUsage(0)
    reservations = {reservation.holder: reservation for reservation in usage.shares}
    if usage.units:
        reserved_gib = sum(reservation.reserved_bytes for reservation in usage.shares) // GIB
        yield f"{'N/A' if device.holders is None else reserved_gib} of {usage.units} GiB reserved"
    for holder in device.holders or ():
        if reservation := reservations.get(holder):
            used_mib = _amount(reservation.used_bytes, MIB)
            yield f"{holder.describe()}: uses {used_mib} of {reservation.reserved_bytes // MIB} MiB"
        else:
            yield holder.describe()
    for overrun in usage.overruns:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(overrun.time))
        outcome = f"not killed: {overrun.spared}" if overrun.spared else "killed"
        amounts = f"{overrun.used_bytes // MIB} of {overrun.reserved_bytes // MIB} MiB"
        task = f" (task {printable(overrun.task)})" if overrun.task else ""
        yield f"overrun {overrun.count} by {overrun.holder}: {amounts} at {when}{task}, {outcome}"
    if unreserved := (usage.others_bytes or 0) - usage.unlisted_bytes:
        yield f"processes with no reservation use {unreserved // MIB} MiB"
    if usage.unlisted_bytes:
        yield f"{usage.unlisted_bytes // MIB} MiB are in use by no process that the driver lists"


def _line(cells: tuple[str, ...], widths: list[int], width: int, style: str) -> Text:
    """`style` applies to all of the header, but in other rows only to HEALTH."""
    line = Text(style=style if cells is _HEADER else "")
    for column, (cell, room) in enumerate(zip(cells[:-1], widths, strict=False)):
        # A model's end tells more than its start: "...MIG 3g.20gb".
        fitted = cell if len(cell) <= room else ".." + cell[2 - room :]
        padded = fitted.rjust(room) if column in _NUMBER_COLUMNS else fitted.ljust(room)
        line.append(f"{padded} ", style if column == _HEALTH_COLUMN else None)
    fits = len(line) + len(cells[-1]) <= width
    return line.append(cells[-1] if fits else cells[-1].replace(",", "\n" + " " * len(line)))


def _row(device: DeviceStatus, short_id: str) -> tuple[str, ...]:
    readings = device.readings
    alloc_ids = memory_by_allocation(device.processes or ())
    users = sorted(alloc_id[:8] if alloc_id else "other" for alloc_id in alloc_ids)
    return (
        short_id,
        device.model.removeprefix("NVIDIA "),
        ("degraded" if device.degraded else "ok") if device.healthy else "out",
        f"{_amount(readings.memory_used_bytes, MIB)}/{_amount(device.memory_bytes, MIB)}",
        _amount(readings.gpu_percent, 1, "%"),
        _amount(readings.power_mw, 1000, "W"),
        _amount(readings.temperature_c, 1, "C"),
        "N/A" if device.processes is None else ",".join(users) or "-",
    )


def _amount(value: int | None, divisor: int, unit: str = "") -> str:
    return "N/A" if value is None else f"{value // divisor}{unit}"
