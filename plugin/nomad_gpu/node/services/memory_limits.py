"""Measures what each task uses of a GPU that is offered by the GiB, and kills its GPU
processes if that is more than it reserved. `pool/memory.py` has the rules."""

import asyncio
import logging
import os
import time
from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from nomad_gpu.gpu.model import MIB, Device, GpuProcess
from nomad_gpu.health.reasons import Reason
from nomad_gpu.node import events
from nomad_gpu.node.feed import Feed
from nomad_gpu.node.services.holders import HolderService
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.pool import memory
from nomad_gpu.pool.holds import Hold
from nomad_gpu.pool.listings import ALL_GPUS, Kind, gib_to_offer
from nomad_gpu.pool.memory import (
    MemoryReservation,
    MemoryUsage,
    Overrun,
    Owned,
    OwnedProcess,
    Owner,
)
from nomad_gpu.tasks import cgroups, problems, processes
from nomad_gpu.tasks.cgroups import TaskCgroups

_FRESH_SECONDS = 2.5  # no process is killed for a figure that is older
_DYING_SECONDS = 30.0  # after this long, a process that was killed and is still listed counts again
_SIGNAL_REFUSED = "the kernel refused the signal"

log = logging.getLogger(__name__)


class _Sample(NamedTuple):
    """One list of a GPU's processes, with what it is judged by."""

    device: Device
    running: list[GpuProcess]
    in_use: int | None  # bytes, on the whole GPU
    read_at: float
    reserved: Counter[Owner]


class _WatchedGpu:
    def __init__(self) -> None:
        self.judged_at: float | None = None  # the time of the last sample that was judged
        self.over_limit = memory.OverLimit()
        self.overruns: tuple[Overrun, ...] = ()
        self.killed_at: dict[int, float] = {}  # by PID. The driver lists a process until it is gone
        # By PID, to save reading /proc for every sample. No kill goes by an entry from earlier.
        self.owners: dict[int, OwnedProcess | None] = {}


class MemoryLimiter:
    def __init__(self, feed: Feed, holders: HolderService) -> None:
        self._feed, self._holders = feed, holders
        self._gpus = defaultdict[str, _WatchedGpu](_WatchedGpu)
        # One sample is judged by one read of the holds, whatever comes in meanwhile.
        self._holds: tuple[Hold, ...] | None = None
        self._cgroups = TaskCgroups()
        self._reserved: dict[str, Counter[Owner]] = {}
        self._with_other_devices: set[Owner] = set()

    @cached_property
    def _kill_problem(self) -> Reason | None:
        return processes.kill_problem()

    async def run(self) -> None:
        feed = self._feed
        await feed.until(lambda snapshot: snapshot.announced)
        while True:
            await feed.until(lambda snapshot: _by_the_gib(snapshot) or self._gpus)
            await self._measure_all(feed.snapshot)
            if any(any(gpu.over_limit.since) for gpu in self._gpus.values()):
                await self._holders.read()  # its container may be too new for the last read
            if self._gpus:
                await feed.next_sample()

    async def _measure_all(self, snapshot: Snapshot) -> None:
        if (snapshot.pool.holds, snapshot.cgroups) != (self._holds, self._cgroups):
            self._holds, self._cgroups = snapshot.pool.holds, snapshot.cgroups
            self._reserved = memory.reserved_bytes(self._holds or ())
            self._with_other_devices = memory.with_other_devices(self._holds or ())
            for gpu in self._gpus.values():
                gpu.owners.clear()
        problem = snapshot.holders_unknown or self._kill_problem
        if problem and problem != self._feed.measurements.limits_problem:
            log.warning("no task is held to the GPU memory that it reserved: %s", problem)
        usage = {d.uuid: await self._measure(d, gib) for d, gib in _by_the_gib(snapshot)}
        for uuid in self._gpus.keys() - usage.keys():
            # The kill of a GPU's only share makes that GPU whole, and should still be shown.
            if overruns := memory.still_shown(self._gpus.pop(uuid).overruns, (), time.time()):
                self._gpus[uuid].overruns = overruns
                usage[uuid] = MemoryUsage(0, overruns=overruns)
        self._feed.send(events.MemoryMeasured(usage, problem))

    async def _measure(self, device: Device, gib: int) -> MemoryUsage:
        feed, now = self._feed, self._feed.now()
        gpu, reserved = self._gpus[device.uuid], self._reserved.get(device.uuid, Counter[Owner]())
        sizes = memory.by_holder(reserved.items())
        gpu.overruns = memory.still_shown(gpu.overruns, sizes, time.time())
        running = feed.measurements.processes(device, now)
        read_at = feed.measurements.processes_read_at(device)
        fresh = read_at is not None and now - read_at < _FRESH_SECONDS
        # With holders unknown, or in another PID namespace, no process would seem to be a task's.
        blind = self._holds is None or self._kill_problem == problems.OTHER_PID_NAMESPACE
        if running is None or read_at is None or blind:
            gpu.over_limit = memory.OverLimit()
            unmeasured = tuple(MemoryReservation(holder, size) for holder, size in sizes.items())
            hidden = (running is None and fresh) or feed.snapshot.worker_avoids_processes
            return MemoryUsage(gib, unmeasured, gpu.overruns, measured=not hidden)
        in_use = feed.measurements.used_bytes_with_processes(device)
        credible = memory.credible(running, device.gpu.memory_bytes if in_use is None else in_use)
        sample = _Sample(device, credible, in_use, read_at, reserved)
        owned = await self._by_owner(sample)
        if fresh and read_at != gpu.judged_at:
            gpu.judged_at = read_at
            await self._enforce(sample, owned)
        return self._usage(gib, sample, owned)

    def _usage(self, gib: int, sample: _Sample, owned: Owned) -> MemoryUsage:
        gpu = self._gpus[sample.device.uuid]
        measured = all(process.memory_bytes is not None for process in sample.running)
        seen = {each.process.pid for group in owned.values() for each in group} | {*gpu.killed_at}
        listed = sum(process.memory_bytes or 0 for process in sample.running if process.pid in seen)
        unlisted = memory.unlisted_bytes(listed, sample.in_use) if measured else 0
        used = memory.by_holder((o, memory.used_bytes(group)) for o, group in owned.items() if o)
        spared = {
            owner.holder: reason
            for owner, group in owned.items()
            if owner and (reason := self._reason_to_spare(sample, owner, group))
        }
        shares = (
            # A holder with no listed process may be the one whose memory is unexplained.
            MemoryReservation(
                holder,
                size,
                used[holder] if measured and (used[holder] or not unlisted) else None,
                spared.get(holder),
            )
            for holder, size in memory.by_holder(sample.reserved.items()).items()
        )
        others = memory.used_bytes(owned[None]) + unlisted if measured else None
        return MemoryUsage(gib, tuple(shares), gpu.overruns, others, measured, unlisted)

    async def _by_owner(self, sample: _Sample) -> Owned:
        gpu, running = self._gpus[sample.device.uuid], sample.running
        now, known, as_root = self._feed.now(), self._cgroups, not os.geteuid()
        gpu.killed_at = {pid: at for pid, at in gpu.killed_at.items() if now - at < _DYING_SECONDS}
        living = {process.pid: process for process in running if process.pid not in gpu.killed_at}
        gpu.owners = {pid: owned for pid, owned in gpu.owners.items() if pid in living}
        if new := [process for pid, process in living.items() if pid not in gpu.owners]:
            # A process that is stuck in the driver can hold up a read of its /proc.
            gpu.owners |= await asyncio.to_thread(
                lambda: {p.pid: cgroups.identify(p, known, as_root=as_root) for p in new}
            )
        current = [
            owned._replace(process=living[pid]) for pid, owned in gpu.owners.items() if owned
        ]
        return memory.by_owner(current, sample.reserved)

    async def _enforce(self, sample: _Sample, owned: Owned) -> None:
        gpu = self._gpus[sample.device.uuid]
        over = memory.exceeded_limits(owned, sample.reserved, sample.in_use)
        if not (due := gpu.over_limit.lasting(owned, over, sample.read_at)):
            return
        gpu.owners.clear()
        owned = await self._by_owner(sample)
        if self._feed.now() - sample.read_at >= _FRESH_SECONDS:
            return
        over = memory.exceeded_limits(owned, sample.reserved, sample.in_use)
        for owner in filter(over.__contains__, due):
            if owner:
                self._overrun(sample, owner, over[owner], owned[owner])
            else:
                gpu.over_limit.reported[None] = "they belong to no allocation"
                used_mib, pids = memory.used_bytes(owned[None]) // MIB, _pids(owned[None])
                details = {"gpu": sample.device.uuid, "used_mib": used_mib, "pids": pids}
                log.warning("processes that reserved no GPU memory use some", extra=details)

    def _overrun(
        self, sample: _Sample, owner: Owner, limit: int, owned: list[OwnedProcess]
    ) -> None:
        device, holder = sample.device, owner.holder
        gpu, used = self._gpus[device.uuid], memory.used_bytes(owned)
        spared = self._reason_to_spare_all() or self._reason_to_spare(sample, owner, owned)
        reported = gpu.over_limit.reported.get(owner)
        overrun = Overrun(holder, limit, used, time.time(), spared or reported, task=owner.task)
        if reported and (spared or reported == _SIGNAL_REFUSED):
            gpu.overruns = memory.remember(gpu.overruns, overrun, ongoing=True)
            return
        # Before the kill, while the task still keeps the pipe open.
        for task in {process.task for process in owned if process.task}:
            processes.write_to_stderr(task, _notice(device, overrun, killed=not spared))
        if spared := spared or self._kill(gpu, owned):
            gpu.over_limit.reported[owner] = spared
        else:
            gpu.over_limit.start_over(owner)
        overrun = replace(overrun, spared=spared)
        gpu.overruns = memory.remember(gpu.overruns, overrun, ongoing=bool(reported))
        log.warning(
            "a task uses more GPU memory than it reserved, "
            + (f"and runs on: {spared}" if spared else "so its GPU processes are killed"),
            extra={
                "gpu": device.uuid,
                "alloc_id": holder.alloc_id,
                "namespace": holder.namespace,
                "job_id": holder.job_id,
                "task": owner.task,
                "reserved_mib": limit // MIB,
                "used_mib": used // MIB,
                "pids": _pids(owned),
            },
        )

    def _reason_to_spare_all(self) -> str | None:
        if self._feed.snapshot.settings.memory_overrun == "warn":
            return 'memory_overrun is "warn"'
        return self._kill_problem.what if self._kill_problem else None

    def _reason_to_spare(
        self, sample: _Sample, owner: Owner, owned: list[OwnedProcess]
    ) -> str | None:
        return memory.reason_not_to_kill(
            owned,
            holds_other_devices=owner in self._with_other_devices,
            cgroup_overridden=owner.holder.alloc_id in self._cgroups.overridden,
            mps_on_gpu=memory.may_have_mps(sample.device.gpu, sample.running),
        )

    def _kill(self, gpu: _WatchedGpu, owned: list[OwnedProcess]) -> str | None:
        """Kills these processes, and gives what went wrong, if anything did."""
        problem = None
        for process, task, *_ in owned:
            try:
                if task and processes.kill(process.pid, task, self._cgroups):
                    gpu.killed_at[process.pid] = self._feed.now()
            except OSError as error:
                log.error("cannot signal", extra={"pid": process.pid, "error": str(error)})
                problem = _SIGNAL_REFUSED
        return problem


def _by_the_gib(snapshot: Snapshot) -> list[tuple[Device, int]]:
    """The GPUs that are offered by the GiB or have shares, each with its size."""
    sizes = {}
    for listed in snapshot.pool.listed:
        if listed.kind is Kind.MEMORY or snapshot.pool.bookings[listed.key].has_shares:
            gib = gib_to_offer(listed.device, [ALL_GPUS])
            sizes[listed.device.uuid] = (
                listed.device,
                gib if isinstance(gib, int) else len(listed.ids),
            )
    return list(sizes.values())


def _pids(owned: list[OwnedProcess]) -> str:
    return " ".join(str(each.process.pid) for each in owned)


def _notice(device: Device, overrun: Overrun, *, killed: bool) -> str:
    used, limit = overrun.used_bytes // MIB, overrun.reserved_bytes // MIB
    allowed = f"{limit} MiB" if overrun.task else f"none, and its allocation has {limit} MiB left"
    outcome = "Its GPU processes are being killed" if killed else "Its neighbours may run short"
    return (
        f"nomad-gpu: this task uses {used} MiB of {device.uuid}, but reserved {allowed}. "
        f'{outcome}. Use less, or raise count in device "nvidia/gpu-memory".'
    )
