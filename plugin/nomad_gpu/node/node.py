"""The loop of the running plugin: events go in, and snapshots come out.

     NVML worker ─┐                                     ┌─▶ Fingerprint and Stats
     kernel log ──┤                                     ├─▶ control socket, metrics
     state.db ────┼─ event ─▶ State.apply ─▶ Snapshot ──┼─▶ state_dir
     commands ────┤                                     ├─▶ what the worker polls
     Reserve ─────┤                                     ├─▶ grants, device programs
     the clock ───┘                                     └─▶ memory limits

It all runs on one event loop. A service gets the `Feed`, and never a `Node` or the `State`.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from nomad_gpu.health import reasons
from nomad_gpu.health.reasons import Reason
from nomad_gpu.isolation import nomad_cgroups
from nomad_gpu.node import control, events, state_dir
from nomad_gpu.node.change_log import ChangeLog
from nomad_gpu.node.commands import Commands
from nomad_gpu.node.events import Event
from nomad_gpu.node.feed import Feed
from nomad_gpu.node.reserve import Reserver
from nomad_gpu.node.services import fault_notices, kernel_log, uvm
from nomad_gpu.node.services.cdi import CdiWatcher
from nomad_gpu.node.services.driver import DriverService
from nomad_gpu.node.services.driver_limits import DriverLimiter
from nomad_gpu.node.services.grants import GrantWriter
from nomad_gpu.node.services.holders import HolderService
from nomad_gpu.node.services.memory_limits import MemoryLimiter
from nomad_gpu.node.snapshot import Confinement
from nomad_gpu.node.state import State
from nomad_gpu.node.store import RELEASE, Store
from nomad_gpu.node.stored import StoredState
from nomad_gpu.nvml.protocol import Quarantined, Report, Unavailable
from nomad_gpu.pool.stored import StoredSlots
from nomad_gpu.settings import Settings
from nomad_gpu.tasks import problems
from nomad_gpu.tasks.reader import StateFile

# Nomad's client waits for the first message. An empty one, though, fails the tasks that it is
# restoring, so real discovery gets a few seconds.
FIRST_MESSAGE_SECONDS = 5.0

# A node that loads nothing reserves nothing either, so no task can have a GPU through its slots.
_NOTHING_STORED = StoredState(slots=StoredSlots(trusted=True))
_SAMPLES = (Report, Quarantined, Unavailable, events.DriverClosed)


class Node:
    """The state and the NVML worker. Alone, it serves a command that finds no plugin running."""

    def __init__(
        self,
        settings: Settings,
        store: Store | None = None,
        holders_unknown: Reason = problems.NO_AGENT,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._clock, self._log = store, clock, ChangeLog()
        stored = store.load_state() if store and settings.enabled else _NOTHING_STORED
        unknown = holders_unknown if settings.enabled else reasons.DISABLED
        self._state = State(settings, stored, unknown, clock())
        self.feed = Feed(self._state.snapshot, self._state.measurements, self._apply, clock)
        self.driver = DriverService(self.feed)

    def _apply(self, event: Event) -> None:
        state, before = self._state, self._state.snapshot
        state.apply(event, self._clock())
        after, sampled = state.snapshot, isinstance(event, _SAMPLES)
        changed = after is not before
        self.feed.publish(after, state.measurements, changed=changed, sampled=sampled)
        if changed:
            self.driver.follow(after)
            self._log.compare(before, after)
        if not self._store:
            return
        if after.settings.enabled:
            if changed:
                self._store.save_state(after.stored)
        elif isinstance(event, events.ReleaseChanged):
            # A disabled plugin has loaded nothing, so to save all of its state would erase it.
            self._store.save(RELEASE, event.release)


class ServingNode:
    """A node that serves a Nomad agent, with every service that this takes."""

    def __init__(self, settings: Settings, agent_pid: int) -> None:
        guarded = settings.enabled and settings.access == "guarded"
        # The guard looks in one place, and without its grants no container could have a GPU.
        directory = (
            settings.state_dir if guarded else state_dir.choose_state_dir(settings.state_dir)
        )
        self._store = Store(directory)
        node = Node(settings, self._store, problems.STATE_DB_NOT_READ)
        self.feed, self._driver = node.feed, node.driver
        state_file = StateFile(agent_pid)
        self._holders = HolderService(self.feed, state_file)
        self._cdi = CdiWatcher(self.feed, agent_pid)
        self._limiter = DriverLimiter(self.feed)
        self._confiner = None
        if problem := nomad_cgroups.problem():
            wanted = settings.enabled and settings.confine_raw_exec
            state = Confinement(problem=problem if wanted else None)
            self.feed.send(events.ConfinementChanged(state))
        else:
            from nomad_gpu.node.services.confine import Confiner  # loads ctypes

            self._confiner = Confiner(self.feed, state_file, self._limiter)
        self._grants = None
        if settings.enabled and settings.access != "toolkit":
            self._grants = GrantWriter(self.feed, self._store)
        self.reserver = Reserver(
            self.feed, self._holders, self._store, self._grants, self._confiner
        )

    async def run(self) -> None:
        """Runs every service until cancelled. If one fails, all end."""
        feed, settings = self.feed, self.feed.snapshot.settings
        loop = asyncio.get_running_loop()
        loop.call_later(FIRST_MESSAGE_SECONDS, feed.send, events.DiscoveryTimedOut())
        commands = Commands(feed, self._holders, self._driver, self._limiter, self._store)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.run(lambda: feed.is_idle))
            tasks.create_task(control.serve(commands, self._store.directory))
            if settings.enabled:
                tasks.create_task(kernel_log.follow(feed))
                tasks.create_task(uvm.keep(feed))
                tasks.create_task(self._cdi.run())
                tasks.create_task(fault_notices.send(feed))
                tasks.create_task(MemoryLimiter(feed, self._holders).run())
                tasks.create_task(self._limiter.run())
            if settings.metrics_address:
                from nomad_gpu.node.services import exporter  # loads prometheus_client

                tasks.create_task(exporter.serve(feed, *settings.metrics_address))
            await self._holders.read()  # first, so that a held GPU is never listed in a new way
            if settings.enabled:
                tasks.create_task(self._holders.run())
            if self._grants:  # after the holders, or its first file would lack the running tasks
                tasks.create_task(self._grants.run())
            if self._confiner:
                tasks.create_task(self._confiner.run())
            tasks.create_task(self._driver.run())

    async def close(self, running: asyncio.Task[None], seconds: float) -> None:
        """Ends the task that runs `run`, and waits this long at most for the last writes."""
        running.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.wait([running])
                await self._store.flush()
                await self._driver.wait_for_workers(seconds)
