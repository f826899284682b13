"""Finds out what the nodes have by dry runs of the scheduler, for a token that may not read them.

The scheduler sees only nodes that are ready and devices that are healthy, so this is less exact
than `fit`.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from nomad_gpu.api.jobs import Constraint, DeviceRequest
from nomad_gpu.api.runs import RunClient
from nomad_gpu.cluster.run import job_file
from nomad_gpu.cluster.run.request import Request


def has_node(
    nomad: RunClient,
    request: Request,
    driver: str,
    device: DeviceRequest | None = None,
    constraints: Sequence[Constraint] = (),
) -> bool:
    """Whether a node has all this, busy or not. While no node is ready, any may turn out to."""
    plan = nomad.plan(nomad.parse(job_file.probe(request, driver, device, constraints)))
    return not any(
        0 < counts.nodes_evaluated <= counts.nodes_filtered
        for counts in (plan.failures or {}).values()
    )


def has_gpus(
    nomad: RunClient, request: Request, driver: str, constraints: Sequence[Constraint] = ()
) -> bool:
    """Whether a node has the request's GPUs, or may have them when other jobs have ended."""
    return any(has_node(nomad, request, driver, each, constraints) for each in _forms(request))


def size_constraints(request: Request, ram_mib: int) -> list[Constraint]:
    return [
        Constraint("${attr.memory.totalbytes}", str(ram_mib * 2**20), ">="),
        Constraint("${attr.cpu.numcores}", str(request.cpus), ">="),
    ]


def _forms(request: Request) -> list[DeviceRequest]:
    """With memory_on_demand, a GPU that is busy in one form is unhealthy in the other."""

    def having(device: DeviceRequest, attribute: str, least: str) -> DeviceRequest:
        constraint = Constraint(f"${{device.attr.{attribute}}}", least, ">=")
        return replace(device, constraints=[*(device.constraints or ()), constraint])

    # Only the groups of memory_on_demand have the attribute `gib`.
    forms = [request.device, having(replace(request, gib=1).device, "gib", str(request.gib))]
    if request.gib:
        forms.append(having(replace(request, gib=0).device, "memory", f"{request.gib} GiB"))
    return forms
