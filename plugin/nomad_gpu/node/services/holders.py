"""Reads the agent's `state.db` every few seconds, and whenever a decision needs it fresh."""

import asyncio
from collections.abc import Collection

from nomad_gpu.node import events
from nomad_gpu.node.feed import Feed
from nomad_gpu.tasks.reader import StateFile

_PERIOD_SECONDS = 3.0
_SHARES_PERIOD_SECONDS = 1.0  # a share's start and its GPU's return each wait for reads


class HolderService:
    def __init__(self, feed: Feed, file: StateFile) -> None:
        self._feed, self._file = feed, file

    async def run(self) -> None:
        while True:
            on_demand = self._feed.snapshot.pool.on_demand
            if on_demand.shares or on_demand.withdrawn:
                await asyncio.sleep(_SHARES_PERIOD_SECONDS)
            elif self._feed.is_idle:  # share the worker's heartbeat, which wakes the plugin anyway
                await self._feed.next_sample(2 * _PERIOD_SECONDS)
            else:
                await asyncio.sleep(_PERIOD_SECONDS)
            await self.read()

    async def read(self, reserving: Collection[str] = ()) -> None:
        """Brings the snapshot's holds up to date. `reserving` has the IDs of a Reserve call, whose
        allocation must be in the file."""
        snapshot, began_at = self._feed.snapshot, self._feed.now()
        if not snapshot.settings.enabled:
            return
        offered = all(map(snapshot.pool.lists, reserving))  # else the call proves nothing
        result = await self._file.read()
        self._feed.send(
            events.StateDbRead(result, began_at, frozenset(reserving if offered else ()))
        )
