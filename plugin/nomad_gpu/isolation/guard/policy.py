"""The policy for a Nomad task: it gets the GPUs that it reserved, and no others."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from nomad_gpu.errors import Error
from nomad_gpu.isolation import GRANT_PREFIX, MajorMinor, grants
from nomad_gpu.isolation import device_nodes as nodes
from nomad_gpu.isolation.device_nodes import DeviceNumbers, GpuIdentity, NumberSet
from nomad_gpu.isolation.guard import config, mounts, tokens
from nomad_gpu.isolation.guard.config import GuardConfig
from nomad_gpu.isolation.guard.oci import DeviceRoute, OciSpec
from nomad_gpu.isolation.guard.runc_args import RuncArgs

_ADD_BLOCK = 'add `device "nvidia/gpu" {}` to the task\'s `resources`'
_NEW_ALLOCATION = "`nomad alloc stop` gets it a new allocation"

Granted = dict[DeviceNumbers, GpuIdentity | None]  # each device, with the GPU that it is on


class Allowance(NamedTuple):
    devices: Granted
    memory_limits: dict[str, int | None]  # see `grants.memory_limits`


_NOTHING = Allowance({}, {})


def apply(spec: OciSpec, allocations: set[str], args: RuncArgs, settings: GuardConfig) -> Allowance:
    """Edits the spec so that the task gets exactly its granted devices, and returns those.

    `allocations` are the IDs that the task's mounts show. Raises Error to refuse the task.
    """
    warn = partial(write_warning, args, allocations)
    if spec.privileged:
        check_privilege(mounts.is_docker(os.path.realpath(args.bundle)), settings)
        warn("the task is privileged (CAP_SYS_ADMIN), so it can reach GPUs it did not reserve")
    granted, limits = _granted_devices(spec, allocations, settings, warn)
    devices = {nodes.with_current_minor(device, gpu): gpu for device, gpu in granted.items()}
    if spec.privileged and not devices:
        return _NOTHING  # the spec stays as it is, as for an exporter that watches every GPU
    own_nodes = nodes.numbers_of(nodes.device_nodes(devices)) if devices else {}
    alias = next((gpu.alias for gpu in granted.values() if gpu), None)
    if args.as_nvidia and spec.asks_for_gpus and not devices:
        warn(f"the task gets no GPU, whatever NVIDIA_VISIBLE_DEVICES says; for one, {_ADD_BLOCK}")
    spec.request_only([device.uuid for device in devices], alias)
    if not spec.privileged:
        check_confinement(spec)
        whole_gpus = (gpu for device, gpu in devices.items() if device.gpu_instance is None)
        allowed = {*own_nodes.values(), *nodes.drm_numbers(whole_gpus)}
        if route := _forbidden_route(spec, nodes.all_nvidia_numbers(), allowed):
            hint = f". If the job names none, the GPUs have been renumbered; {_NEW_ALLOCATION}"
            raise Error(
                f"the task's {route.description} reaches an NVIDIA device that it has not reserved",
                f"remove that from the job, and {_ADD_BLOCK}{hint if devices else ''}",
            )
    spec.add_devices(own_nodes)
    return Allowance(devices, limits)


def check_after_nvidia(spec: OciSpec, devices: Granted) -> None:
    """Raises Error if NVIDIA's runtime has given the task other nodes than those of `devices`.

    In CDI mode, that runtime adds the nodes which a file lists for each UUID, however old the
    file is.
    """
    own_nodes = nodes.numbers_of(nodes.device_nodes(devices))
    # A CDI file lists the GPU's /dev/dri nodes even for a MIG device.
    allowed = {*own_nodes.values(), *nodes.drm_numbers(devices.values()), *nodes.control_numbers()}
    if not spec.privileged and (route := _forbidden_route(spec, nodes.per_gpu_numbers(), allowed)):
        harm = f"added {route.description}, which is not the task's GPU"
    elif changed := [path for path, number in own_nodes.items() if spec.nodes.get(path) != number]:
        harm = f"gave {changed[0]} the wrong numbers"
    else:
        return
    raise Error(
        f"NVIDIA's runtime {harm}, so its CDI file is out of date",
        "write that again with `nvidia-ctk cdi generate`, as `nomad-gpu doctor` on the node shows",
    )


@contextmanager
def naming(allocations: set[str]) -> Iterator[None]:
    """Puts the allocation's ID in front of any refusal that is raised inside."""
    try:
        yield
    except Error as error:
        raise Error(f"{_describe(allocations)}: {error.problem}", error.remedy) from None


def write_warning(args: RuncArgs, allocations: set[str], message: str) -> None:
    from nomad_gpu.isolation.guard import log  # most tasks get no warning

    log.write(args, "warning", f"{_describe(allocations)}: {message}")


def _describe(allocations: set[str]) -> str:
    return f"allocation {' or '.join(sorted(allocations))}"


def check_privilege(under_docker: bool, settings: GuardConfig) -> None:
    """Raises Error unless privileged tasks are allowed."""
    # Nomad's Docker driver lets the operator forbid privilege. Its Podman driver does not.
    default = "allow" if under_docker else "refuse"
    if (settings.privileged or default) == "refuse":
        _check_settings(settings)
        raise Error(
            "a privileged task (CAP_SYS_ADMIN) could reach every GPU",
            "remove `privileged` and `sys_admin` from the job, or set "
            f'"privileged": "allow" in {config.path()}',
        )


def check_confinement(spec: OciSpec) -> None:
    """Refuses two ways out of a container that Nomad's drivers leave open to any job."""
    if spec.can_leave_its_cgroup:
        raise Error(
            "the task could leave its cgroup, and so reach every GPU",
            'remove `writable-cgroups` or `cgroupns = "host"` from the job',
        )
    sources = [os.path.normpath(source) for source in spec.mount_sources]
    for directory in mounts.allocation_directories(sources):
        resolved = os.path.realpath(directory) + "/"
        for source in (source for source in sources if source.startswith(directory)):
            if not f"{os.path.realpath(source)}/".startswith(resolved):
                raise Error(
                    f"the mount of {source} is a link that leads out of the allocation's directory",
                    "use a host volume instead",
                )


def _check_settings(settings: GuardConfig) -> None:
    if settings.problem:
        raise Error(f"correct {config.path()} on this node: {settings.problem}")


def _granted_devices(
    spec: OciSpec, allocations: set[str], settings: GuardConfig, warn: Callable[[str], None]
) -> Allowance:
    """The devices that are granted to the task, by its tokens or by its name.

    A task that reserved GPUs is refused if it cannot have them. Any other task starts all the
    same, with a warning about the tokens that grant it nothing.
    """
    environment = spec.environment
    variables = {name: text for name, text in environment.items() if name.startswith(GRANT_PREFIX)}
    reserved = bool(environment.get("NOMAD_GPU_UUIDS"))
    task = grants.task_key(min(allocations), task_name(spec))
    if not (variables or tokens.is_granted_by_name(task, settings)):
        if reserved and not spec.privileged:
            raise Error(
                "the task has NOMAD_GPU_UUIDS but no grant",
                f'the plugin must not have access = "toolkit", and then {_NEW_ALLOCATION}',
            )
        return _NOTHING
    _check_settings(settings)

    if len(allocations) > 1:
        tokens.invalidate(variables, settings)
        ambiguous = Error(
            "the task mounts directories of several allocations, so it gets no GPU",
            "remove the others",
        )
        if reserved:
            raise ambiguous
        warn(str(ambiguous))
        return _NOTHING
    devices, rejections, has_unknown_token, limits = tokens.resolve(
        variables, min(allocations), task, settings
    )
    summary = "; ".join(rejections[:3])
    if reserved and (has_unknown_token or not devices):
        raise Error(
            f"the task cannot have the GPUs that it reserved ({summary})",
            f"{_NEW_ALLOCATION}, unless the job or its image sets that variable",
        )
    if rejections:
        warn(f"ignoring {len(rejections)} of the task's GPU grants: {summary}")
    return Allowance(devices, limits)


def task_name(spec: OciSpec) -> str:
    """The task's name, from its `local` mount, or "" if that is unclear.

    A job may also mount a sibling's `local`. Then the variable decides, though the job can set it:
    both tasks are its own.
    """
    names = mounts.task_names(map(os.path.normpath, spec.mount_sources))
    if len(names) > 1:
        names &= {spec.environment.get("NOMAD_TASK_NAME")}
    return min(names, default="")


def _forbidden_route(
    spec: OciSpec, guarded: NumberSet, allowed: set[MajorMinor]
) -> DeviceRoute | None:
    """The first way in which the container could open a `guarded` device that is not `allowed`."""
    for route in spec.routes(nodes.numbers_of(spec.mount_sources)):
        number = route.major, route.minor
        if guarded.overlaps(*number) and number not in allowed:
            return route
    return None
