"""Which of a node's device IDs the scheduler may give to `device` blocks."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from nomad_gpu.api.jobs import Constraint, DeviceRequest
from nomad_gpu.api.models import DeviceId, NodeDeviceGroup, NomadNode
from nomad_gpu.cluster.scheduler.device_constraints import IDS, admits_group, admits_id
from nomad_gpu.cluster.scheduler.room import Overlaps

_MAX_CHOICES = 2000  # that `assign` tries. Only dozens of blocks of unlike sizes need more


class GroupMatch(NamedTuple):
    """The IDs of one device group that have a block's name and meet its constraints."""

    group: NodeDeviceGroup
    ids: frozenset[DeviceId]
    healthy: frozenset[DeviceId]


class Choice(NamedTuple):
    """A block is filled with `size` IDs from any one of `sets`."""

    size: int
    sets: list[frozenset[DeviceId]]


def has_name(group: NodeDeviceGroup, name: str) -> bool:
    """`name` is TYPE, VENDOR/TYPE or VENDOR/TYPE/MODEL. An empty part matches anything."""
    parts = name.split("/", 2)
    wanted = parts if len(parts) > 1 else ["", *parts]
    return all(part in ("", actual) for part, actual in zip(wanted, group.key, strict=False))


def named(name: str, node: NomadNode) -> list[NodeDeviceGroup]:
    return [group for group in node.groups if group.instances and has_name(group, name)]


def match(group: NodeDeviceGroup, constraints: Collection[Constraint]) -> GroupMatch | None:
    """None if no ID of the group meets all of the constraints."""
    if not all(admits_group(constraint, group) for constraint in constraints):
        return None
    instances = group.instances or []
    for constraint in constraints:
        if IDS in (constraint.left, constraint.right):
            instances = [each for each in instances if admits_id(constraint, group, each.id)]
    key = group.key
    ids = frozenset((key, instance.id) for instance in instances)
    healthy = frozenset((key, instance.id) for instance in instances if instance.healthy)
    return GroupMatch(group, ids, healthy) if ids else None


def matches(request: DeviceRequest, node: NomadNode) -> list[GroupMatch]:
    constraints = request.constraints or ()
    return list(filter(None, (match(group, constraints) for group in named(request.name, node))))


def assign(choices: Sequence[Choice], overlaps: Overlaps) -> frozenset[DeviceId] | None:
    """IDs that fill all of these blocks at once, or None if there are none.

    The scheduler takes any group that suits a block and never goes back, so it can miss them.
    """

    def ways(number: int, taken: frozenset[DeviceId]) -> Iterator[frozenset[DeviceId]]:
        size, sets = choices[number]
        later = [ids - taken for choice in choices[number + 1 :] for ids in choice.sets]
        tried = set()
        for free in (ids - taken for ids in sets):
            # Two sets that are alike to every later block lead to the same result.
            common = (len(free & ids) for ids in later)
            likeness = len(free), tuple(filter(None, common)), _wanted_by(free, choices)
            if len(free) >= size and likeness not in tried:
                tried.add(likeness)
                spared = sorted(free, key=lambda each: (sum(each in ids for ids in later), each))
                yield taken.union(spared[:size], *(overlaps.get(i, ()) for i in spared[:size]))

    stack = [(0, frozenset[DeviceId]())]
    for _ in range(_MAX_CHOICES):
        if not stack:
            break
        number, taken = stack.pop()
        if number == len(choices):
            return taken
        stack += ((number + 1, more) for more in ways(number, taken))
    return None


def always_fit(choices: Sequence[Choice]) -> bool:
    """True only if the scheduler fills all of these blocks, whichever groups it tries first."""

    def is_safe(number: int, ids: frozenset[DeviceId]) -> bool:
        rivals = (choice for choice in choices[:number] if any(ids & each for each in choice.sets))
        return len(ids) - sum(rival.size for rival in rivals) >= choices[number].size

    return all(any(is_safe(n, ids) for ids in choice.sets) for n, choice in enumerate(choices))


def _wanted_by(free: frozenset[DeviceId], choices: Sequence[Choice]) -> tuple[bool, ...]:
    return tuple(any(free & ids for ids in choice.sets) for choice in choices)
