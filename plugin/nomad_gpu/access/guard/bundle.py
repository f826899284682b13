"""Opens the bundle of a container that is about to start, and has a Nomad task's spec checked."""

# ruff: noqa: PTH118, PTH123
import json
import os

from nomad_gpu.access.guard import identity
from nomad_gpu.access.guard.call import Call
from nomad_gpu.access.guard.config import Config
from nomad_gpu.access.guard.spec import Spec
from nomad_gpu.errors import Error


def prepare(call: Call, settings: Config) -> bool:
    """Says whether the container goes to NVIDIA's runtime. Raises Error to refuse it."""
    path = os.path.join(call.bundle, "config.json")
    try:
        with open(path, "rb") as file:
            spec = Spec(json.loads(file.read()))
    except (OSError, ValueError) as error:
        raise Error(f"cannot read the container's configuration, {path}: {error}") from None

    forms = (os.path.normpath, os.path.realpath)
    allocations = identity.allocations(form(one) for one in spec.mount_sources for form in forms)
    if not allocations:
        return call.as_nvidia

    from nomad_gpu.access.guard import task

    needs_nvidia = task.admit(spec, allocations, call, settings)
    try:
        # In place, which keeps the owner, mode and label that the engine chose.
        with open(path, "w") as edited:
            edited.write(json.dumps(spec.document))
    except OSError as error:
        raise Error(f"cannot write the container's configuration, {path}: {error}") from None
    return needs_nvidia
