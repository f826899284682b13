"""A node, and what its allocations have taken of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct, field

from nomad_gpu.api.jobs import Constraint
from nomad_gpu.api.models import AllocatedResources, Allocation, DeviceId, NomadNode
from nomad_gpu.cluster.scheduler import amounts
from nomad_gpu.cluster.scheduler.amounts import Amounts
from nomad_gpu.cluster.scheduler.needs import Feature

JobKey = tuple[str, str]  # a namespace and a job's ID
Overlaps = Mapping[DeviceId, frozenset[DeviceId]]  # whoever takes an ID takes these others too


class Use(Struct, frozen=True):
    """What one live allocation takes. The scheduler counts it until its tasks have ended."""

    job: JobKey | None  # None stands for all allocations that the token cannot read
    group: str = ""
    stopping: bool = False
    devices: frozenset[DeviceId] = frozenset()
    amounts: Amounts = field(default_factory=Amounts)
    ports: frozenset[int] = frozenset()
    name: str = ""  # the allocation's, such as "train.main[0]"
    job_version: int = 0
    alloc_id: str = ""
    waits_for: frozenset[DeviceId] = frozenset()  # those of its IDs that have no GPU for it yet


class Room(Struct, frozen=True):
    node: NomadNode
    uses: tuple[Use, ...] = ()
    provided: frozenset[Feature | Constraint] = frozenset()  # as if an operator had seen to these
    # Only for a node with memory_on_demand, as `why.pool` models it.
    overlaps: Overlaps = {}
    listed: NomadNode | None = None  # the node as the servers know it

    @property
    def held(self) -> frozenset[DeviceId]:
        return frozenset[DeviceId]().union(*(use.devices for use in self.uses))

    @property
    def free(self) -> Amounts:
        free = amounts.capacity(self.node)
        for use in self.uses:
            free.subtract(use.amounts)
        return +free

    def has(self, feature: Feature) -> bool:
        node = self.node
        if feature in self.provided:
            return True
        if feature.kind == "driver":
            driver = (node.drivers or {}).get(feature.name)
            return bool(driver and driver.detected and driver.healthy)
        if feature.kind == "network mode":
            networks = (node.node_resources and node.node_resources.networks) or ()
            return any(network.mode == feature.name for network in networks)
        if feature.kind == "host network":
            interfaces = (node.node_resources and node.node_resources.node_networks) or ()
            addresses = (address for each in interfaces for address in each.addresses or ())
            return any(address.alias == feature.name for address in addresses)
        volume = (node.host_volumes or {}).get(feature.name)
        return bool(volume and (feature.kind == "host volume" or not volume.read_only))

    def keeps(self, port: int) -> bool:
        """Whether the node keeps this port for itself."""
        reserved = self.node.reserved_resources
        for text in reserved.networks.reserved_host_ports.split(",") if reserved else ():
            ends = [int(end) for end in text.split("-") if end.strip().isdecimal()]
            if ends and ends[0] <= port <= ends[-1]:
                return True
        return False


def uses_by_node(allocations: Iterable[Allocation]) -> dict[str, tuple[Use, ...]]:
    """By node ID. `allocations` must be live."""
    by_node = defaultdict(list)
    for allocation in allocations:
        resources = allocation.allocated_resources or AllocatedResources()
        use = Use(
            job=allocation.job_key,
            group=allocation.task_group,
            stopping=allocation.desired_status != "run",
            devices=frozenset((group, device_id) for _, group, device_id in allocation.devices),
            amounts=amounts.taken_by(resources),
            ports=frozenset(port.value for port in resources.shared.ports or ()),
            name=allocation.name,
            job_version=allocation.job_version,
            alloc_id=allocation.id,
        )
        by_node[allocation.node_id].append(use)
    return {node_id: tuple(uses) for node_id, uses in by_node.items()}
