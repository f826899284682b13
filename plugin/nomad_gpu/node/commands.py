"""Carries out the commands that come over the control socket.

Each is checked against the snapshot, and then sent as an event.
"""

import asyncio
import logging
import time
from contextlib import suppress
from typing import assert_never

from nomad_gpu.errors import Error
from nomad_gpu.gpu import selectors
from nomad_gpu.health import reasons
from nomad_gpu.node import client, events
from nomad_gpu.node.client import Reply, Request
from nomad_gpu.node.feed import Feed
from nomad_gpu.node.services.driver import DriverService
from nomad_gpu.node.services.driver_limits import DriverLimiter
from nomad_gpu.node.services.holders import HolderService
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.node.status import Status, status_of
from nomad_gpu.node.store import Store
from nomad_gpu.node.stored import Release

_REFRESH_SECONDS = 1.5
_RESUME_SECONDS = 5.0
_CLOSE_SECONDS = 20.0
_SEE_LIST = "`nomad-gpu list` shows them"

log = logging.getLogger(__name__)


class Commands:
    def __init__(
        self,
        feed: Feed,
        holders: HolderService,
        driver: DriverService,
        limiter: DriverLimiter,
        store: Store,
    ) -> None:
        self._feed, self._holders, self._driver, self._store = feed, holders, driver, store
        self._limiter = limiter

    async def carry_out(self, request: Request) -> Reply:
        """Raises Error for a request that cannot be carried out."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._holders.read(), _REFRESH_SECONDS)
        uuids = await self._act(request)
        stored = isinstance(request, client.GetStatus) or await self._store.flush()
        return Reply(self.status(), stored=stored, uuids=uuids)

    def status(self) -> Status:
        return status_of(self._feed.snapshot, self._feed.measurements, self._feed.now())

    async def _act(self, request: Request) -> tuple[str, ...]:
        """Gives the UUIDs of the devices that the request concerned."""
        feed, snapshot = self._feed, self._feed.snapshot
        match request:
            case client.GetStatus(processes):
                if processes:
                    await refresh(feed, _REFRESH_SECONDS)
            case client.ReleaseDriver(seconds):
                await self._release(seconds)
            case client.Resume():
                feed.send(events.ReleaseChanged(Release()))
                await feed.until(lambda later: later.mode != "released", _REFRESH_SECONDS)
                await refresh(feed, _RESUME_SECONDS)
            case client.ResetHealth(selector):
                feed.send(reset := health_reset(snapshot, selector))
                uuids = tuple(dict.fromkeys(listed.device.uuid for listed in reset.devices))
                log.info("an operator reset health", extra={"gpus": " ".join(uuids)})
                return uuids
            case client.Forget(prefix):
                feed.send(forgotten := allocation_forgotten(snapshot, prefix))
                details = {"alloc_id": forgotten.alloc_id}
                log.warning("an operator said that a holder is over", extra=details)
            case client.Cordon(selector, reason):
                feed.send(events.Cordoned(uuid := _uuid_named(snapshot, selector), reason.strip()))
                log.info("an operator cordoned a GPU", extra={"gpu": uuid, "reason": reason})
                return _devices_on(snapshot, uuid)
            case client.Uncordon(selector):
                feed.send(events.Uncordoned(uuid := _uuid_named(snapshot, selector)))
                log.info("an operator uncordoned a GPU", extra={"gpu": uuid})
                return _devices_on(snapshot, uuid)
            case _:
                assert_never(request)
        return ()

    async def _release(self, seconds: float | None) -> None:
        """Returns when the driver is closed."""
        feed = self._feed
        if not feed.snapshot.settings.enabled:
            return
        feed.send(events.ReleaseChanged(Release(True, seconds and time.time() + seconds)))
        await feed.until(lambda later: later.mode == "released" or not later.release.active)
        deadline = feed.now() + _CLOSE_SECONDS
        while stuck := await self._driver.wait_for_workers(0.1):
            if feed.now() >= deadline or not feed.snapshot.release.active:
                break
        limits_done = await self._limiter.catch_up(max(deadline - feed.now(), 1.0))
        if not feed.snapshot.release.active:
            raise Error(
                "the release has ended already, by its time or by `nomad-gpu resume`, so the "
                "driver is open",
                "give it longer",
            )
        if stuck:
            raise Error(
                f"the GPUs take no tasks, but the driver is still open: process {stuck[0]} is "
                "stuck in the kernel. Try again, or reboot"
            )
        if not limits_done:
            raise Error(
                "the GPUs take no tasks, but the driver is still open: a call about a task's "
                "memory limit has not returned. Try again"
            )


async def refresh(feed: Feed, seconds: float) -> None:
    """Waits this long at most for a new sample with processes, which others leave out as costly."""
    feed.send(events.RefreshRequested())
    wanted = feed.snapshot.refreshes
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while feed.measurements.refreshed < wanted:
                if feed.snapshot.mode not in ("starting", "serving"):
                    return
                await feed.next_sample()


def health_reset(snapshot: Snapshot, selector: str | None) -> events.HealthReset:
    """An operator's word that the devices of one GPU, or with None all, are fixed and drained."""
    listed = snapshot.pool.listed
    chosen = tuple(each for each in listed if not selector or each.device.named_by([selector]))
    if not chosen:
        raise Error(f"no GPU matches {selector or 'at all'}", _SEE_LIST)
    if selector and len({each.device.gpu.uuid for each in chosen}) > 1:
        raise Error(f"{selector} matches several GPUs", "give more of the UUID")
    return events.HealthReset(chosen, whole_node=not selector)


def allocation_forgotten(snapshot: Snapshot, prefix: str) -> events.AllocationForgotten:
    """An operator's word that the holder whose ID begins so is over."""
    last_known = (hold for holds in snapshot.pool.contested.values() for hold in holds)
    alloc_ids = {hold.holder.alloc_id for hold in snapshot.pool.holds or last_known}
    matching = [alloc_id for alloc_id in alloc_ids if alloc_id.startswith(prefix)]
    if len(matching) != 1:
        how_many = "several allocations that hold" if matching else "no allocation that holds"
        raise Error(f"{prefix} is the ID of {how_many} a GPU", _SEE_LIST)
    return events.AllocationForgotten(matching[0])


def _uuid_named(snapshot: Snapshot, selector: str) -> str:
    """The GPU or MIG device to cordon or uncordon. One that has left the machine can still be
    named while it has a cordon."""
    if not snapshot.settings.enabled:
        raise Error(reasons.DISABLED.what, reasons.DISABLED.remedy)
    gpus = snapshot.inventory.gpus
    addresses: dict[str, str | None] = dict.fromkeys(snapshot.stored.cordons)
    addresses |= {mig.uuid: None for gpu in gpus for mig in gpu.mig_devices}
    addresses |= {gpu.uuid: gpu.pci_address for gpu in gpus}
    uuids = [uuid for uuid, pci in addresses.items() if selectors.matches(selector, uuid, pci)]
    if not uuids:
        raise Error(f"no GPU matches {selector}", _SEE_LIST)
    if len(uuids) > 1:
        raise Error(f"{selector} matches several GPUs", "give more of the UUID")
    return uuids[0]


def _devices_on(snapshot: Snapshot, uuid: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(listed.device.uuid for listed in snapshot.pool.on(uuid)))
