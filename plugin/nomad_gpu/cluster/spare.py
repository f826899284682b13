"""Makes sure that there is room for an allocation's replacement.

An allocation that waits on its node for a GPU is moved only to such room. So is a batch allocation
before Nomad 1.11.2, which takes a stopped one that it has not replaced for one that has finished.
If the replacement finds no room at once, the job ends, and is shown as complete. The fix is Nomad's
commit 0cef49eb41.
"""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from nomad_gpu.api.jobs import Job
from nomad_gpu.api.models import Allocation, NomadNode
from nomad_gpu.api.nomad import NomadClient, RefusedError
from nomad_gpu.cluster.scheduler import certainty, operators
from nomad_gpu.cluster.scheduler.needs import Needs, needs_of
from nomad_gpu.cluster.scheduler.obstacles import new_use
from nomad_gpu.cluster.scheduler.room import Room, Use, uses_by_node

_RISK = "this Nomad would end the job if it found no room"
_RECHECK_SECONDS = 15.0  # after finding no room, since a look reads every node and allocation


class SpareVerdict(NamedTuple):
    may_move: bool
    why_none: str | None  # None if there is room, though it may be too early to count on it


class _Look(NamedTuple):
    at: float
    why_none: str | None = None
    room: tuple[str, Use] | None = None  # a node's ID, and what the replacement would take there


class _Cluster(NamedTuple):
    sees_all: bool
    nodes: list[NomadNode]
    allocations: list[Allocation]

    @property
    def is_contested(self) -> bool:
        """Whether the scheduler has yet to replace an allocation that a drain or a stop moves."""
        return any(
            each.desired_transition.migrate and each.desired_status == "run" and any(each.devices)
            for each in self.allocations
        )


def loses_batch_jobs(nomad: NomadClient) -> bool:
    """A server whose version cannot be read is taken to be an old one."""
    try:
        versions = nomad.server_versions()
    except RefusedError:
        return True
    return not (versions and all(operators.text_holds("semver", v, ">= 1.11.2") for v in versions))


class Spare:
    """Looks for room, poll after poll. Call `look_again` before each poll and after each move.

    With `elsewhere`, the allocation's own node does not count.
    """

    def __init__(self, nomad: NomadClient, *, elsewhere: bool = False) -> None:
        self._nomad, self._elsewhere = nomad, elsewhere
        self._cluster: _Cluster | None = None
        self._looks: dict[str, _Look] = {}  # the last for each allocation, by its ID
        self._pretended: list[tuple[str, Use]] = []  # the room that a dry run's moves would take

    def look_again(self, alloc_ids: Collection[str]) -> None:
        """Forgets the cluster, and all allocations but these."""
        self._cluster = None
        self._looks = {key: look for key, look in self._looks.items() if key in alloc_ids}

    def check(self, allocation: Allocation, job: Job, now: float) -> SpareVerdict:
        """`now` is the time of the poll.

        The room must have been there at an earlier poll too. A GPU that has just come free goes
        to a job that waits for one, a moment later.
        """
        last = self._looks.get(allocation.id)
        if last and last.why_none and now - last.at < _RECHECK_SECONDS:
            return SpareVerdict(False, last.why_none)
        cluster = self._cluster = self._cluster or self._read()
        look = self._looks[allocation.id] = self._look(cluster, allocation, job, now)
        has_lasted = bool(look.room and last and last.room and last.at < now)
        return SpareVerdict(has_lasted and not cluster.is_contested, look.why_none)

    def pretend_moved(self, allocation: Allocation) -> None:
        if (look := self._looks.get(allocation.id)) and look.room:
            self._pretended.append(look.room)

    def _read(self) -> _Cluster:
        sees_all = self._nomad.sees_every_job()
        nodes = [node for node in self._nomad.nodes() if node.groups and not node.closed]
        return _Cluster(sees_all, nodes, list(self._nomad.allocations()))

    def _look(self, cluster: _Cluster, allocation: Allocation, job: Job, now: float) -> _Look:
        if not (group := job.group(allocation.task_group)):
            return _Look(now, "its job cannot be read")
        if not cluster.sees_all:
            return _Look(now, f"{_RISK}, and the token may not see what every namespace uses")
        needs = needs_of(job, group)
        if doubt := certainty.doubt(needs, group):
            return _Look(now, f"{_RISK}, which cannot be ruled out for a job with {doubt}")
        if any(self._nomad.queued(job).values()):
            return _Look(now, f"{_RISK}, and other allocations of the job wait for room")
        # The scheduler stops the allocation and replaces it in one plan, so its own room is free.
        uses = uses_by_node(other for other in cluster.allocations if other.id != allocation.id)
        for node_id, use in self._pretended:
            uses[node_id] = (*uses.get(node_id, ()), use)
        for node in cluster.nodes:
            if self._elsewhere and node.id == allocation.node_id:
                continue
            if room := self._room_on(node, uses.get(node.id, ()), needs):
                return _Look(now, room=(node.id, new_use(needs, room)))
        return _Look(now, f"{_RISK}, and no node has room for it")

    def _room_on(self, node: NomadNode, uses: tuple[Use, ...], needs: Needs) -> Room | None:
        """Only a node that suits in all else is read whole, which takes a request."""
        if not certainty.surely_fits(replace(needs, constraints=()), Room(node, uses)):
            return None
        whole = self._nomad.node(node.id)
        return room if whole and certainty.surely_fits(needs, room := Room(whole, uses)) else None
