"""A group's attributes. Where its members differ, a group promises what the least of them has."""

from collections.abc import Collection, Iterable
from itertools import combinations
from typing import NamedTuple

from nomad_gpu.gpu.inventory import Inventory
from nomad_gpu.gpu.model import MIB, Device, Gpu
from nomad_gpu.gpu.topology import Closeness, link
from nomad_gpu.pool.groups import DeviceGroup, ListedDevice, by_id, gpu_count
from nomad_gpu.pool.listings import Kind, ListingKey
from nomad_gpu.pool.share_groups import ShareGroup

_Value = str | int | float | bool | None  # None is unknown, and leaves the attribute out


class GroupAttribute(NamedTuple):
    value: str | int | float | bool
    unit: str = ""


class _Model(NamedTuple):
    """The members of a group that are of one model."""

    facts: dict[str, tuple[_Value, str]]  # each with its unit
    healthy: bool  # at least one of them is


def attributes(
    group: DeviceGroup, inventory: Inventory, unhealthy: Collection[ListingKey]
) -> dict[str, GroupAttribute]:
    # A member that is being withdrawn takes no more tasks, so the others describe the group.
    staying = [member for member in group.members if not member.withdrawing] or group.members
    healthy = [member for member in group.members if member.key not in unhealthy]
    healthy_uuids = {member.device.uuid for member in healthy}
    replicas = max(len(member.ids) for member in staying)
    healthy_count = sum(len(member.ids) for member in healthy)
    values = _of_any_group([m.device for m in staying], healthy_uuids, healthy_count, inventory)
    values["shared"] = replicas > 1 or group.by_the_gib, ""
    if group.by_the_gib:
        values["index"] = [gpu.uuid for gpu in inventory.gpus].index(staying[0].device.uuid), ""
    else:
        mib = values["memory"][0]
        values["replicas"] = replicas, ""
        values["memory_per_replica"] = mib // replicas if isinstance(mib, int) else None, "MiB"
    return _known(values) | _islands(group, staying)


def share_attributes(group: ShareGroup, inventory: Inventory) -> dict[str, GroupAttribute]:
    healthy_count = sum(not each.reasons for each in group.ids.values())
    values = _of_any_group(list(group.devices), (), healthy_count, inventory)
    values |= {"shared": (True, ""), "spare": (group.spare, ""), "gib": (group.gib, "")}
    return _known(values) | _linked(Closeness.NONE, size=1, count=1)


def _of_any_group(
    devices: list[Device], healthy: Collection[str], healthy_count: int, inventory: Inventory
) -> dict[str, tuple[_Value, str]]:
    models = _models(devices, healthy)
    facts = models[0].facts if models else {}
    return {key: (_common(models, key), unit) for key, (_, unit) in facts.items()} | {
        "driver_version": (inventory.driver.version, ""),
        "cuda_version": (inventory.driver.cuda_version, ""),
        # Nomad wakes a blocked job only for a node class that it has not yet ruled out. Health is
        # no part of the class, so without this a job would go on waiting for a GPU that is back.
        "healthy_count": (healthy_count, ""),
    }


def _known(values: dict[str, tuple[_Value, str]]) -> dict[str, GroupAttribute]:
    return {key: GroupAttribute(v, unit) for key, (v, unit) in values.items() if v is not None}


def _models(devices: list[Device], healthy: Collection[str]) -> list[_Model]:
    """A device that has failed and gives no name does not count as a model of its own."""
    named = [device for device in devices if device.own.name or device.uuid in healthy] or devices
    models = []
    for name in {device.model for device in named}:
        alike = [device for device in named if device.model == name]
        models.append(_Model(_facts(alike, healthy), any(d.uuid in healthy for d in alike)))
    return models


def _facts(alike: list[Device], healthy: Collection[str]) -> dict[str, tuple[_Value, str]]:
    """The facts of devices of one model. What one of them cannot report is taken from the rest."""
    gpus = [device.gpu for device in alike]
    return {
        "model": (alike[0].model, ""),
        "mig": (bool(alike[0].mig_device), ""),
        "memory": (_memory_mib(alike, healthy), "MiB"),
        "unified_memory": (any(gpu.unified_memory for gpu in gpus), ""),
        "bar1": (_least((device.own.bar1_bytes for device in alike), MIB), "MiB"),
        "power": (_least((gpu.power_limit_mw for gpu in gpus), 1000), "W"),
        "cores_clock": (_least(gpu.cores_clock_mhz for gpu in gpus), "MHz"),
        "memory_clock": (_least(gpu.memory_clock_mhz for gpu in gpus), "MHz"),
        "pci_bandwidth": (_least(map(_pci_bandwidth, gpus)), "MB/s"),
        "compute_capability": (
            min(filter(None, (gpu.compute_capability for gpu in gpus)), default=None),
            "",
        ),
        "display_state": (_enabled(gpu.display for gpu in gpus), ""),
        "persistence_mode": (_enabled(gpu.persistence for gpu in gpus), ""),
    }


def _common(models: list[_Model], key: str) -> _Value:
    """The value of a fact that is true of every model: the least amount, or else the value that
    all of them have. An unknown value of a model with no healthy device is passed over."""
    reported = ((model.facts[key][0], model.healthy) for model in models)
    values = [value for value, healthy in reported if healthy or value is not None] or [None]
    amounts = [v for v in values if isinstance(v, int | float) and not isinstance(v, bool)]
    if len(amounts) == len(values):
        return min(amounts)
    return values[0] if len(set(values)) == 1 else None


def _islands(group: DeviceGroup, staying: list[ListedDevice]) -> dict[str, GroupAttribute]:
    largest = {member.device.gpu.uuid: member.device.gpu for member in group.islands[0]}.values()
    weakest = min(
        (link(a, b).closeness for a, b in combinations(largest, 2)), default=Closeness.NONE
    )
    summary = _linked(weakest, size=gpu_count(group.islands[0]), count=len(group.islands))
    if group.by_the_gib:
        return summary  # a list of the island's IDs would double the message
    if any(member.kind is Kind.SLOT for member in staying):
        return summary | {"placement": GroupAttribute("best-linked")}
    return summary | {
        f"unique.island_{number}": GroupAttribute(",".join(by_id(island)))
        for number, island in enumerate(group.islands)
    }


def _linked(weakest: Closeness, *, size: int, count: int) -> dict[str, GroupAttribute]:
    return {
        "interconnect": GroupAttribute(weakest.name.lower()),
        "island_size": GroupAttribute(size),
        # Nomad caches feasibility by node class, which leaves out "unique." keys. The count and
        # the placement are part of the class, so all nodes of a class have the same keys.
        "island_count": GroupAttribute(count),
    }


def _memory_mib(devices: list[Device], healthy: Collection[str]) -> int | None:
    """A healthy device of unknown size could be the smallest, so it makes the answer unknown."""
    if any(device.own.memory_bytes is None and device.uuid in healthy for device in devices):
        return None
    return _least((device.own.memory_bytes for device in devices), MIB)


def _pci_bandwidth(gpu: Gpu) -> int | None:
    """In MB/s, by HashiCorp's rule: 1,024 a lane for generation 3, doubled in each generation."""
    if not gpu.pcie_generation or not gpu.pcie_width or gpu.pcie_generation > 16:
        return None
    return (128 << gpu.pcie_generation) * gpu.pcie_width


def _least(values: Iterable[int | None], divisor: int = 1) -> int | None:
    return min((value // divisor for value in values if value is not None), default=None)


def _enabled(flags: Iterable[bool | None]) -> str | None:
    least = _least(flags)
    return None if least is None else ("Disabled", "Enabled")[least]
