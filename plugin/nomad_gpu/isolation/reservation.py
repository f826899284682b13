"""What Reserve hands to a task: variables and device nodes, and never mounts.

A reservation's mounts would silently displace the task's own volumes.
"""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from nomad_gpu.gpu.model import GIB, MIB, Device, Gpu
from nomad_gpu.isolation import grants
from nomad_gpu.isolation.device_nodes import DeviceNumbers, device_nodes
from nomad_gpu.pool.groups import ListedDevice
from nomad_gpu.pool.holds import Task
from nomad_gpu.pool.ids import gpu_variable
from nomad_gpu.settings import Settings


class Reservation(NamedTuple):
    environment: dict[str, str]
    device_nodes: list[str]


class Reach(Enum):
    """Which GPUs the caller of Reserve will be able to open, as far as the plugin sees to that."""

    OWN = auto()
    ANY = auto()
    ANY_AFTER_ALL = auto()  # it should have been confined, but the denial had to be lifted


class Caller(NamedTuple):
    """The task that calls Reserve, with what it has through all of its `device` blocks."""

    task: Task | None  # None if it cannot be told
    devices: list[Device]  # each once
    memory_gib: int  # on a GPU that it has by the GiB; the least, if there are several
    has_every_gpu: bool  # of the machine
    reach: Reach = Reach.ANY


def reservation(
    devices: Mapping[str, ListedDevice],
    caller: Caller,
    settings: Settings,
    gpus: Collection[Gpu],
    token: str | None = None,
) -> Reservation:
    """`devices` is one `device` block, by Nomad's IDs. Nomad joins the nodes of a task's blocks,
    but keeps only the last value of a variable. `token` is that of the guard's grant, if any."""
    if not devices:
        return Reservation({}, [])
    uuids = ",".join(device.uuid for device in caller.devices)
    environment = {"NOMAD_GPU_UUIDS": uuids}
    for device_id, listed in devices.items():
        if variable := gpu_variable(device_id):
            environment[variable] = listed.device.uuid
    if caller.memory_gib:
        environment["NOMAD_GPU_MEMORY_MIB"] = str(caller.memory_gib * GIB // MIB)
    if token:
        environment[grants.variable(token)] = token
    # With this variable, Nomad asks Docker for NVIDIA's runtime, which may or may not be the guard.
    if settings.access != "guarded":
        environment["NVIDIA_VISIBLE_DEVICES"] = alias(gpus) or uuids
    if visible := cuda_visible_devices(caller, settings.cuda_visible_devices):
        environment["CUDA_VISIBLE_DEVICES"] = visible
    numbers = dict.fromkeys(device_numbers(listed.device) for listed in devices.values())
    return Reservation(environment, device_nodes(numbers))


def cuda_visible_devices(caller: Caller, setting: bool | None) -> str | None:
    """The variable's value, or None to leave it alone.

    Some programs crash on a UUID there, so it counts from 0 wherever the task sees only its own
    GPUs. It never has the host's indexes: Nomad stores it for good, and a reboot can change those.
    """
    task, devices = caller.task, caller.devices
    uuids = ",".join(device.uuid for device in devices)
    if setting is not None:
        return uuids if setting else None
    if not task or not task.driver:
        return uuids if caller.reach is Reach.ANY_AFTER_ALL else None
    if task.driver in ("docker", "podman") or task.sets_cuda_variable:
        return None
    if any(device.mig_device for device in devices) or not sees_only_its_own(caller):
        return uuids
    return ",".join(map(str, range(len(devices))))


def sees_only_its_own(caller: Caller) -> bool:
    driver = caller.task.driver if caller.task else None
    # On WSL, one node leads to every GPU.
    has_own_nodes = driver == "exec" and all(d.gpu.minor is not None for d in caller.devices)
    confined = driver == "raw_exec" and caller.reach is Reach.OWN
    return confined or has_own_nodes or caller.has_every_gpu


def alias(gpus: Collection[Gpu]) -> str | None:
    """What NVIDIA's toolkit must be asked for in place of a UUID. On a Jetson with one GPU it
    takes only the index (pkg/nvcdi/lib-csv.go, since 1.19)."""
    return "0" if [gpu.is_tegra for gpu in gpus] == [True] else None


def device_numbers(device: Device) -> DeviceNumbers:
    mig = device.mig_device
    instances = (mig.gpu_instance, mig.compute_instance) if mig else ()
    return DeviceNumbers(device.uuid, device.gpu.minor, *instances)
