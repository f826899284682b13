"""Opens the bundle of a starting container, and applies the policy if it is a Nomad task."""

# ruff: noqa: PTH118, PTH123
import json
import os
from collections.abc import Callable
from typing import NamedTuple

from nomad_gpu.errors import Error
from nomad_gpu.isolation import GRANT_PREFIX
from nomad_gpu.isolation.guard import activation, mounts
from nomad_gpu.isolation.guard.config import GuardConfig
from nomad_gpu.isolation.guard.oci import OciSpec
from nomad_gpu.isolation.guard.runc_args import RuncArgs


class Handover(NamedTuple):
    """Which runtime is to start the container."""

    to_nvidia: bool  # NVIDIA's runtime, rather than runc or crun
    # To be called after NVIDIA's runtime. It raises Error if that has added another task's GPU.
    check_after: Callable[[], None] | None = None
    # To be called once the container is created. It never fails.
    limit_memory: Callable[[], None] | None = None


def prepare(args: RuncArgs, settings: GuardConfig) -> Handover:
    """Edits the container's config.json if it is a Nomad task. Raises Error to refuse it."""
    path = os.path.join(args.bundle, "config.json")
    spec = _read(path)
    sources = spec.mount_sources
    as_written, resolved = map(os.path.normpath, sources), map(os.path.realpath, sources)
    allocations = mounts.allocations([*as_written, *resolved])
    if not allocations:
        return Handover(args.as_nvidia)
    has_token = any(name.startswith(GRANT_PREFIX) for name in spec.environment)
    if not (has_token or activation.is_in_force(settings)):
        return Handover(args.as_nvidia)
    activation.record(settings)

    from nomad_gpu.isolation.guard import policy

    with policy.naming(allocations):
        devices, limits = policy.apply(spec, allocations, args, settings)
    try:
        # In place, which keeps the owner, mode and label that the engine chose.
        with open(path, "w") as edited:
            edited.write(json.dumps(spec.document))
    except OSError as error:
        raise Error(f"cannot write the container's configuration, {path}: {error}") from None

    def check_after() -> None:
        with policy.naming(allocations):
            policy.check_after_nvidia(_read(path), devices)

    def limit_memory() -> None:
        try:
            from nomad_gpu.isolation.guard import memory

            problem = memory.limit(args, limits)
        except Exception as error:  # noqa: BLE001
            problem = repr(error)
        if problem and any(limits.values()):
            message = f"the driver does not limit the task's GPU memory ({problem})"
            policy.write_warning(args, allocations, f"{message}, so only the plugin does")

    if not devices:
        return Handover(spec.privileged and args.as_nvidia)
    return Handover(True, check_after, limit_memory if limits else None)


def _read(path: str) -> OciSpec:
    try:
        with open(path, "rb") as file:
            return OciSpec(json.loads(file.read()))
    except (OSError, ValueError) as error:
        raise Error(f"cannot read the container's configuration, {path}: {error}") from None
