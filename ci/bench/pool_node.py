"""The plugin on one node of the model. The product's own code makes every decision.

That code is `OnDemand` and `queueing.Call`. The rest of `State` would make the model four times
slower. It changes nothing while GPUs are sound and holders are known, which tests/bench checks.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from ci.bench.pool_jobs import GIB, GPUS
from nomad_gpu.gpu import model
from nomad_gpu.gpu.best_set import best_set
from nomad_gpu.node.queueing import Call
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.pool.holds import Hold, Holder, Task
from nomad_gpu.pool.ids import is_share, uuid_of
from nomad_gpu.pool.ledger import Ledger
from nomad_gpu.pool.listings import MEMORY_TYPE, kind_of
from nomad_gpu.pool.on_demand import OnDemand
from nomad_gpu.pool.shares import PoolGpu
from nomad_gpu.pool.stored import StoredLedger, StoredShares
from tests.support.state_rig import StateRig

H100S = {
    f"GPU-{n:08}": model.Gpu(f"GPU-{n:08}", n, "H100", memory_bytes=GIB * model.GIB)
    for n in range(GPUS)
}


class Group(NamedTuple):
    """What the scheduler uses of a device group."""

    type: str
    name: str
    healthy: list[str]
    spare: bool = False


class Allocation(NamedTuple):
    create_index: int
    type: str
    name: str
    ids: tuple[str, ...]


class Plugin:
    """With a `static` number, `memory_gpu_ids` has that many GPUs. Otherwise all are one pool."""

    def __init__(self, static: int | None) -> None:
        self._on_demand = OnDemand(StoredShares(), offering=static is None)
        self._snapshot = _started(static or 0)
        self._listed = [(listed, ()) for listed in self._snapshot.pool.listed]
        self._ledger = Ledger(StoredLedger())  # only to say what the servers know by now
        self._ledger.announce(-3600)
        self._holds: dict[int, list[Hold]] = {}
        self._calls: dict[int, tuple[Task, Call]] = {}
        self.read(0)

    @property
    def period(self) -> int:
        """The seconds between its reads of Nomad's state file, as `HolderService` has them."""
        view = self._on_demand.view
        return 1 if view.shares or view.withdrawn else 3

    @property
    def gpus(self) -> Mapping[str, PoolGpu]:
        return self._on_demand.view.gpus

    @property
    def contents(self) -> object:
        """All that can change in its Fingerprint message."""
        return self._on_demand.view.withdrawn, self._on_demand.view.groups

    def groups(self) -> Iterator[Group]:
        """In the order of that message."""
        view = self._on_demand.view
        for group in self._snapshot.pool.groups:
            members = (each for each in group.members if each.device.uuid not in view.withdrawn)
            yield Group(group.type, group.name, [key for each in members for key in each.ids])
        for shares in view.groups:
            healthy = [key for key, each in shares.ids.items() if not each.reasons]
            yield Group(MEMORY_TYPE, shares.name, healthy, shares.spare)

    def place(self, job: int, allocation: Allocation) -> None:
        """The client stores the allocation, and calls Reserve."""
        index, group_type, name, ids = allocation
        holder = Holder("default", "job", "main", str(index))
        kind = kind_of(group_type, name, ids[0])
        self._holds[job] = [
            Hold(holder, group_type, name, key, kind, task="main", create_index=index)
            for key in ids
        ]
        task = Task(str(index), "main", create_index=index, device_ids=ids, awaits_reserve=True)
        self._calls[job] = task, Call(ids)

    def end(self, job: int) -> None:
        del self._holds[job]

    def read(self, now: float) -> dict[int, tuple[str, ...]]:
        """Reads the state file. By job, the GPUs of each Reserve that ends: none if refused."""
        if self._on_demand.is_in_use:
            self._plan(now)
        answers = {}
        for job, (task, call) in list(self._calls.items()):
            if (gpus := self._answer(task.device_ids, call, now)) is not None:
                answers[job] = gpus
                del self._calls[job]
        return answers

    def _plan(self, now: float) -> None:
        holds = tuple(hold for some in self._holds.values() for hold in some)
        self._ledger.observe((), now, now)
        self._on_demand.observe(holds, ())
        self._on_demand.plan(self._listed, holds, _choose, self._ledger.servers_know, now)
        pool = replace(self._snapshot.pool, holds=holds, on_demand=self._on_demand.view)
        tasks = tuple(task for task, _ in self._calls.values())
        self._snapshot = replace(self._snapshot, pool=pool, tasks=tasks)

    def _answer(self, ids: tuple[str, ...], call: Call, now: float) -> tuple[str, ...] | None:
        """A whole job never waits here. If it had to, the figures would show an overbooked GPU."""
        if not is_share(ids[0]):
            return tuple(dict.fromkeys(map(uuid_of, ids)))
        if not all(map(self._snapshot.pool.lists, ids)):
            return ()
        if delay := call.share_delay(self._snapshot):
            return () if call.is_refused(delay, now) else None
        (share,) = call.shares(self._snapshot)
        assert share.gpu_uuid
        self._on_demand.serve([share.key], share.gpu_uuid)
        return (share.gpu_uuid,)


def _choose(uuids: list[str], count: int) -> list[str]:
    return [gpu.uuid for gpu in best_set([H100S[uuid] for uuid in uuids], count)]


@cache
def _started(by_the_gib: int) -> Snapshot:
    rig = StateRig(*H100S.values(), holds=[], memory_gpu_ids=list(H100S)[:by_the_gib])
    snapshot: Snapshot = rig.snapshot
    assert not snapshot.unhealthy
    return snapshot
