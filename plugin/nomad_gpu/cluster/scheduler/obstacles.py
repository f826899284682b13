"""What keeps one more allocation of a task group off one node."""

import re
from collections.abc import Callable, Collection, Iterator
from enum import StrEnum

from msgspec import Struct

from nomad_gpu.api.jobs import Constraint, DeviceRequest
from nomad_gpu.api.models import DeviceId, NomadNode
from nomad_gpu.cluster.scheduler import amounts, devices, node_constraints, operators
from nomad_gpu.cluster.scheduler.amounts import Amounts, Resource
from nomad_gpu.cluster.scheduler.devices import Choice, GroupMatch
from nomad_gpu.cluster.scheduler.needs import Distinct, Feature, Needs
from nomad_gpu.cluster.scheduler.room import Room, Use


class Check(StrEnum):
    """What a node can fail, from the most lasting to the most passing."""

    DEVICE_NAME = "device-name"
    DEVICE_CONSTRAINT = "device-constraint"
    DEVICE_COUNT = "device-count"
    DEVICES_TOGETHER = "devices-together"
    CONSTRAINT = "constraint"
    FEATURE = "feature"
    CAPACITY = "capacity"
    KEPT_PORT = "kept-port"
    DATACENTER = "datacenter"
    NODE_POOL = "node-pool"
    CLOSED = "closed"
    DISTINCT = "distinct"
    HEALTH = "health"
    FREE_DEVICES = "free-devices"
    FREE_TOGETHER = "free-together"
    FREE_RESOURCE = "free-resource"
    FREE_PORT = "free-port"

    @property
    def rank(self) -> int:
        return _RANKS[self]


_RANKS = {check: rank for rank, check in enumerate(Check)}


class Obstacle(Struct, frozen=True, omit_defaults=True):
    """A check that a node fails, and the part of the task group that it fails it for."""

    check: Check
    block: int | None = None
    constraint: Constraint | None = None  # None if a block's constraints fail only together
    feature: Feature | None = None
    resource: Resource | None = None
    port: int | None = None
    has: int | None = None  # how many device IDs, or how much of the resource, the node has


def obstacles(needs: Needs, room: Room, cluster: Collection[Room]) -> list[Obstacle]:
    """In the order of `Check`, with at most one for each block and resource. Empty if it fits.

    `cluster` has every node that holds an allocation of the job.
    """
    found = [*_of_devices(needs, room), *_of_node(needs, room), *_of_resources(needs, room)]
    found += (
        Obstacle(Check.DISTINCT, constraint=distinct.constraint)
        for distinct in needs.distinct
        if not _is_distinct(distinct, needs, room, cluster)
    )
    if needs.job.is_system and any(_is_own(use, needs) for use in room.uses):
        found.append(Obstacle(Check.DISTINCT))
    return sorted(found, key=lambda obstacle: obstacle.check.rank)


def new_use(needs: Needs, room: Room) -> Use:
    """What one more allocation would take of a node that has no obstacle."""
    device_ids = devices.assign(free_choices(needs, room), room.overlaps) or frozenset()
    return Use(needs.job.key, needs.group, False, device_ids, _asked(needs, room.node), needs.ports)


def free_choices(needs: Needs, room: Room) -> list[Choice]:
    held = room.held
    return choices(needs, room.node, lambda match: match.healthy - held)


def choices(
    needs: Needs, node: NomadNode, usable: Callable[[GroupMatch], frozenset[DeviceId]]
) -> list[Choice]:
    return [
        Choice(request.count, [usable(match) for match in devices.matches(request, node)])
        for request in needs.blocks.values()
    ]


def _of_devices(needs: Needs, room: Room) -> list[Obstacle]:
    of_blocks = (_of_block(number, request, room) for number, request in needs.blocks.items())
    found = list(filter(None, of_blocks))
    if len(needs.blocks) < 2 or any(each.check.rank <= Check.DEVICE_COUNT.rank for each in found):
        return found
    if devices.assign(choices(needs, room.node, lambda match: match.ids), room.overlaps) is None:
        return [Obstacle(Check.DEVICES_TOGETHER), *found]
    if not found and devices.assign(free_choices(needs, room), room.overlaps) is None:
        return [Obstacle(Check.FREE_TOGETHER)]
    return found


def _of_block(number: int, request: DeviceRequest, room: Room) -> Obstacle | None:
    """Why the node could not serve this block, even if it were the only one."""
    if not (groups := devices.named(request.name, room.node)):
        return Obstacle(Check.DEVICE_NAME, number)
    if not (matches := devices.matches(request, room.node)):
        unmet = (
            constraint
            for constraint in request.constraints or ()
            if not any(devices.match(group, [constraint]) for group in groups)
        )
        return Obstacle(Check.DEVICE_CONSTRAINT, number, next(unmet, None))
    held = room.held
    for check, most in (
        (Check.DEVICE_COUNT, max(len(match.ids) for match in matches)),
        (Check.HEALTH, max(len(match.healthy) for match in matches)),
        (Check.FREE_DEVICES, max(len(match.healthy - held) for match in matches)),
    ):
        if not 1 <= request.count <= most:  # the scheduler refuses a count of 0
            return Obstacle(check, number, has=most)
    return None


def _of_node(needs: Needs, room: Room) -> Iterator[Obstacle]:
    node = room.node
    for constraint in needs.constraints:
        if not (constraint in room.provided or node_constraints.admits_node(constraint, node)):
            yield Obstacle(Check.CONSTRAINT, constraint=constraint)
    for feature in needs.features:
        if not room.has(feature):
            yield Obstacle(Check.FEATURE, feature=feature)
    patterns = (".*".join(map(re.escape, name.split("*"))) for name in needs.datacenters)
    if not any(operators.text_holds("regexp", node.datacenter, f"^{each}$") for each in patterns):
        yield Obstacle(Check.DATACENTER)
    if needs.node_pool not in ("", "all", node.node_pool):
        yield Obstacle(Check.NODE_POOL)
    if node.closed:
        yield Obstacle(Check.CLOSED)


def _of_resources(needs: Needs, room: Room) -> Iterator[Obstacle]:
    capacity, free = available(needs, Room(room.node)), available(needs, room)
    for resource, asked in needs.amounts.items():
        if asked > capacity[resource]:
            yield Obstacle(Check.CAPACITY, resource=resource, has=capacity[resource])
        elif asked > free[resource]:
            yield Obstacle(Check.FREE_RESOURCE, resource=resource, has=free[resource])
    for port in sorted(needs.ports):
        if room.keeps(port):
            yield Obstacle(Check.KEPT_PORT, port=port)
        elif any(port in use.ports for use in room.uses):
            yield Obstacle(Check.FREE_PORT, port=port)


def available(needs: Needs, room: Room) -> Amounts:
    """The most of each resource that the group could ask for. Its cores take CPU with them."""
    free = room.free
    if (cores := needs.amounts[Resource.CORES]) and (mhz := amounts.core_mhz(room.node)):
        free[Resource.CORES] = min(free[Resource.CORES], free[Resource.CPU] // mhz)
        free[Resource.CPU] -= min(cores, free[Resource.CORES]) * mhz
    return free


def _asked(needs: Needs, node: NomadNode) -> Amounts:
    of_cores = needs.amounts[Resource.CORES] * amounts.core_mhz(node)
    return needs.amounts + Amounts({Resource.CPU: of_cores})


def _is_own(use: Use, needs: Needs, *, job_wide: bool = False) -> bool:
    return use.job == needs.job.key and (job_wide or use.group == needs.group)


def _is_distinct(distinct: Distinct, needs: Needs, room: Room, cluster: Collection[Room]) -> bool:
    constraint, job_wide = distinct
    if constraint.operand == "distinct_hosts":
        return not any(_is_own(use, needs, job_wide=job_wide) for use in room.uses)
    if (value := node_constraints.resolve(constraint.left, room.node)) is None:
        return False
    alike = (
        other for other in cluster if node_constraints.resolve(constraint.left, other.node) == value
    )
    count = sum(
        _is_own(use, needs, job_wide=job_wide) and not use.stopping
        for other in alike
        for use in other.uses
    )
    return count < int(constraint.right if constraint.right.isdecimal() else 1)
