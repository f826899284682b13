"""Finds the jobs that run here now, but ask for their GPUs in a way that the node is giving up.

Nomad places such a job here no more, and nothing else would say so until it waits.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.holds import Hold, Task
from nomad_gpu.pool.ids import is_mig_device, uuid_of
from nomad_gpu.pool.listings import GPU_TYPE, Kind, Listing


class OutdatedJob(Struct, frozen=True):
    task: str  # with its job and allocation
    what: str
    remedy: str


def find(
    tasks: Iterable[Task], holds: Iterable[Hold], wanted: Iterable[Listing]
) -> tuple[OutdatedJob, ...]:
    """`holds` are under stable IDs, and `wanted` has the listings that new tasks get."""
    return tuple(dict.fromkeys(_find(tasks, holds, {listing.uuid: listing for listing in wanted})))


def _find(
    tasks: Iterable[Task], holds: Iterable[Hold], wanted: dict[str, Listing]
) -> Iterator[OutdatedJob]:
    by_name = {(task.alloc_id, task.name): task for task in tasks}
    for hold in holds:
        task, new = by_name.get((hold.holder.alloc_id, hold.task)), wanted.get(uuid_of(hold.id))
        if not (task and new) or hold.kind is Kind.SHARE:
            continue
        if new.kind is Kind.SLOT and task.picks_gpus:
            yield OutdatedJob(
                str(task),
                "chooses its GPUs by ID, island or NUMA node, which it cannot do among slots",
                "before it is next placed, take that out of the job, or set "
                'placement = "scheduler" on this node',
            )
        if is_mig_device(new.uuid) and hold.type == GPU_TYPE != new.type:
            yield OutdatedJob(
                str(task),
                f'has a MIG device as "{VENDOR}/{GPU_TYPE}", which now means a whole GPU here',
                f'if it needs a MIG device, have it ask for "{VENDOR}/{new.type}" before it is '
                f'next placed, or set mig_type = "{GPU_TYPE}" on this node',
            )
