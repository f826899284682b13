"""Finds the `state.db` of the agent that launched the plugin, and reads it whenever it changes."""

import asyncio
import math
import os
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu import files
from nomad_gpu.health.reasons import Reason
from nomad_gpu.pool.holds import Hold, Task
from nomad_gpu.tasks import agent_start, bolt, problems
from nomad_gpu.tasks.allocations import StoredAllocation
from nomad_gpu.tasks.cgroups import TaskCgroups, task_cgroups
from nomad_gpu.tasks.rejected import Rejections
from nomad_gpu.tasks.state_db import AllocationReader

_SEARCH_SECONDS = 60.0  # between searches for the file, each of which lists the agent's open files


class ClientState(Struct, frozen=True):
    """What the plugin takes from the file."""

    holds: tuple[Hold, ...]
    tasks: tuple[Task, ...] = ()  # all that run or may yet, with a GPU or without
    cgroups: TaskCgroups = TaskCgroups()  # of the allocations that hold memory by the GiB
    rejoining: bool = False  # the plugin started with an agent whose servers knew the node already


class StateDb:
    """The open file. It keeps what it has read, to read less the next time."""

    def __init__(self, descriptor: int, *, rejoining: bool = False) -> None:
        self._descriptor, self._rejoining = descriptor, rejoining
        self._reader = AllocationReader()
        self._rejections = Rejections(Path(f"/proc/self/fd/{descriptor}").readlink())
        self._commit: int | None = None  # the latest commit at the start of the last read
        self._stored: list[StoredAllocation] | Reason = []
        self._accepted: list[StoredAllocation] = []
        self._state = ClientState((), rejoining=rejoining)

    def read(self, now: float) -> ClientState | Reason:
        """Reads each commit once, and remembers the result, even a failure. Raises OSError."""
        try:
            database = bolt.Database(self._descriptor)
        except bolt.FormatError as error:
            return problems.STATE_DB_UNREADABLE.about(error=error)
        if (commit := database.commit) != self._commit:
            try:
                self._stored = self._reader.read(database)
            except bolt.FormatError as error:
                self._stored = problems.STATE_DB_UNREADABLE.about(error=error)
            self._commit = commit
        if isinstance(self._stored, Reason):
            return self._stored
        if (accepted := self._rejections.leave_out(self._stored, now)) != self._accepted:
            self._accepted = accepted
            self._state = replace(_client_state(accepted), rejoining=self._rejoining)
        return self._state


class StateFile:
    def __init__(self, agent_pid: int) -> None:
        self._pid = agent_pid
        self._file: StateDb | None = None
        self._next_search = -math.inf
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="holders")

    async def read(self) -> ClientState | Reason:
        """The file as it is now, or why it cannot be read. Reads end in the order they began."""
        return await asyncio.wrap_future(self._thread.submit(self._read))

    def _read(self) -> ClientState | Reason:
        now = time.monotonic()
        try:
            if not self._file and now >= self._next_search:
                self._file = self._open()
                self._next_search = now + _SEARCH_SECONDS
            return self._file.read(now) if self._file else problems.NO_STATE_DB
        except PermissionError as error:
            return problems.STATE_DB_DENIED.about(pid=self._pid, error=files.explain(error))
        except OSError as error:
            return problems.STATE_DB_UNREADABLE.about(error=files.explain(error))

    def _open(self) -> StateDb | None:
        """Opens it through the agent's own descriptor, so no setting has to name data_dir."""
        for link in Path(f"/proc/{self._pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed meanwhile
                if (path := link.readlink()).name == "state.db":
                    rejoining = agent_start.is_rejoining(self._pid, path.parent)
                    return StateDb(os.open(link, os.O_RDONLY | os.O_NONBLOCK), rejoining=rejoining)
        return None


def _client_state(allocations: Collection[StoredAllocation]) -> ClientState:
    holds = tuple(hold for allocation in allocations for hold in allocation.holds())
    tasks = tuple(stored.task for allocation in allocations for stored in allocation.live_tasks)
    limited = {hold.holder.alloc_id for hold in holds if hold.kind.is_gib}
    overrides = [(each.record.id, path) for each in allocations for path in each.cgroup_overrides]
    limited_tasks = [task for task in tasks if task.alloc_id in limited]
    return ClientState(holds, tasks, task_cgroups(limited_tasks, overrides))
