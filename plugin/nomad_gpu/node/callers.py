"""Works out which task calls Reserve, and all that it has been given. Nomad says neither."""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from nomad_gpu.isolation.reservation import Caller
from nomad_gpu.node.snapshot import Snapshot
from nomad_gpu.pool.groups import ListedDevice
from nomad_gpu.pool.holds import Task, calling_tasks
from nomad_gpu.pool.ids import stable_id, uuid_of
from nomad_gpu.pool.listings import Kind


def callers(snapshot: Snapshot, block: Mapping[str, ListedDevice]) -> list[Caller]:
    """Those who may have just reserved this `device` block, the likeliest first. Each task has
    `gpus` filled in. If none is known, there is one caller with no task."""
    known = [_caller(snapshot, block, task) for task in calling_tasks(snapshot.tasks, block)]
    return known or [_caller(snapshot, block, None)]


def _caller(snapshot: Snapshot, block: Mapping[str, ListedDevice], task: Task | None) -> Caller:
    pool = snapshot.pool
    # A later block's slots or share may yet get other GPUs. That block's response will have them.
    kinds = {
        hold.id: hold.kind
        for hold in pool.holds or ()
        if task and (hold.holder.alloc_id, hold.task) == (task.alloc_id, task.name)
        if hold.kind not in (Kind.SLOT, Kind.SHARE) or hold.reserved
    }
    by_uuid = {listed.device.uuid: listed.device for listed in (*pool.listed, *block.values())}
    kinds |= {stable_id(key, listed.device.uuid): listed.kind for key, listed in block.items()}
    uuids = tuple(uuid for uuid in dict.fromkeys(map(uuid_of, kinds)) if uuid in by_uuid)
    gib = Counter(uuid_of(key) for key, kind in kinds.items() if kind.is_gib)
    devices = [by_uuid[uuid] for uuid in uuids]
    task = task and replace(task, gpus=uuids)
    return Caller(task, devices, min(gib.values(), default=0), _is_every_gpu(snapshot, uuids))


def _is_every_gpu(snapshot: Snapshot, uuids: Collection[str]) -> bool:
    driver, inventory = snapshot.driver, snapshot.inventory
    unread = driver.pending or driver.unidentified or inventory.earlier
    in_inventory = {gpu.uuid for gpu in inventory.gpus}
    return not unread and in_inventory <= set(uuids) and len(driver.kernel.gpus) <= len(uuids)
