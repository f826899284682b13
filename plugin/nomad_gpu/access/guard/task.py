"""The policy for a Nomad task: it gets the GPUs that it reserved, and no others."""

import os
from collections.abc import Callable

from nomad_gpu.access import GRANT_PREFIX
from nomad_gpu.access.guard import config, host, identity, log
from nomad_gpu.access.guard.call import Call
from nomad_gpu.access.guard.spec import Number, Route, Spec
from nomad_gpu.access.nodes import Claim, device_nodes
from nomad_gpu.errors import Error


def admit(spec: Spec, allocations: set[str], call: Call, settings: config.Config) -> bool:
    """Edits the spec, and says whether it needs NVIDIA's runtime. Raises Error to refuse it."""
    who = f"allocation {' or '.join(sorted(allocations))}"

    def warn(message: str) -> None:
        log.write(call, "warning", f"{who}: {message}")

    try:
        if spec.privileged:
            _check_privilege(call, settings)
            warn("the task is privileged (CAP_SYS_ADMIN), so it can reach GPUs it did not reserve")
        tokens = {k: v for k, v in spec.environment.items() if k.startswith(GRANT_PREFIX)}
        claims = _claims(tokens, allocations, settings, warn) if tokens else []
        if spec.privileged and not claims:
            return call.as_nvidia  # such as an exporter that watches every GPU
        nodes = host.numbers(device_nodes(claims)) if claims else {}
        spec.request_only([claim.uuid for claim in claims])
        if not spec.privileged:
            _check_confinement(spec)
            routes = _unreserved(spec, {*nodes.values(), *host.drm_numbers(claims)})
            _close(routes, ambiguous=bool(tokens) and len(allocations) > 1)
        spec.add_devices(nodes)
    except Error as error:
        raise Error(f"{who}: {error}") from None
    return bool(claims)


def _check_privilege(call: Call, settings: config.Config) -> None:
    # Nomad's Docker driver lets the operator forbid privilege. Its Podman driver does not.
    default = "allow" if identity.is_docker(os.path.realpath(call.bundle)) else "refuse"
    if (settings.privileged or default) == "refuse":
        _check_settings(settings)
        raise Error(
            "a privileged task (CAP_SYS_ADMIN) could reach every GPU; remove `privileged` and "
            f'`sys_admin` from the job, or set "privileged": "allow" in {config.path()}'
        )


def _check_confinement(spec: Spec) -> None:
    """Two ways to the host that Nomad's drivers leave open to any job."""
    if spec.can_leave_its_cgroup:
        raise Error(
            "the task could leave its cgroup, and so reach every GPU; remove `writable-cgroups` "
            'or `cgroupns = "host"` from the job'
        )
    sources = [os.path.normpath(source) for source in spec.mount_sources]
    for folder in identity.folders(sources):
        inside = os.path.realpath(folder) + "/"
        for source in sources:
            if source.startswith(folder) and not f"{os.path.realpath(source)}/".startswith(inside):
                raise Error(
                    f"the mount of {source} is a link that leads out of the allocation's folder; "
                    "use a host volume instead"
                )


def _check_settings(settings: config.Config) -> None:
    if settings.problem:
        raise Error(f"correct {config.path()} on this node: {settings.problem}")


def _claims(
    tokens: dict[str, str],
    allocations: set[str],
    settings: config.Config,
    warn: Callable[[str], None],
) -> list[Claim]:
    _check_settings(settings)

    from nomad_gpu.access.guard import bindings

    if len(allocations) > 1:
        warn("the task mounts folders of several allocations, so it gets no GPU; remove the others")
        bindings.spend(tokens, settings)
        return []
    claims, rejections = bindings.redeem(tokens, min(allocations), settings)
    if rejections:
        warn(f"ignoring {len(rejections)} of the task's GPU grants: {'; '.join(rejections[:3])}")
    return claims


def _unreserved(spec: Spec, reserved: set[Number]) -> list[Route]:
    nvidia = host.nvidia_devices()
    return [
        route
        for route in spec.routes(host.numbers(spec.mount_sources))
        if nvidia.overlap(route.major, route.minor) and (route.major, route.minor) not in reserved
    ]


def _close(routes: list[Route], *, ambiguous: bool) -> None:
    for route in routes:
        # An ambiguous task starts without GPUs, though Nomad has put its nodes in the spec.
        if not ambiguous or None in (route.major, route.minor):
            raise Error(
                f"the task's {route.description} reaches an NVIDIA device that it has not "
                'reserved; remove that from the job, and add `device "nvidia/gpu" {}` to the '
                'task\'s `resources`. If it has one, the plugin needs access = "guarded", or the '
                "grant is gone and `nomad alloc stop` gets a new one"
            )
        route.remove()
