"""The statements that `why` makes: which nodes have which obstacle, and who is in the way."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu.api.jobs import Constraint, DeviceRequest
from nomad_gpu.api.models import NodeDeviceGroup
from nomad_gpu.cluster.scheduler import devices, node_constraints
from nomad_gpu.cluster.scheduler.needs import Needs
from nomad_gpu.cluster.scheduler.obstacles import Check, Obstacle
from nomad_gpu.cluster.scheduler.room import JobKey, Room, Use
from nomad_gpu.cluster.why import constraint_hints
from nomad_gpu.cluster.why.names import lasting_name, name_some
from nomad_gpu.cluster.why.remedies import is_by_the_gib
from nomad_gpu.cluster.why.steps import UNITS

_ONE_GROUP = "a device block takes all of its GPUs from one device group (as a rule, one model)"


class Statement(Struct, frozen=True):
    """Each of these nodes has this obstacle. Its `has` is the most that any of them has."""

    obstacle: Obstacle
    node_ids: tuple[str, ...]
    holders: frozenset[JobKey | None] = frozenset()  # they have some of what is not free


def gather(needs: Needs, first_obstacles: Iterable[tuple[Room, Obstacle]]) -> list[Statement]:
    """Merges the nodes that have the same obstacle. Those nearest to fitting come first."""
    alike = defaultdict(list)
    for room, obstacle in first_obstacles:
        alike[replace(obstacle, has=None)].append((room, obstacle.has))
    found = [
        Statement(
            replace(obstacle, has=max((has for _, has in pairs if has is not None), default=None)),
            tuple(room.node.id for room, _ in pairs),
            frozenset(use.job for room, _ in pairs for use in _in_the_way(obstacle, needs, room)),
        )
        for obstacle, pairs in alike.items()
    ]
    return sorted(found, key=lambda finding: -finding.obstacle.check.rank)


def mistake(finding: Statement, needs: Needs, rooms: Collection[Room]) -> str | None:
    """What is wrong with the finding's constraint, if no node could meet it as it is written."""
    obstacle = finding.obstacle
    if not (constraint := obstacle.constraint):
        return None
    if obstacle.block is not None:
        found = constraint_hints.mistake(constraint, _named(needs.blocks[obstacle.block], rooms))
        return found.problem if found else None
    if obstacle.check is Check.CONSTRAINT and constraint_hints.is_for_devices(constraint):
        return "${device.…} means nothing outside a device block"
    return None


def describe(finding: Statement, needs: Needs, cluster: Mapping[str, Room]) -> str:
    obstacle, rooms = finding.obstacle, [cluster[node_id] for node_id in finding.node_ids]
    if problem := mistake(finding, needs, cluster.values()):
        return f"`{obstacle.constraint}` can never hold: {problem}"
    if states := name_some(filter(None, (_state(obstacle.check, room) for room in rooms))):
        return states
    if obstacle.block is None:
        words = _of_group(obstacle, needs, rooms)
    else:
        words = _of_block(obstacle, needs.blocks[obstacle.block], rooms)
    if finding.holders:
        names = ("/".join(job) if job else "jobs of other namespaces" for job in finding.holders)
        words += f"; in use by {name_some(names)}"
    return f"on {name_some(room.node.name for room in rooms)}, {words}"


def _state(check: Check, room: Room) -> str | None:
    node = room.node
    return {
        Check.CLOSED: f"{node.name} is {node.closed}",
        Check.DATACENTER: f"{node.name} is in datacenter {node.datacenter}",
        Check.NODE_POOL: f"{node.name} is in node pool {node.node_pool}",
    }.get(check)


def _of_block(obstacle: Obstacle, request: DeviceRequest, rooms: Collection[Room]) -> str:
    if obstacle.check is Check.DEVICE_NAME:
        names = name_some(lasting_name(group) for room in rooms for group in room.node.groups)
        return f'no device is named "{request.name}" (there is {names})'
    if obstacle.check is Check.DEVICE_CONSTRAINT:
        groups = _named(request, rooms)
        with_values = " and ".join(
            f"`{constraint}` (there is {constraint_hints.values(constraint, groups)})"
            for constraint in (
                [obstacle.constraint] if obstacle.constraint else request.constraints or ()
            )
        )
        return f'no device named "{request.name}" meets {with_values}'
    if not request.count:
        return "Nomad refuses a count of 0"
    in_gib = all(is_by_the_gib(request, room) for room in rooms)
    rule = "count is GiB of one GPU" if in_gib else _ONE_GROUP
    state = {Check.HEALTH: " healthy", Check.FREE_DEVICES: " free"}.get(obstacle.check, "")
    words = f"{rule}, and none that suits it has more than {obstacle.has}{state}"
    if not obstacle.has:
        words = f"no device that suits it is{state}"
    if obstacle.check is not Check.HEALTH:
        return words
    reasons = (
        instance.health_description or "no reason is given"
        for room in rooms
        for match in devices.matches(request, room.node)
        for instance in match.group.instances or ()
        if (match.group.key, instance.id) in match.ids and not instance.healthy
    )
    return f"{words}: {name_some(reasons)}"


def _of_group(obstacle: Obstacle, needs: Needs, rooms: Collection[Room]) -> str:
    check = obstacle.check
    if obstacle.constraint:
        return _of_constraint(obstacle.constraint, rooms)
    if obstacle.resource:
        asked = f"{needs.amounts[obstacle.resource]} {UNITS[obstacle.resource]}"
        state = "is free" if check is Check.FREE_RESOURCE else "a node has for tasks"
        return f"it needs {asked}, and the most that {state} is {obstacle.has}"
    return {
        Check.FEATURE: f"there is no working {obstacle.feature}",
        Check.KEPT_PORT: f"the node keeps port {obstacle.port} for itself",
        Check.FREE_PORT: f"port {obstacle.port} is taken",
        Check.DISTINCT: "it is placed already",
        Check.DEVICES_TOGETHER: "there are devices for each block, but not for all at once",
        Check.FREE_TOGETHER: "devices are free for each block, but not for all at once",
    }[check]


def _of_constraint(constraint: Constraint, rooms: Collection[Room]) -> str:
    if constraint.operand == "distinct_hosts":
        return "the job has an allocation already, and distinct_hosts allows no second"
    target = constraint.left if constraint.left.startswith("${") else constraint.right
    values = (node_constraints.resolve(target, room.node) for room in rooms)
    there_is = f"(there is {name_some('unset' if each is None else each for each in values)})"
    if constraint.operand == "distinct_property":
        return f"distinct_property allows no more allocations for {target} {there_is}"
    return f"`{constraint}` does not hold {there_is}"


def _named(request: DeviceRequest, rooms: Iterable[Room]) -> list[NodeDeviceGroup]:
    return [group for room in rooms for group in devices.named(request.name, room.node)]


def _in_the_way(obstacle: Obstacle, needs: Needs, room: Room) -> Iterator[Use]:
    if obstacle.check in (Check.FREE_DEVICES, Check.FREE_TOGETHER):
        wanted = {
            device_id
            for number, request in needs.blocks.items()
            if obstacle.block in (None, number)
            for match in devices.matches(request, room.node)
            if len(match.healthy) >= request.count
            for device_id in match.healthy
        }
        yield from (use for use in room.uses if use.devices & wanted)
    elif obstacle.check is Check.FREE_RESOURCE and obstacle.resource:
        yield from (use for use in room.uses if use.amounts[obstacle.resource])
    elif obstacle.check is Check.FREE_PORT:
        yield from (use for use in room.uses if obstacle.port in use.ports)
