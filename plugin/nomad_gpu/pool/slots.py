"""Keeps the map from slots to GPUs. Nomad places tasks on slots, and Reserve chooses their GPUs.

1. The map is one to one, and GPUs change places only within a group.
2. A GPU stays behind its slot from Reserve's response until that hold ends. Any other GPU
   may move, even from a slot that Nomad has placed a task on. Otherwise jobs that arrive together
   could not all get well-linked GPUs.
3. Nomad stores each response, which names its slots' GPUs. That record outranks the map.
4. While holders are unknown nothing moves, and a map that was lost is not guessed.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import count

from msgspec.structs import replace

from nomad_gpu.pool.holds import Hold, possible_callers
from nomad_gpu.pool.ids import behind_slot, is_slot, slot_id
from nomad_gpu.pool.stored import StoredSlots

Chooser = Callable[[list[str], int], list[str]]  # picks this many GPUs from these UUIDs
_Groups = Mapping[str, tuple[str, str]]  # the type and name of each GPU's group, by UUID


class Slots:
    def __init__(self, stored: StoredSlots) -> None:
        self.gpus = dict(stored.gpus)
        self.trusted = stored.trusted
        self._callers = dict(stored.callers)
        self._holds: Sequence[Hold] | None = None  # the holds on slots; None if unknown

    @property
    def stored(self) -> StoredSlots:
        return StoredSlots(dict(self.gpus), dict(self._callers), self.trusted and bool(self.gpus))

    @property
    def by_gpu(self) -> dict[str, str]:
        return {uuid: slot for slot, uuid in self.gpus.items()}

    def observe(self, holds: Iterable[Hold] | None, forgotten: Collection[str]) -> None:
        """Takes in the holds, and corrects the map by the responses that Nomad has stored."""
        if holds is None:
            self._holds = None
            return
        on_slots = [hold for hold in holds if is_slot(hold.id)]
        live = [hold for hold in on_slots if hold.holder.alloc_id not in forgotten]
        # An operator may have forgotten an allocation by mistake. So it keeps its GPU until Nomad
        # places another allocation on its slot, which shows that it is over.
        doubtful = [
            hold
            for hold in on_slots
            if hold.id not in {other.id for other in live}
            and hold.holder.alloc_id in (self._callers.get(hold.id) or forgotten)
        ]
        self._holds, self.trusted = doubtful + live, True
        self.reserve([slot for slot, callers in self._callers.items() if callers is None])
        self.put({hold.id: hold.gpu_uuid for hold in self._holds if hold.gpu_uuid})
        for hold in live:  # the stored response shows which of the possible callers it was
            if hold.reserved and hold.holder.alloc_id in (self._callers.get(hold.id) or ()):
                self._callers[hold.id] = (hold.holder.alloc_id,)

    def cover(self, uuids: Iterable[str]) -> None:
        """Gives each of these GPUs a slot, and removes the free slots of all other GPUs."""
        wanted = dict.fromkeys(uuids)
        if self._holds is not None:
            held = {hold.id for hold in self._holds}
            self.gpus = {s: uuid for s, uuid in self.gpus.items() if uuid in wanted or s in held}
            self._callers = {s: callers for s, callers in self._callers.items() if s in self.gpus}
        unused = (slot for slot in map(slot_id, count()) if slot not in self.gpus)
        for uuid in [uuid for uuid in wanted if uuid not in self.gpus.values()]:
            self.gpus[next(unused)] = uuid

    def refill(self, groups: _Groups) -> None:
        """Puts a free GPU behind each slot that a task waits for, if the slot is no longer in the
        group that it was placed in. That happens when its GPU is gone or the map was lost, and
        Nomad would then fail the task."""
        holds = self._holds or ()
        reserved = {hold.id for hold in holds if self._is_reserved(hold)}
        for hold in holds:
            if hold.id in reserved or self._has_gpu(hold, groups):
                continue
            busy = {self._gpu_of(other) for other in holds if self._has_gpu(other, groups)}
            in_group = (uuid for uuid, group in groups.items() if group == (hold.type, hold.name))
            if free := next((uuid for uuid in in_group if uuid not in busy), None):
                self.put({hold.id: free})

    def resolve(self, hold: Hold) -> Hold:
        """A hold on a slot, as a hold on the stable ID of its GPU. Other holds are unchanged."""
        uuid = self._gpu_of(hold)
        if not (uuid and is_slot(hold.id)):
            return hold
        return replace(hold, id=behind_slot(uuid), reserved=self._is_reserved(hold))

    def assign(
        self, asked: Sequence[str], group: Iterable[str], healthy: Collection[str], choose: Chooser
    ) -> None:
        """Puts the best healthy GPUs of a group's slots behind the slots that a task asks for.

        Nothing moves unless all of those slots can get a healthy GPU.
        """
        if self._holds is None:
            return
        taken = {self._gpu_of(hold) for hold in self._holds if self._is_reserved(hold)}
        movable = [slot for slot in dict.fromkeys((*asked, *group)) if self.gpus[slot] not in taken]
        placed = {*asked, *(hold.id for hold in self._holds)}
        # A failed GPU must not be passed to another allocation that has yet to reserve.
        spare = [self.gpus[s] for s in movable if s not in placed and self.gpus[s] in healthy]
        failed = [slot for slot in asked if self.gpus[slot] not in healthy]
        if not set(asked) <= set(movable) or len(spare) < len(failed):
            return
        self.put(dict(zip(failed, spare, strict=False)))
        candidates = [self.gpus[slot] for slot in movable if self.gpus[slot] in healthy]
        chosen = choose(candidates, len(asked))
        current = [self.gpus[slot] for slot in asked]
        changing = (slot for slot in asked if self.gpus[slot] not in chosen)
        self.put(dict(zip(changing, (uuid for uuid in chosen if uuid not in current), strict=True)))

    def reserve(self, slots: Iterable[str]) -> None:
        """Notes that Reserve responds for these slots, to one of the allocations that hold them."""
        for slot in slots:
            holds = self._holds
            self._callers[slot] = None if holds is None else possible_callers(holds, slot)

    def put(self, gpus: Mapping[str, str]) -> None:
        """Puts these GPUs behind these slots. The GPU that makes way takes the other's old slot."""
        for slot, uuid in gpus.items():
            if (displaced := self.gpus.get(slot)) == uuid:
                continue
            if other := self.by_gpu.get(uuid):
                del self.gpus[other]
                if displaced:
                    self.gpus[other] = displaced
            self.gpus[slot] = uuid

    def _gpu_of(self, hold: Hold) -> str | None:
        return hold.gpu_uuid or self.gpus.get(hold.id)

    def _has_gpu(self, hold: Hold, groups: _Groups) -> bool:
        """Whether the hold's task has a GPU, or will get one of the group that it was placed in."""
        group = groups.get(self.gpus.get(hold.id, ""))
        return self._is_reserved(hold) or group == (hold.type, hold.name)

    def _is_reserved(self, hold: Hold) -> bool:
        return hold.reserved or hold.holder.alloc_id in (self._callers.get(hold.id) or ())
