"""Counts the cluster's GPUs, each once however many device IDs it has, and finds their holders."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from nomad_gpu.api.models import (
    Allocation,
    DeviceId,
    DeviceInstance,
    DeviceStat,
    NodeDeviceGroup,
    NomadNode,
    moment,
)
from nomad_gpu.cluster import shares
from nomad_gpu.gpu.measures import MEASURES
from nomad_gpu.nomad.stat_names import GIB_STAT, HELD_STAT
from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.holds import Holder
from nomad_gpu.pool.ids import SLOT_STAT, is_mig_device, uuid_of
from nomad_gpu.pool.listings import MEMORY_TYPE

# A GPU is "out" if it is unhealthy, or if its node keeps new work away from it.
GpuState = Literal["free", "held", "out"]
# The allocations that hold each held device ID, which are none if the token cannot read them.
NodeHolders = dict[DeviceId, list[Allocation]]
ClusterHolders = dict[str, NodeHolders]  # by node ID
StatsById = Mapping[str, Mapping[str, DeviceStat]]


class GpuHolder(Holder, frozen=True):
    """An allocation, with what it holds of one GPU."""

    since: datetime  # when Nomad placed it
    ids_held: int


class ClusterGpu(Struct, frozen=True):
    """A GPU or a MIG device, as Nomad's servers know it. `status --json` shows these fields."""

    node: str
    node_id: str
    node_status: str
    group: str
    model: str
    id: str  # the first of its device IDs
    uuid: str | None  # for a healthy slot, only the node's stats have it
    state: GpuState
    reason: str | None  # why its state is "out"
    codes: list[str]
    holders: list[GpuHolder]
    id_count: int = field(name="ids")  # over 1 with replicas, or while it serves by the GiB
    ids_held: int
    serves_shares: bool = False  # by memory_on_demand, so it will be whole again
    gib_free: int | None = None  # what a new task could get of it, while it serves by the GiB
    utilization_percent: int | None = None
    memory_used_mib: int | None = None

    @property
    def is_mig_device(self) -> bool:
        return is_mig_device(self.id)

    @property
    def is_by_the_gib(self) -> bool:
        return self.group.startswith(f"{VENDOR}/{MEMORY_TYPE}/")


class StateCounts(Struct, frozen=True):
    """How many GPUs are in each state."""

    free: int
    held: int
    out: int


class ShareCounts(Struct, frozen=True):
    """Of the GPUs that serve shares now."""

    gpus: int
    gib_held: int
    gib_free: int


class ClusterCounts(Struct, frozen=True):
    whole_gpus: StateCounts = field(name="total")
    mig_devices: StateCounts = field(name="slices")
    by_the_gib: StateCounts  # these are among `whole_gpus` too
    shares: ShareCounts  # and so are these
    models: dict[str, StateCounts]
    nodes: dict[str, StateCounts]  # by the names that `node_names` gives


def holders(allocations: Iterable[Allocation]) -> ClusterHolders:
    """Which of these allocations holds each device ID."""
    by_node: ClusterHolders = defaultdict(dict)
    for allocation in allocations:
        for _, group, device_id in allocation.devices:
            by_node[allocation.node_id].setdefault((group, device_id), []).append(allocation)
    return dict(by_node)


def held_by_stats(node: NomadNode, node_stats: StatsById) -> set[DeviceId] | None:
    """The node's held device IDs, as its plugin knows them. None if its stats do not say."""
    held = set()
    for group in (group for group in node.groups if group.vendor == VENDOR):
        stats = {each.id: node_stats.get(each.id, {}) for each in group.instances or ()}
        is_known = not stats or any(HELD_STAT in of_id for of_id in stats.values())
        if not (is_known or shares.is_share_group(group)):  # whose free IDs have no stats
            return None
        for device_id, of_id in stats.items():
            if of_id.get(HELD_STAT, of_id.get(GIB_STAT, DeviceStat())).amount:
                held.add((group.key, device_id))
    return held


def holder_of(allocation: Allocation) -> Holder:
    return Holder(allocation.namespace, allocation.job_id, allocation.task_group, allocation.id)


def gpus_on(node: NomadNode, held: ClusterHolders) -> Iterator[ClusterGpu]:
    """The node's NVIDIA GPUs and MIG devices. All device IDs of one GPU make one result."""
    on_node, share_ids = held.get(node.id, {}), shares.by_gpu(node)
    for group in shares.gpu_groups(node):
        by_gpu = defaultdict(list)
        for instance in group.instances or ():
            by_gpu[uuid_of(instance.id)].append(instance)
        for instances in by_gpu.values():
            gpu = _gpu(node, group, instances, on_node)
            if instances[0].serves_shares:
                gpu = _with_shares(gpu, node, share_ids.get(gpu.uuid or "", {}), on_node)
            yield gpu


def with_stats(gpu: ClusterGpu, node_stats: StatsById) -> ClusterGpu:
    """The GPU with its utilization, memory usage and, for a slot, UUID.

    HashiCorp's plugin gives the first two stats the same names, so its GPUs get them too.
    """
    stats = node_stats.get(gpu.id, {})

    def amount(measure: str) -> int | None:
        stat = MEASURES[measure].stat
        return stats.get(stat.name, DeviceStat()).amount if stat else None

    return replace(
        gpu,
        uuid=gpu.uuid or stats.get(SLOT_STAT, DeviceStat()).text,
        utilization_percent=amount("gpu_percent"),
        memory_used_mib=amount("memory_used_bytes"),
    )


def node_names(gpus: Iterable[ClusterGpu]) -> dict[str, str]:
    """A name to show for each node ID. Nodes that share a name get the start of their IDs too."""
    names = {gpu.node_id: gpu.node for gpu in gpus}
    uses = Counter(names.values())
    return {
        node_id: f"{name} ({node_id[:8]})" if uses[name] > 1 else name
        for node_id, name in names.items()
    }


def counts(gpus: Collection[ClusterGpu]) -> ClusterCounts:
    names, serving = node_names(gpus), [gpu for gpu in gpus if gpu.serves_shares]
    return ClusterCounts(
        whole_gpus=_count(gpu for gpu in gpus if not gpu.is_mig_device),
        mig_devices=_count(gpu for gpu in gpus if gpu.is_mig_device),
        by_the_gib=_count(gpu for gpu in gpus if gpu.is_by_the_gib),
        shares=ShareCounts(
            gpus=len(serving),
            gib_held=sum(gpu.ids_held for gpu in serving),
            gib_free=sum(gpu.gib_free or 0 for gpu in serving),
        ),
        models=_count_by(gpus, lambda gpu: gpu.model),
        nodes=_count_by(gpus, lambda gpu: names[gpu.node_id]),
    )


def _count(gpus: Iterable[ClusterGpu]) -> StateCounts:
    states = Counter(gpu.state for gpu in gpus)
    return StateCounts(states["free"], states["held"], states["out"])


def _count_by(
    gpus: Iterable[ClusterGpu], key: Callable[[ClusterGpu], str]
) -> dict[str, StateCounts]:
    by_key = defaultdict(list)
    for gpu in gpus:
        by_key[key(gpu)].append(gpu)
    return {name: _count(by_key[name]) for name in sorted(by_key)}


def _gpu_holders(allocations: Collection[Allocation]) -> list[GpuHolder]:
    """`allocations` has each one once for each device ID that it holds."""
    ids_held = Counter(allocation.id for allocation in allocations)
    return sorted(
        GpuHolder(
            **asdict(holder_of(each)), since=moment(each.create_time), ids_held=ids_held[each.id]
        )
        for each in {allocation.id: allocation for allocation in allocations}.values()
    )


def _gpu(
    node: NomadNode,
    group: NodeDeviceGroup,
    instances: list[DeviceInstance],
    held: NodeHolders,
) -> ClusterGpu:
    """Merges the device IDs of one GPU. It is unhealthy if any of them is."""
    worst = next((instance for instance in instances if not instance.healthy), instances[0])
    held_ids = [key for instance in instances if (key := (group.key, instance.id)) in held]
    is_at_work = bool(held_ids) or worst.serves_shares
    reason = None if worst.is_sound else worst.health_description or "it is unhealthy"
    if is_at_work and worst.is_changing:  # it only takes no more
        reason = None
    # A node that is only draining or ineligible still runs its tasks, so their GPUs stay "held".
    if node.status != "ready" or (node.closed and not (is_at_work or reason)):
        reason = f"the node is {node.closed}"
    free_ids = len(instances) - len(held_ids) if worst.healthy and not node.closed else 0
    return ClusterGpu(
        node=node.name,
        node_id=node.id,
        node_status=node.status,
        group="/".join(group.key),
        model=group.attribute("model") or group.name,
        id=instances[0].id,
        uuid=worst.uuid,
        state="out" if reason else "held" if is_at_work else "free",
        reason=reason,
        codes=worst.codes,
        holders=_gpu_holders([each for held_id in held_ids for each in held[held_id]]),
        id_count=len(instances),
        ids_held=len(held_ids),
        gib_free=free_ids if group.type == MEMORY_TYPE else None,
    )


def _with_shares(
    gpu: ClusterGpu, node: NomadNode, ids: Mapping[DeviceId, DeviceInstance], held: NodeHolders
) -> ClusterGpu:
    """The whole GPU with the IDs of its shares in place of its own."""
    held_ids = [key for key in ids if key in held]
    if gpu.ids_held and not held_ids:  # a whole job has won it
        return gpu
    free = 0 if node.closed else sum(each.healthy and key not in held for key, each in ids.items())
    keys = {key for key, _ in ids}
    sizes = (int(group.attribute("gib") or 0) for group in node.groups if group.key in keys)
    return replace(
        gpu,
        holders=_gpu_holders([each for key in held_ids for each in held[key]]),
        id_count=max(*sizes, len(held_ids) + free, 1),
        ids_held=len(held_ids),
        serves_shares=True,
        gib_free=free,
    )
