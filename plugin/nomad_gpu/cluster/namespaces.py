"""What each namespace holds, and waits for."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct

from nomad_gpu.cluster.status import ClusterGpu
from nomad_gpu.cluster.waiting import WaitingGroup


class NamespaceUse(Struct, frozen=True):
    """`status --by namespace --json` shows these fields."""

    namespace: str | None  # None stands for all that the token cannot read
    gpus: int  # whole ones
    mig_devices: int
    replicas: int
    gib: int
    waiting_allocations: int
    waiting_for: dict[str, int]  # by the names of `device` blocks
    waiting_since: datetime | None


def by_namespace(gpus: Iterable[ClusterGpu], waiting: Iterable[WaitingGroup]) -> list[NamespaceUse]:
    """In the order of their names. A namespace that holds nothing and wants nothing is left out."""
    held = defaultdict[str | None, Counter[str]](Counter)
    for gpu in gpus:
        for holder in gpu.holders:
            held[holder.namespace][_unit(gpu)] += holder.ids_held
        if (hidden := gpu.ids_held - sum(holder.ids_held for holder in gpu.holders)) > 0:
            held[None][_unit(gpu)] += hidden
    groups = defaultdict[str | None, list[WaitingGroup]](list)
    for group in waiting:
        groups[group.namespace].append(group)
    names = sorted(held.keys() | groups.keys(), key=lambda name: (name is None, name))
    return [_use(name, held[name], groups[name]) for name in names]


def _unit(gpu: ClusterGpu) -> str:
    """What one of its device IDs stands for, as a field of `NamespaceUse`."""
    if gpu.is_by_the_gib or gpu.serves_shares:
        return "gib"
    if gpu.id_count > 1:
        return "replicas"
    return "mig_devices" if gpu.is_mig_device else "gpus"


def _use(namespace: str | None, held: Counter[str], waiting: list[WaitingGroup]) -> NamespaceUse:
    wanted = sum((Counter(group.devices) for group in waiting), Counter[str]())
    return NamespaceUse(
        namespace=namespace,
        gpus=held["gpus"],
        mig_devices=held["mig_devices"],
        replicas=held["replicas"],
        gib=held["gib"],
        waiting_allocations=sum(group.allocations for group in waiting),
        waiting_for=dict(sorted(wanted.items())),
        waiting_since=min((group.since for group in waiting), default=None),
    )
