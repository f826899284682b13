"""Decides a Reserve call: serves it, makes it wait, or refuses it with the reason."""

import asyncio
import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext, suppress
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from nomad_gpu.errors import Error
from nomad_gpu.health import cordons, reasons
from nomad_gpu.health.reasons import OnReserve, Reason
from nomad_gpu.isolation.reservation import Caller, Reservation, reservation, sees_only_its_own
from nomad_gpu.node import events, listing_health
from nomad_gpu.node.callers import callers
from nomad_gpu.node.feed import Feed
from nomad_gpu.node.log_once import LogOnce
from nomad_gpu.node.queueing import WAIT_SECONDS, Call
from nomad_gpu.node.services.grants import GrantWriter
from nomad_gpu.node.services.holders import HolderService
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.node.store import DISK_SECONDS, Store
from nomad_gpu.pool.groups import ListedDevice
from nomad_gpu.pool.holds import name_allocations
from nomad_gpu.pool.ids import is_share, is_slot
from nomad_gpu.pool.pool import SERVER_DELAY_SECONDS

if TYPE_CHECKING:
    from nomad_gpu.node.services.confine import Confiner

_ATTACH_SECONDS = 30.0
_RETRY_SECONDS = 0.5
_NOT_STORED = "a reservation is served, though it is not yet in state_dir"

log = logging.getLogger(__name__)


def blocking(snapshot: Snapshot, device_ids: Collection[str]) -> dict[str, tuple[Reason, ...]]:
    """By UUID, the reasons why no task may start on these devices now."""
    pool = snapshot.pool
    if unknown := [device_id for device_id in device_ids if device_id not in pool.by_id]:
        raise _not_offered(unknown)
    blocked = {}
    for device_id in device_ids:
        listed, stable_id = pool.by_id[device_id], pool.stable_id(device_id)
        # The pool's "still held" is about the whole listing. Here only this one ID counts.
        booking = [
            reason
            for reason in _not_served(pool.bookings[listed.key].reasons)
            if reason.code != reasons.STILL_HELD.code
        ]
        alloc_ids = [hold.holder.alloc_id for hold in pool.holds or () if hold.id == stable_id]
        booking += cordons.reasons_for(snapshot.stored.cordons, listed.device, alloc_ids)
        if earlier := pool.earlier_holds(device_id):
            booking.append(reasons.STILL_HELD.about(holder=name_allocations(earlier)))
        if pool.bookings[listed.key].has_shares:  # the servers heard too late that it has them
            booking.append(reasons.WAITING_FOR_GPU)
        evidence = snapshot.evidence[listed.key]
        evidence = replace(evidence, faults=_not_served(evidence.faults))
        given = listing_health.reasons_for(
            evidence, booking, snapshot.driver.problem, snapshot.settings
        )
        if unhealthy := tuple(reason for reason in given if not reason.degrades):
            blocked[listed.device.uuid] = unhealthy
    return blocked


def _not_offered(device_ids: list[str]) -> Error:
    return Error(
        f"unknown device IDs {device_ids}: this node does not offer them now",
        "`nomad-gpu list` shows what it has",
    )


def _not_served(some: Iterable[Reason]) -> tuple[Reason, ...]:
    """Leaves out the reasons that only keep new placements away."""
    return tuple(reason for reason in some if reason.handling.on_reserve is not OnReserve.SERVE)


class Wait:
    """Decides when a call that is blocked has waited long enough, and is refused."""

    def __init__(self, asked_at: float) -> None:
        self._asked_at = asked_at
        self._failed_at: float | None = None

    def is_over(self, blockers: Iterable[Reason], now: float) -> bool:
        """A wait for other tasks to end does not count here. `queueing.py` has its limits."""
        handlings = {reason.handling.on_reserve for reason in blockers}
        if OnReserve.QUEUE in handlings:
            self._asked_at = now
        if OnReserve.REFUSE not in handlings:
            self._failed_at = None
            return now - self._asked_at >= WAIT_SECONDS
        # A batch job is retried once, 5 s after a refusal. By then the servers must know of the
        # fault, or they would put it back on the same GPU.
        if self._failed_at is None:
            self._failed_at = now
        return now - self._failed_at >= SERVER_DELAY_SECONDS


class Reserver:
    def __init__(
        self,
        feed: Feed,
        holders: HolderService,
        store: Store,
        grants: GrantWriter | None,
        confiner: "Confiner | None",
    ) -> None:
        self._feed, self._holders, self._store, self._grants = feed, holders, store, grants
        self._confiner, self._once = confiner, LogOnce(log)
        # Until a move of GPUs between slots is stored, it may have to be undone.
        self._moving = asyncio.Lock()

    async def reserve(self, device_ids: tuple[str, ...]) -> Reservation:
        """What the task is given, once its devices are ready for it and that is on disk."""
        await self._feed.until(lambda snapshot: snapshot.announced)
        if not self._feed.snapshot.settings.enabled:
            raise Error(reasons.DISABLED.what, reasons.DISABLED.remedy)
        if any(map(is_share, device_ids)):
            devices = await self._wait_for_share(device_ids)
        else:
            devices = await self._wait_and_reserve(device_ids)
        token = await self._grants.issue(devices) if self._grants and devices else None
        snapshot = self._feed.snapshot
        caller, *_ = possible = callers(snapshot, devices)
        if self._confiner and devices:
            caller = caller._replace(reach=await self._confiner.admit([c.task for c in possible]))
        response = reservation(devices, caller, snapshot.settings, snapshot.inventory.gpus, token)
        if devices and "CUDA_VISIBLE_DEVICES" not in response.environment:
            self._warn_of_other_gpus(caller)
        return response

    def _warn_of_other_gpus(self, caller: Caller) -> None:
        """Logs that CUDA may take another task's GPU in a task that is not told of its own."""
        snapshot, task = self._feed.snapshot, caller.task
        if snapshot.settings.cuda_visible_devices is not None or sees_only_its_own(caller):
            return
        if not task:
            message = (
                "holders are unknown, so a raw_exec task is not told its GPUs in "
                "CUDA_VISIBLE_DEVICES; cuda_visible_devices = true would tell every task"
            )
            self._once.log(logging.WARNING, message)
        elif task.driver not in ("docker", "podman"):
            message = "a job sets CUDA_VISIBLE_DEVICES itself, and can open other tasks' GPUs"
            log.warning(message, extra={"task": task})

    async def _wait_and_reserve(self, device_ids: tuple[str, ...]) -> dict[str, ListedDevice]:
        feed = self._feed
        call, wait, has_waited = Call(device_ids), Wait(feed.now()), False
        may_move = has_slots = any(map(is_slot, device_ids))
        if has_slots:  # the best set may be among GPUs that the driver has yet to show
            await feed.until(_all_attached, _ATTACH_SECONDS)
        await self._holders.read(reserving=device_ids)
        while True:
            async with self._moving if has_slots else nullcontext():
                moved = self._assign_slots(device_ids) if may_move else {}
                if not (blocked := blocking(feed.snapshot, device_ids)):
                    if (devices := await self._store_reservation(device_ids, moved)) is not None:
                        return devices
                    may_move = False
                    continue
            text = ". ".join(f"{uuid}: {reasons.join(each)}" for uuid, each in blocked.items())
            if not has_waited:
                has_waited = True
                log.info("a reservation waits", extra={"reason": text})
            blockers, for_room = [*chain(*blocked.values())], call.delay_for_room(feed.snapshot)
            queued_enough = for_room.reason in blockers and call.is_refused(for_room, feed.now())
            if wait.is_over(blockers, feed.now()) or queued_enough:
                log.warning("a reservation is refused", extra={"reason": text})
                feed.send(events.ReserveRefused(device_ids))
                raise Error(text)
            await asyncio.sleep(_RETRY_SECONDS)
            await self._holders.read()

    async def _wait_for_share(self, device_ids: tuple[str, ...]) -> dict[str, ListedDevice]:
        feed, call, logged = self._feed, Call(device_ids), None
        await self._holders.read(reserving=device_ids)
        if unknown := [key for key in device_ids if not feed.snapshot.pool.lists(key)]:
            raise _not_offered(unknown)
        while delay := call.share_delay(snapshot := feed.snapshot):
            if call.is_refused(delay, feed.now()):
                log.warning("a reservation is refused", extra={"reason": delay.reason})
                raise Error(delay.reason.what, delay.reason.remedy)
            if delay.reason != logged:
                log.info("a reservation waits", extra={"reason": (logged := delay.reason)})
            await feed.until(lambda later: later is not snapshot, _RETRY_SECONDS)
        shares = call.shares(snapshot)
        listed = snapshot.pool.on_demand.as_listed(shares[0])
        feed.send(events.ShareServed(tuple(share.key for share in shares), listed.device.uuid))
        if not await self._is_stored():
            log.warning(_NOT_STORED)
        return dict.fromkeys(device_ids, listed)

    async def _is_stored(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(DISK_SECONDS):
                return await self._store.flush()
        return False

    def _assign_slots(self, device_ids: tuple[str, ...]) -> dict[str, str]:
        """Has the best GPUs put behind the slots. Gives each changed slot's earlier GPU."""
        before = self._feed.snapshot.pool.slots.gpus
        self._feed.send(events.SlotsRequested(device_ids))
        after = self._feed.snapshot.pool.slots.gpus
        return {slot: uuid for slot, uuid in before.items() if after.get(slot, uuid) != uuid}

    async def _store_reservation(
        self, device_ids: tuple[str, ...], moved: Mapping[str, str]
    ) -> dict[str, ListedDevice] | None:
        """Reserves the devices, and waits for the disk. None means that a move had to be undone.

        A disk that fails costs a task only the choice of its GPUs, since a restart would bring
        back the old map. The reservation stands in memory, and in Nomad's own state file.
        """
        feed = self._feed
        feed.send(events.Reserved(device_ids))
        devices = {device_id: feed.snapshot.pool.by_id[device_id] for device_id in device_ids}
        if await self._is_stored():
            return devices
        if moved:
            log.warning("no GPU is chosen for its links, since state_dir cannot be written")
            feed.send(events.SlotsRestored(moved))
            return None
        log.warning(_NOT_STORED)
        return devices


def _all_attached(snapshot: Snapshot) -> bool:
    return not snapshot.driver.pending and snapshot.mode != "starting"
