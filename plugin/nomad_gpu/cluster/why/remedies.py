"""The steps that make room for one more allocation on one node."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from nomad_gpu.api.jobs import Constraint, DeviceRequest
from nomad_gpu.cluster.scheduler import devices, node_constraints
from nomad_gpu.cluster.scheduler.amounts import Resource
from nomad_gpu.cluster.scheduler.needs import Needs
from nomad_gpu.cluster.scheduler.obstacles import Check, Obstacle, available, choices, obstacles
from nomad_gpu.cluster.scheduler.room import JobKey, Room
from nomad_gpu.cluster.why import constraint_hints, steps
from nomad_gpu.cluster.why.names import nearest_device
from nomad_gpu.cluster.why.steps import JobStep, Step
from nomad_gpu.pool.ids import is_mig_device, is_slot, uuid_in_description, uuid_of
from nomad_gpu.pool.listings import GPU_TYPE, MEMORY_TYPE

# Nomad adds constraints on these for what a job uses, so the job's file has none to remove. See
# nomad/job_endpoint_hooks.go.
_IMPLIED = (
    "${attr.consul.", "${attr.nomad.", "${attr.os.signals}", "${attr.plugins.", "${attr.vault.",
)  # fmt: skip


def make_room(
    needs: Needs, room: Room, cluster: Collection[Room], *, may_edit: bool
) -> list[Step] | None:
    """None if there are no such steps, as when the job's own allocations fill the node.

    Without `may_edit`, the only edit of the job is to let its allocations share a node.
    """
    taken: list[Step] = []
    while found := obstacles(needs, room, cluster):
        first = found[0]
        if first.check.rank >= Check.HEALTH.rank:
            freeing = _fewest_to_free(needs, room, cluster)
            return None if freeing is None else taken + freeing
        more = _remove(first, needs, room)
        is_edit = any(isinstance(step, JobStep) for step in more)
        if (
            not more
            or more[-1] in taken
            or (is_edit and not may_edit and first.check != Check.DISTINCT)
        ):
            return None
        needs, room = take(more, needs, room)
        taken += more
    return taken


def take(some_steps: Iterable[Step], needs: Needs, room: Room) -> tuple[Needs, Room]:
    for step in some_steps:
        needs, room = step.change_needs(needs), step.change_room(room)
    return needs, room


def is_by_the_gib(request: DeviceRequest, room: Room) -> bool:
    groups = devices.named(request.name, room.node)
    return bool(groups) and all(group.type == MEMORY_TYPE for group in groups)


def name_for_mig(request: DeviceRequest, room: Room) -> str | None:
    """For a block that asks for whole GPUs, the name under which this node's MIG devices would
    serve it, as they did when they had the same type."""
    parts = request.name.split("/", 2)
    # A CUDA process uses only one MIG device, so several are no substitute for as many GPUs.
    is_for_mig = any(each.left == "${device.attr.mig}" for each in request.constraints or ())
    if request.count > 1 and not (is_for_mig or parts[2:]):
        return None
    position = min(len(parts), 2) - 1  # that of the type
    for group in room.node.groups if parts[position] == GPU_TYPE else ():
        if group.type != GPU_TYPE and any(is_mig_device(i.id) for i in group.instances or ()):
            name = "/".join([*parts[:position], group.type, *parts[position + 1 :]])
            matches = devices.matches(replace(request, name=name), room.node)
            if any(match.group is group and len(match.ids) >= request.count for match in matches):
                return name
    return None


def _remove(obstacle: Obstacle, needs: Needs, room: Room) -> list[Step]:
    """Steps against an obstacle that does not pass by itself. Empty if there are none."""
    node, check = room.node, obstacle.check
    if obstacle.block is not None:
        return _for_block(obstacle, obstacle.block, needs.blocks[obstacle.block], room)
    if check is Check.DISTINCT and any(
        use.stopping and use.job == needs.job.key for use in room.uses
    ):
        return [steps.EndJob(needs.job.key, only_stopping=True)]
    if obstacle.constraint:
        return [_for_node_constraint(obstacle.constraint, needs, room)]
    if obstacle.feature:
        return [steps.Provide(node.id, node.name, obstacle.feature)]
    if obstacle.port:
        return [steps.ChangePort(obstacle.port)]
    if obstacle.resource:
        return _reduce(obstacle.resource, obstacle.has or 0, needs, room)
    is_ineligible = node.scheduling_eligibility != "eligible"
    # One group's pool is every group's, so only "all" is sure to suit the others too.
    pool = node.node_pool if len(needs.job.task_groups or ()) == 1 else "all"
    if check is Check.DEVICES_TOGETHER:
        return _shrink_a_block(needs, room)
    by_check: dict[Check, list[Step]] = {
        Check.DATACENTER: [steps.AddDatacenter(node.datacenter)],
        Check.NODE_POOL: [steps.SetNodePool(pool)],
        Check.CLOSED: [
            steps.OpenNode(node.id, node.name, node.status != "ready", node.drain, is_ineligible)
        ],
    }
    return by_check.get(check, [])


def _for_block(obstacle: Obstacle, number: int, request: DeviceRequest, room: Room) -> list[Step]:
    if obstacle.check is not Check.DEVICE_COUNT and (name := name_for_mig(request, room)):
        return [steps.RenameDevice(number, request.name, name)]
    if obstacle.check is Check.DEVICE_NAME:
        return list(_rename(number, request, room))
    if obstacle.check is Check.DEVICE_COUNT:
        return [_largest_count(number, request, room)]
    groups = devices.named(request.name, room.node)
    if not (old := obstacle.constraint):  # they fail only together
        return [steps.ChangeConstraint((request.constraints or [])[-1], number)]
    if new := constraint_hints.corrected(old, groups):
        return [steps.ChangeConstraint(old, number, new, number)]
    is_for_nodes = old.left.startswith("${") and not constraint_hints.is_for_devices(old)
    if is_for_nodes and node_constraints.admits_node(old, room.node):
        return [steps.ChangeConstraint(old, number, old, None)]
    return [steps.ChangeConstraint(old, number)]


def _rename(number: int, request: DeviceRequest, room: Room) -> Iterator[Step]:
    if not (groups := [group for group in room.node.groups if group.instances]):
        return
    name = nearest_device(request.name, groups) or "/".join(groups[0].key[:2])
    yield steps.RenameDevice(number, request.name, name)
    # Between whole GPUs and GiB, the old count would mean something else.
    renamed, was_in_gib = replace(request, name=name, constraints=None), MEMORY_TYPE in request.name
    if is_by_the_gib(renamed, room) and not was_in_gib:
        yield _largest_count(number, renamed, room)
    elif was_in_gib and not is_by_the_gib(renamed, room):
        yield steps.SetDeviceCount(number, name, 1)


def _largest_count(number: int, request: DeviceRequest, room: Room) -> Step:
    """As many as are free, which spares other jobs. If none is, as many as there are."""
    matches, held = devices.matches(request, room.node), room.held
    free = max(len(match.healthy - held) for match in matches)
    count = (free or max(len(match.ids) for match in matches)) if request.count else 1
    return steps.SetDeviceCount(number, request.name, count, is_by_the_gib(request, room))


def _reduce(resource: Resource, capacity: int, needs: Needs, room: Room) -> list[Step]:
    """To what is free, which spares other jobs, unless that is too little to be of use."""
    cores, free = needs.amounts[Resource.CORES], available(needs, room)[resource]
    if resource is Resource.CPU and cores and not capacity:  # its cores leave other tasks none
        return [steps.Reduce(Resource.CORES, cores - 1)]
    at_most = free if free >= capacity / 4 else capacity
    return [steps.Reduce(resource, at_most)] if at_most or resource is Resource.CORES else []


def _shrink_a_block(needs: Needs, room: Room) -> list[Step]:
    """Lowers the count of the first block for which the earlier ones leave too few."""
    wanted = choices(needs, room.node, lambda match: match.ids)
    for position, (number, request) in enumerate(needs.blocks.items()):
        for count in range(request.count, -1, -1):
            last = [wanted[position]._replace(size=count)] if count else []
            if devices.assign([*wanted[:position], *last], room.overlaps) is not None:
                break
        if count < request.count:
            return [steps.SetDeviceCount(number, request.name, count, is_by_the_gib(request, room))]
    return []


def _for_node_constraint(constraint: Constraint, needs: Needs, room: Room) -> Step:
    if constraint.left.startswith(_IMPLIED) and constraint in needs.constraints:
        return steps.Provide(room.node.id, room.node.name, constraint)
    if constraint_hints.is_for_devices(constraint):
        for number, request in needs.blocks.items():
            groups = [match.group for match in devices.matches(request, room.node)]
            if new := constraint_hints.corrected(constraint, groups):
                return steps.ChangeConstraint(constraint, None, new, number)
    return steps.ChangeConstraint(constraint, None)


def _fewest_to_free(needs: Needs, room: Room, cluster: Collection[Room]) -> list[Step] | None:
    """GPUs to fix and jobs to wait for, of which none can be left out."""

    def is_enough(some_steps: list[Step]) -> bool:
        return not obstacles(*take(some_steps, needs, room), cluster)

    kept = list(_ways_to_free(needs, room))
    if not is_enough(kept):
        return None
    # Steps are left out many at a time, since a node can have hundreds of jobs.
    batches = [kept]
    while batches:
        batch = batches.pop()
        left_out = set(batch)
        if is_enough(others := [other for other in kept if other not in left_out]):
            kept = others
        elif half := len(batch) // 2:
            batches += batch[half:], batch[:half]
    return kept


def _ways_to_free(needs: Needs, room: Room) -> Iterator[Step]:
    """The dearest comes first, so that it is the first to be left out."""
    node = room.node
    instances = (instance for group in node.groups for instance in group.instances or ())
    unhealthy = {uuid_of(instance.id): instance for instance in instances if not instance.healthy}
    for gpu, instance in sorted(unhealthy.items()):
        behind_slot = uuid_in_description(instance.health_description) if is_slot(gpu) else None
        yield steps.FixGpu(node.id, node.name, gpu, behind_slot, instance.is_changing)
    if any(use.job is None for use in room.uses):
        yield steps.AwaitUnreadable(node.id, node.name)
    sizes = Counter[JobKey]()
    for use in room.uses:
        if use.job and use.job != needs.job.key and not use.stopping:
            sizes[use.job] += len(use.devices)
    yield from (steps.EndJob(job, only_stopping=False) for job, _ in sizes.most_common())
    for job in sorted({use.job for use in room.uses if use.job and use.stopping}):
        yield steps.EndJob(job, only_stopping=True)
