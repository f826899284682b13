"""Chooses a GPU for each share that has none, so that shares take as few GPUs as they can."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple


class Need(NamedTuple):
    """A share that needs a GPU."""

    gib: int
    counted_on: str | None = None  # the GPU whose room the servers counted it against, if any


def pack(
    needs: Sequence[Need],
    room: Mapping[str, int],
    ready: Collection[str],
    idle: Mapping[str, int],
    choose: Callable[[list[str]], str],
) -> list[str | None]:
    """The UUID of a GPU for each need, or None if it must wait. Earlier needs come first.

    All GPUs are of one model. `room` has the free GiB of those that are withdrawn from whole jobs,
    and a task can start at once on those that are `ready`. `idle` has the size of each GPU that
    could be withdrawn too, and `choose` picks one of those.
    """
    room, idle = dict(room), dict(idle)

    def take(need: Need) -> str | None:
        if not any(free >= need.gib for free in room.values()):
            if not (large_enough := [uuid for uuid, size in idle.items() if size >= need.gib]):
                return None
            uuid = choose(large_enough)
            room[uuid] = idle.pop(uuid)
        fitting = (uuid for uuid, free in room.items() if free >= need.gib)
        best = min(fitting, key=lambda u: (u not in ready, u != need.counted_on, room[u]))
        room[best] -= need.gib
        return best

    def tighten(need: Need, uuid: str | None) -> str | None:
        if uuid is None or uuid not in ready:
            return uuid
        room[uuid] += need.gib
        fitting = (other for other, free in room.items() if other in ready and free >= need.gib)
        best = min(fitting, key=lambda other: (room[other], other != uuid))
        room[best] -= need.gib
        return best

    # Shares that arrive together all fit where the servers counted them. Only once each has its
    # place does any move to a fuller GPU, so that none takes the room of another.
    first = [take(need) for need in needs]
    return [tighten(need, uuid) for need, uuid in zip(needs, first, strict=True)]
