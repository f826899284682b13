"""A model of Nomad's servers and clients in front of the plugin, and an ideal pool beside them.

Each job is a batch job of one task, which asks for CPU and RAM in proportion to its GPU memory. So
those never run out first. The sources cited are Nomad 1.11.3's.
"""

import heapq
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import ceil

from ci.bench.pool_jobs import GIB, GPUS, Ask, Job, Outcome, Run
from ci.bench.pool_node import Allocation, Group, Plugin
from nomad_gpu.pool.listings import GPU_TYPE
from nomad_gpu.pool.pool import SERVER_DELAY_SECONDS

# From placement to Reserve, from its response to the task's start, and from the task's end until
# the servers count its IDs as free.
TO_RESERVE, TO_START, TO_REPORT = 0.1, 0.1, 0.25
WRITE_DELAY = 5, 10  # a client gathers changes for this long (watchNodeUpdates, client/client.go)
NODES_SCORED = 2  # for a batch job, of those that have room (scheduler/feasible/stack.go)


class Cluster:
    """A clock, and a queue from which the oldest job that fits goes next, as Nomad's does."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs, self.now, self.outcome = jobs, 0.0, Outcome([], [])
        self._coming: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._waiting: dict[Ask, deque[int]] = defaultdict(deque)

    def run(self) -> Outcome:
        for number, job in enumerate(self.jobs):
            self.at(job.arrives, partial(self._submit, number))
        while self._coming:
            self.now, _, action = heapq.heappop(self._coming)
            action()
        return self.outcome

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._coming, (time, next(self._order), action))

    def place(self, number: int) -> bool:
        """Places the job if it fits, and says whether it did."""
        raise NotImplementedError

    def unblock(self) -> None:
        queues = [queue for queue in self._waiting.values() if queue]
        while queues:
            oldest = min(queues, key=lambda queue: queue[0])
            if fits := self.place(oldest[0]):
                oldest.popleft()
            if not (fits and oldest):
                queues.remove(oldest)

    def _submit(self, number: int) -> None:
        queue = self._waiting[self.jobs[number].ask]
        if queue or not self.place(number):
            queue.append(number)


class Ideal(Cluster):
    """One scheduler that sees every GPU at once, and takes the tightest fit in the cluster. Like
    Nomad's, it knows nothing of the future and moves no task."""

    def __init__(self, jobs: Sequence[Job], nodes: int) -> None:
        super().__init__(jobs)
        self._room = [[GIB] * GPUS for _ in range(nodes)]

    def place(self, number: int) -> bool:
        job = self.jobs[number]
        gpus, gib = (job.ask.number, GIB) if job.ask.whole else (1, job.ask.number)
        options = []
        for node, room in enumerate(self._room):
            fitting = sorted((free, gpu) for gpu, free in enumerate(room) if free >= gib)[:gpus]
            if len(fitting) == gpus:
                options.append((fitting[0][0], room.count(GIB), node, [gpu for _, gpu in fitting]))
        if not options:
            return False
        *_, node, chosen = min(options)
        for gpu in chosen:
            self._room[node][gpu] -= gib
        ended = self.now + job.seconds
        self.outcome.runs.append(Run(job, node, tuple(map(str, chosen)), self.now, self.now, ended))
        self.at(ended, partial(self._free, node, chosen, gib))
        return True

    def _free(self, node: int, gpus: list[int], gib: int) -> None:
        for gpu in gpus:
            self._room[node][gpu] += gib
        self.unblock()


@dataclass
class _Node:
    number: int
    plugin: Plugin
    sent: object  # the contents of the plugin's last message
    groups: list[Group] = field(default_factory=list)  # as the servers know them
    free: dict[str, list[str]] = field(default_factory=dict)  # by group, healthy and not held
    allocations: dict[int, Allocation] = field(default_factory=dict)  # by job
    gib: int = 0  # of those allocations
    will_write: bool = False
    reads: set[float] = field(default_factory=set)  # when the plugin will read the state file


class Nomad(Cluster):
    """`static` has, for each node, the number of GPUs in `memory_gpu_ids`, or None for one pool.
    With `affinity`, shares prefer any group to the spare."""

    def __init__(
        self,
        jobs: Sequence[Job],
        static: Sequence[int | None],
        seed: int,
        *,
        affinity: bool = False,
    ) -> None:
        super().__init__(jobs)
        self._rng, self._affinity = random.Random(f"Nomad {seed}"), affinity
        self._placed: dict[int, float] = {}
        self.nodes = [_Node(n, p, p.contents) for n, p in enumerate(map(Plugin, static))]
        for node in self.nodes:
            self._register(node)

    def place(self, number: int) -> bool:
        ask = self.jobs[number].ask

        def with_room(node: _Node, groups: Iterable[Group]) -> list[Group]:
            of_type = (group for group in groups if (group.type == GPU_TYPE) == ask.whole)
            return [group for group in of_type if len(node.free[group.name]) >= ask.number]

        def liked(group: Group) -> bool:
            return self._affinity and not group.spare

        if not (nodes := [node for node in self.nodes if with_room(node, node.groups)]):
            return False
        # Of groups that score alike, the last one wins (createOffer, scheduler/feasible/device.go).
        offers = [
            (node, max(reversed(with_room(node, self._in_map_order(node.groups))), key=liked))
            for node in self._rng.sample(nodes, min(len(nodes), NODES_SCORED))
        ]
        # A met affinity scores 1, and bin packing scores a node from 0 to 1 by how full it is.
        node, group = max(offers, key=lambda offer: (liked(offer[1]), offer[0].gib))
        self._rng.shuffle(free := node.free[group.name])
        ids = tuple(free.pop() for _ in range(ask.number))
        node.allocations[number] = Allocation(len(self._placed), group.type, group.name, ids)
        node.gib += ask.gib
        self._placed[number] = self.now
        self.at(self.now + TO_RESERVE, partial(self._reserve, node, number))
        return True

    def _in_map_order(self, groups: list[Group]) -> list[Group]:
        """Go walks up to eight keys in the order of insertion, from a random one of eight places
        and around. It hashes more than that with a random seed (internal/runtime/maps)."""
        if len(groups) > 8:
            return self._rng.sample(groups, len(groups))
        start = self._rng.randrange(8)
        return groups[start:] + groups[:start]

    def _reserve(self, node: _Node, number: int) -> None:
        node.plugin.place(number, node.allocations[number])
        self._read(node)

    def read_soon(self, node: _Node) -> None:
        """Has the plugin make its next periodic read. To save time, the model makes only two for
        each change: the next one, and the first by which the servers must know of it."""
        time = ceil(self.now / node.plugin.period) * node.plugin.period
        if time not in node.reads:
            node.reads.add(time)
            self.at(time, partial(self._read, node))

    def _read(self, node: _Node) -> None:
        node.reads.discard(self.now)
        before = node.plugin.gpus
        for number, gpus in node.plugin.read(self.now).items():
            job, started = self.jobs[number], self.now + TO_START
            ended = started + job.seconds if gpus else self.now
            if gpus:
                run = Run(job, node.number, gpus, self._placed[number], started, ended)
                self.outcome.runs.append(run)
            self.at(ended, partial(self._end, node, number))
        changed = (contents := node.plugin.contents) != node.sent
        if changed or node.plugin.gpus != before:
            self.at(self.now + SERVER_DELAY_SECONDS, partial(self.read_soon, node))
        if changed:
            node.sent = contents
            if not node.will_write:
                node.will_write = True
                self.at(self.now + self._rng.uniform(*WRITE_DELAY), partial(self._write, node))

    def _end(self, node: _Node, number: int) -> None:
        node.plugin.end(number)
        self.read_soon(node)
        self.at(self.now + TO_REPORT, partial(self._free, node, number))

    def _free(self, node: _Node, number: int) -> None:
        allocation = node.allocations.pop(number)
        node.gib -= self.jobs[number].ask.gib
        for group in node.groups:
            if group.name == allocation.name:
                node.free[group.name] += (key for key in allocation.ids if key in group.healthy)
        self.unblock()

    def _write(self, node: _Node) -> None:
        node.will_write = False
        self.outcome.writes.append(self.now)
        self._register(node)
        self.unblock()

    def _register(self, node: _Node) -> None:
        held = {key for allocation in node.allocations.values() for key in allocation.ids}
        node.groups = list(node.plugin.groups())
        node.free = {g.name: [key for key in g.healthy if key not in held] for g in node.groups}
