"""Judges a request by the cluster's nodes: its driver, its defaults, and whether it can run."""

from collections.abc import Collection, Iterable

from nomad_gpu.api.jobs import Job
from nomad_gpu.api.models import NomadNode
from nomad_gpu.cluster.run.request import Choices, Request
from nomad_gpu.cluster.scheduler import amounts, devices
from nomad_gpu.cluster.scheduler.amounts import Resource
from nomad_gpu.cluster.scheduler.needs import Feature, needs_of
from nomad_gpu.cluster.scheduler.obstacles import Check, obstacles
from nomad_gpu.cluster.scheduler.room import Room
from nomad_gpu.cluster.why import explain
from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.listings import GPU_TYPE, MEMORY_TYPE

_FOR_GPU_JOBS = 0.75  # the part of a node that the defaults divide among its GPUs
_MOST_RAM_MIB, _USEFUL_RAM_MIB, _USUAL_RAM_MIB = 16384, 2048, 4096
_MOST_MHZ, _USEFUL_MHZ = 2000, 500
_MOST_DISK_MIB, _USUAL_DISK_MIB, _LEAST_DISK_MIB = 1001, 300, 11


def usual_choices(request: Request, driver: str) -> Choices:
    """For nodes of which nothing is known."""
    return Choices(
        driver=driver,
        ram_mib=request.ram_mib or _USUAL_RAM_MIB * request.gpus,
        mhz=_USEFUL_MHZ * request.gpus,
        disk_mib=_USUAL_DISK_MIB,
    )


def suitable(request: Request, nodes: Iterable[NomadNode]) -> list[NomadNode]:
    """The nodes that have enough such GPUs, in whatever state."""
    device = request.device
    return [
        node
        for node in nodes
        if any(len(match.ids) >= device.count for match in devices.matches(device, node))
    ]


def with_driver(driver: str, nodes: Iterable[NomadNode]) -> list[NomadNode]:
    """A driver that is unhealthy counts, since Docker may only be restarting."""
    return [node for node in nodes if (it := (node.drivers or {}).get(driver)) and it.detected]


def choices_for(request: Request, driver: str, nodes: Collection[NomadNode]) -> Choices:
    """Defaults that let every GPU of even the smallest of these suitable nodes have a job."""

    def default(resource: Resource, useful: int, most: int) -> int:
        has = [(amounts.capacity(node)[resource], _part(request, node)) for node in nodes]
        own = (max(all_of_it * part, min(useful, all_of_it / 8)) for all_of_it, part in has)
        return max(int(min(*own, most)), 1)

    # Before it had node pools, Nomad took no pattern for a datacenter.
    old = sorted({node.datacenter for node in nodes if not node.node_pool})
    return Choices(
        driver=driver,
        ram_mib=request.ram_mib
        or default(Resource.MEMORY, _USEFUL_RAM_MIB, _MOST_RAM_MIB * request.gpus),
        mhz=default(Resource.CPU, _USEFUL_MHZ, _MOST_MHZ * request.gpus),
        disk_mib=max(default(Resource.DISK, _USUAL_DISK_MIB, _MOST_DISK_MIB), _LEAST_DISK_MIB),
        datacenters=("*", *old),
    )


def never_fits(job: Job, driver: str, nodes: Collection[NomadNode]) -> str | None:
    """Why no node would take the job even when idle, healthy and open. None if one would."""
    (group,) = job.task_groups or []
    has_driver = {node.id for node in with_driver(driver, nodes)}
    provided = frozenset({Feature("driver", driver)})
    rooms = {
        node.id: Room(node, provided=provided if node.id in has_driver else frozenset())
        for node in nodes
    }
    for room in rooms.values():
        found = obstacles(needs_of(job, group), room, rooms.values())
        if all(obstacle.check.rank >= Check.CLOSED.rank for obstacle in found):
            return None
    waiting = explain.Progress(placed=0, waiting=1, failure=None, is_queued=False)
    explanations = explain.explain_job(job, rooms, {group.name: waiting})
    return ". ".join(words for _, each in explanations for words in each.statements)


def _part(request: Request, node: NomadNode) -> float:
    """How much of the node goes with the request's GPUs."""
    sizes = {
        kind: [len(group.instances or ()) for group in devices.named(f"{VENDOR}/{kind}", node)]
        for kind in (GPU_TYPE, MEMORY_TYPE)
    }
    # A GPU of memory_gpu_ids is listed only by the GiB. Any other group of GiB repeats a whole GPU.
    only_by_the_gib = sum("index" in (group.attributes or {}) for group in node.groups)
    asked = request.gib / max(sizes[MEMORY_TYPE]) if request.gib else request.gpus
    return _FOR_GPU_JOBS * asked / max(sum(sizes[GPU_TYPE]) + only_by_the_gib, 1)
