"""Keeps grants.json up to date.

Under access = "guarded" no container has a GPU without it, so while it cannot be written every GPU
is unhealthy. Under "auto" there may be no guard, so that is only logged, and Reserve goes on.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from nomad_gpu import files
from nomad_gpu.errors import Error
from nomad_gpu.gpu.model import Device
from nomad_gpu.health import reasons
from nomad_gpu.isolation import grants
from nomad_gpu.isolation.device_nodes import GpuIdentity
from nomad_gpu.isolation.grants import Grants
from nomad_gpu.isolation.guard import activation
from nomad_gpu.isolation.guard import config as guard_config
from nomad_gpu.isolation.reservation import alias, device_numbers
from nomad_gpu.node import events
from nomad_gpu.node.feed import Feed
from nomad_gpu.node.log_once import LogOnce
from nomad_gpu.node.services import driver_limits
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.node.store import DISK_SECONDS, Store, check_seconds, set_aside
from nomad_gpu.pool.groups import ListedDevice
from nomad_gpu.pool.holds import Hold
from nomad_gpu.pool.ids import stable_id
from nomad_gpu.pool.listings import Kind

_RETRY_SECONDS = 2.0

log = logging.getLogger(__name__)


def located(snapshot: Snapshot) -> dict[str, Device]:
    """By stable ID, the devices for which the driver's numbers, as last read, can be trusted.

    The numbers that a missing device had may belong to another by now.
    """
    driver, pool, devices = snapshot.driver, snapshot.pool, dict[str, Device]()
    for listed in pool.listed:
        is_live = listed.device.gpu.uuid in driver.live
        if listed.device.mig_device:  # it may have been re-created unseen, as the guard cannot tell
            trusted = driver.scanned and is_live
        else:
            trusted = is_live or not driver.scanned or bool(driver.pending)
        if trusted and reasons.GONE not in pool.bookings[listed.key].reasons:
            devices |= dict.fromkeys(listed.listing.ids, listed.device)
    by_uuid = {device.uuid: device for device in devices.values()}
    for held in pool.ledger.reserved:
        if held.kind is Kind.SHARE and held.uuid in by_uuid:
            devices |= dict.fromkeys(held.ids, by_uuid[held.uuid])
    return devices


def by_task(holds: Iterable[Hold]) -> dict[str, list[str]]:
    """The grants by name. Once an ID has been reserved again, only the new token counts for it."""
    reserved = [hold for hold in holds if hold.reserved]
    times = Counter(hold.id for hold in reserved)
    granted: dict[str, list[str]] = {}
    for hold in reserved:
        granted.setdefault(grants.task_key(hold.holder.alloc_id, hold.task), []).append(hold.id)
    return {key: sorted(ids) for key, ids in granted.items() if all(times[i] == 1 for i in ids)}


class GrantWriter:
    """It reads the file once. From then on memory is the truth, and the file a copy."""

    def __init__(self, feed: Feed, store: Store) -> None:
        self._feed, self._store = feed, store
        self._required = feed.snapshot.settings.access == "guarded"
        self._written: Grants | None = None  # None until the file has been read
        self._unsaved: dict[str, list[str]] = {}  # stable IDs, by the tokens that are given out
        self._writing = asyncio.Lock()
        self._failures = LogOnce(log)

    async def issue(self, devices: Mapping[str, ListedDevice]) -> str:
        """A token for these devices, once its grant is on disk or, under "auto", has failed to be.

        Raises Error.
        """
        token = grants.new_token()
        ids = [stable_id(key, listed.device.uuid) for key, listed in devices.items()]
        if not await self._write({token: ids}):
            if problem := self._feed.snapshot.grants_problem:
                raise Error(problem.what, problem.remedy)
            self._unsaved = grants.without(self._unsaved, ids) | {token: ids}
        return token

    async def run(self) -> None:
        """Tells the guard where the devices are now, which a reboot or a new driver can change."""
        is_first = True
        while True:
            written = _inputs(self._feed.snapshot)
            if not await self._write({}):
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if is_first:
                is_first = False
                await asyncio.to_thread(_put_guard_in_force, str(self._store.directory))
            seconds = check_seconds(is_idle=self._feed.is_idle)
            await self._feed.until(lambda later: _inputs(later) != written, seconds)  # noqa: B023

    async def _write(self, new: Mapping[str, Collection[str]]) -> bool:
        """Adds the grants for these tokens, and says whether the file is up to date."""
        problem = None
        try:
            async with asyncio.timeout(DISK_SECONDS), self._writing:
                if self._written is None:
                    self._written = await asyncio.to_thread(self._read)
                wanted, late = _grants_for(self._feed.snapshot, self._written), [*self._unsaved]
                for token, ids in {**self._unsaved, **new}.items():
                    wanted = grants.issue(wanted, token, ids)
                wanted = wanted._replace(sizes=driver_limits.sizes(self._feed.snapshot, wanted))
                await self._store.write(grants.FILE, wanted, grants.encode)
                self._written = wanted
                self._unsaved = {key: ids for key, ids in self._unsaved.items() if key not in late}
        except OSError as error:
            cause = "it takes too long" if isinstance(error, TimeoutError) else files.explain(error)
            problem = reasons.GRANTS_UNSAVED.about(directory=self._store.directory, error=cause)
        if self._required:
            if problem != self._feed.snapshot.grants_problem:
                self._feed.send(events.GrantsWritten(problem))
        elif problem:
            message = "grants cannot be saved, so the guard refuses new containers with GPUs"
            self._failures.log(logging.ERROR, message, error=str(problem))
        else:
            self._failures.clear()
        return not problem

    def _read(self) -> Grants:
        """Raises OSError if there may be grants that cannot be read now, so that none is lost."""
        try:
            return grants.load(str(self._store.directory))
        except FileNotFoundError:
            pass
        except ValueError as error:
            path = self._store.directory / grants.FILE
            log.error(
                "cannot read the grants; they are made again for the tasks that hold GPUs",
                extra={"path": str(path), "error": str(error), "kept_as": str(set_aside(path))},
            )
        return Grants({}, {})


def _inputs(snapshot: Snapshot) -> object:
    """What makes the file be written at once, and not at the next check."""
    return located(snapshot), bool(snapshot.pool.ledger.reserved)


def _put_guard_in_force(state_dir: str) -> None:
    """The guard does this too, but only when a container starts, and state_dir may go before."""
    guard = guard_config.load()
    if os.path.normpath(guard.state_dir) == state_dir and os.path.isdir(guard.bindings_dir):  # noqa: PTH112
        activation.record(guard)


def _grants_for(snapshot: Snapshot, before: Grants) -> Grants:
    devices, name = located(snapshot), alias(snapshot.inventory.gpus)
    # With a PCI address, the guard insists on finding the GPU in /proc, where some drivers have
    # no entry.
    gpus = {device.uuid: device.gpu for device in devices.values()}
    return Grants(
        grants.only_held(before.device_ids, snapshot.pool.held_ids),
        {device_id: device_numbers(device) for device_id, device in devices.items()},
        {
            uuid: GpuIdentity(gpu.uuid, gpu.pci_address if gpu.in_procfs else None, name)
            for uuid, gpu in gpus.items()
        },
        before.tasks if snapshot.pool.holds is None else by_task(snapshot.pool.holds),
    )
