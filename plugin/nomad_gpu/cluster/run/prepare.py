"""Turns a request into a job for this cluster, or says why it cannot run there."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from nomad_gpu.api.jobs import Job
from nomad_gpu.api.models import NomadNode
from nomad_gpu.api.nomad import RefusedError
from nomad_gpu.api.runs import JobDocument, RunClient, is_denial
from nomad_gpu.cluster.run import fit, job_file, probes
from nomad_gpu.cluster.run.request import Choices, Request
from nomad_gpu.errors import Error

_EMPTY_JOB = 'job "empty" {\n group "empty" {}\n}\n'


class Prepared(NamedTuple):
    choices: Choices
    job: JobDocument


def prepare(nomad: RunClient, request: Request) -> Prepared:
    nodes = _gpu_nodes(nomad)
    _check_rights(nomad, request)
    if nodes is None:
        return _parsed(nomad, request, _by_probes(nomad, request))
    # Nomad had no node pools before 1.6.
    has_pools = any(node.node_pool for node in nodes)
    pool = request.node_pool or (nomad.default_node_pool() if has_pools else "")
    anywhere = fit.suitable(request, nodes)
    suitable = [node for node in anywhere if pool in ("all", node.node_pool)]
    if not suitable:
        choices = fit.usual_choices(request, request.drivers[0])
    elif driver := _first_driver(request, lambda name: bool(fit.with_driver(name, suitable))):
        choices = fit.choices_for(request, driver, fit.with_driver(driver, suitable))
    else:
        raise _no_driver(request)
    prepared = _parsed(nomad, request, choices)
    job = msgspec.convert(_without_nulls(prepared.job) | {"NodePool": pool}, Job)
    if reason := fit.never_fits(job, choices.driver, nodes):
        remedy = "give --node-pool" if anywhere and not suitable else None
        raise Error(f"no node can ever run this: {reason}", remedy)
    return prepared


def _gpu_nodes(nomad: RunClient) -> list[NomadNode] | None:
    """None if the token may not read nodes."""
    try:
        return [node for node in nomad.nodes() if node.groups]
    except RefusedError as error:
        if not is_denial(error):
            raise
        return None


def _check_rights(nomad: RunClient, request: Request) -> None:
    """Nomad would refuse some of these only once the command runs, perhaps hours from now."""
    if (has := nomad.capabilities()) is None:
        return
    needs = ["submit-job"] if request.detach else ["submit-job", "read-job"]
    if request.pty:
        needs += ["alloc-exec"] if request.image else ["alloc-exec", "alloc-node-exec"]
    elif not (request.detach or "read-fs" in has):
        needs.append("read-logs")
    if lacks := [name for name in needs if name not in has]:
        or_image = ", or give --image" if lacks == ["alloc-node-exec"] else ""
        raise Error(
            f'the token lacks {" and ".join(lacks)} in namespace "{request.namespace}"',
            f"check NOMAD_TOKEN and --namespace{or_image}",
        )


def _by_probes(nomad: RunClient, request: Request) -> Choices:
    has_gpus = partial(probes.has_gpus, nomad, request)
    no_node = f"no node that is ready has {request.gpus_in_words}"
    if not (driver := _first_driver(request, has_gpus)):
        other_way = replace(request, image="" if request.image else "any")
        is_anywhere = _first_driver(request, partial(probes.has_node, nomad, request))
        if not is_anywhere or _first_driver(other_way, has_gpus):
            raise _no_driver(request)
        raise Error(f"{no_node} in good health", "`nomad-gpu status` shows what there is")
    choices = fit.usual_choices(request, driver)
    if not has_gpus(driver, probes.size_constraints(request, choices.ram_mib)):
        cpus = f" and {request.cpus} cores" if request.cpus else ""
        raise Error(f"{no_node} with {choices.ram_mib} MiB of RAM{cpus}", "lower --ram or --cpus")
    return choices


def _first_driver(request: Request, works: Callable[[str], bool]) -> str | None:
    return next(filter(works, request.drivers), None)


def _no_driver(request: Request) -> Error:
    nodes = f"no node with {request.gpus_in_words}"
    if request.image:
        return Error(f"{nodes} has the driver docker or podman", "leave out --image")
    return Error(f"{nodes} has the driver raw_exec", "give --image, to run in a container")


def _parsed(nomad: RunClient, request: Request, choices: Choices) -> Prepared:
    # Not every token may read Nomad's version, but a parsed job has every field that Nomad knows.
    (group,) = nomad.parse(_EMPTY_JOB)["TaskGroups"]
    choices = replace(choices, has_disconnect_block="Disconnect" in group)
    return Prepared(choices, nomad.parse(job_file.render(request, choices)))


def _without_nulls(document: JobDocument) -> JobDocument:
    """A job that has only been parsed has null for each default."""

    def clean(value: object) -> object:
        if isinstance(value, list):
            return list(map(clean, value))
        return _without_nulls(value) if isinstance(value, dict) else value

    return {key: clean(value) for key, value in document.items() if value is not None}
