"""Runs the NVML worker whenever the driver may be open, and tells it what to read."""

import asyncio
import logging
import time

from nomad_gpu.gpu.model import EVENT_XID, NvmlEvent
from nomad_gpu.health import reasons, xids
from nomad_gpu.health.reasons import Reason
from nomad_gpu.health.tracker import OTHER_SOURCE_SECONDS, XID_WAIT_SECONDS
from nomad_gpu.node import events
from nomad_gpu.node.feed import Feed
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.node.stored import Release
from nomad_gpu.nvml import kernel
from nomad_gpu.nvml.protocol import HEARTBEAT_SECONDS, Message, Polling, Report
from nomad_gpu.nvml.supervisor import Supervisor
from nomad_gpu.pool import memory

SHORTEST_PERIOD = 0.05  # seconds, of any polling

_CHECK_SECONDS = 5.0
_PROCESS_SECONDS = 10.0  # between lists of an unheld GPU's processes, where those are wanted

log = logging.getLogger(__name__)


def polling(snapshot: Snapshot) -> Polling:
    """What the worker is to read. Nothing but the snapshot decides that."""
    settings, pool = snapshot.settings, snapshot.pool
    by_the_gib = pool.on_demand.withdrawn or any(group.by_the_gib for group in pool.groups)
    wants_processes = settings.metrics_address or by_the_gib
    return Polling(
        library=str(settings.nvml_library) if settings.nvml_library else None,
        ignored=settings.ignored_gpu_ids,
        scan_period=max(settings.fingerprint_period, SHORTEST_PERIOD),
        sample_period=snapshot.sample_period,
        process_period=_PROCESS_SECONDS if wants_processes else None,
        held=frozenset(listing.gpu_uuid or listing.uuid for listing in pool.ledger.reserved),
        watched=frozenset(memory.reserved_bytes(pool.holds or ())),
        refresh=snapshot.refreshes,
        first_ever=not snapshot.inventory.gpus,
    )


class DriverService:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        # A GPU that hung may also hang an init that attaches it, and so hold up the healthy ones.
        any_hung = any(history.quarantined for history in feed.snapshot.stored.faults.values())
        self._supervisor = Supervisor(
            polling(feed.snapshot), self._receive, attach_at_init=not any_hung
        )
        self._silence: asyncio.TimerHandle | None = None
        self._waiting: set[NvmlEvent] = set()  # events for which a timer is running

    def follow(self, snapshot: Snapshot) -> None:
        self._supervisor.poll(polling(snapshot))

    async def run(self) -> None:
        if not self._feed.snapshot.settings.enabled:
            self._leave_closed(reasons.DISABLED)
            return
        while True:
            if self._feed.snapshot.release.active:
                await self._stay_released()
            elif self._feed.snapshot.all_ignored:
                await self._stay_closed()
            else:
                await self._watch()

    async def wait_for_workers(self, seconds: float) -> list[int]:
        """Waits for every worker to end, and gives the process IDs of those that have not."""
        return await self._supervisor.closed(seconds)

    async def _watch(self) -> None:
        feed = self._feed
        if feed.snapshot.mode in ("released", "all-ignored"):
            feed.send(events.DriverReopening())
        async with asyncio.TaskGroup() as tasks:
            supervising = tasks.create_task(self._supervisor.run())
            self._expect_report()
            await feed.until(_must_close)
            supervising.cancel()

    async def _stay_released(self) -> None:
        feed = self._feed
        self._leave_closed(reasons.RELEASED)
        while (release := feed.snapshot.release).active:
            if release.until and release.until <= time.time():
                feed.send(events.ReleaseChanged(Release()))
            else:
                # The wall clock can be set, so even a long wait is taken in short steps.
                seconds = release.until and min(release.until - time.time(), _CHECK_SECONDS)
                await feed.until(lambda later: later.release != release, seconds)
        log.info("resuming")

    async def _stay_closed(self) -> None:
        """Waits until a GPU is added or the driver is replaced, which /proc shows without NVML."""
        feed = self._feed
        self._leave_closed(reasons.ALL_IGNORED)
        seen = kernel.driver_signature()
        while not feed.snapshot.release.active:
            await feed.until(lambda snapshot: snapshot.release.active, _CHECK_SECONDS)
            _, pci_addresses = current = kernel.driver_signature()
            if current != seen and pci_addresses:
                return
            seen = current

    def _leave_closed(self, reason: Reason) -> None:
        log.info("the driver is left closed: %s", reason)
        self._feed.send(events.DriverClosed(reason))

    def _receive(self, message: Message) -> None:
        self._report_worker()
        self._feed.send(message)
        if isinstance(message, Report):
            self._expect_report()
        if not isinstance(message, NvmlEvent) or message in self._waiting:
            return
        # These may be waiting for an Xid or for the kernel's log, and are faults if none comes.
        if message.kind != EVENT_XID or message.data == xids.NVLINK_ERROR:
            self._waiting.add(message)
            seconds = OTHER_SOURCE_SECONDS if message.kind == EVENT_XID else XID_WAIT_SECONDS
            asyncio.get_running_loop().call_later(seconds + 0.01, self._wait_ended, message)

    def _wait_ended(self, event: NvmlEvent) -> None:
        self._waiting.remove(event)
        self._time_passed()

    def _expect_report(self) -> None:
        """Each report tells the node the time. If none comes, samples must grow old anyway."""
        if self._silence:
            self._silence.cancel()
        loop = asyncio.get_running_loop()
        self._silence = loop.call_later(HEARTBEAT_SECONDS + 1, self._on_silence)

    def _on_silence(self) -> None:
        self._time_passed()
        if not _must_close(self._feed.snapshot):
            self._expect_report()

    def _time_passed(self) -> None:
        self._report_worker()
        self._feed.send(events.TimePassed())

    def _report_worker(self) -> None:
        snapshot = self._feed.snapshot
        current = self._supervisor.restarts, self._supervisor.plan.avoid_processes
        if current != (snapshot.worker_restarts, snapshot.worker_avoids_processes):
            self._feed.send(events.WorkerChanged(*current))


def _must_close(snapshot: Snapshot) -> bool:
    return snapshot.release.active or snapshot.all_ignored
