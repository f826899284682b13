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

    def tightest(need: Need, now_on: str | None = None) -> str | None:
        fitting = (uuid for uuid, free in room.items() if free >= need.gib)
        return min(fitting, key=lambda u: (u not in ready, room[u], u != now_on), default=None)

    def take(need: Need) -> str | None:
        uuid = need.counted_on if room.get(need.counted_on or "", 0) >= need.gib else tightest(need)
        if not uuid and (large_enough := [u for u, size in idle.items() if size >= need.gib]):
            uuid = choose(large_enough)
            room[uuid] = idle.pop(uuid)
        if uuid:
            room[uuid] -= need.gib
        return uuid

    def move(need: Need, uuid: str | None) -> str | None:
        if not uuid:
            return None
        room[uuid] += need.gib
        best = tightest(need, uuid) or uuid
        # For some seconds the servers may still give away the room that a move takes. So a share
        # that can start where it is moves only if an idle GPU could take whoever then finds none.
        if uuid in ready and not idle:
            best = uuid
        room[best] -= need.gib
        return best

    # Each takes the place where the servers counted it before any moves, so that all of them fit.
    first = [take(need) for need in needs]
    return [move(need, uuid) for need, uuid in zip(needs, first, strict=True)]
