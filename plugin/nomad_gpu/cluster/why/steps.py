"""The things that `why` can tell someone to do, each with its words and its effect."""

import shlex

from msgspec import Struct
from msgspec.structs import replace

from nomad_gpu.api.jobs import Constraint, DeviceRequest
from nomad_gpu.cluster.scheduler.amounts import Amounts, Resource
from nomad_gpu.cluster.scheduler.needs import Feature, Needs
from nomad_gpu.cluster.scheduler.room import JobKey, Room, Use
from nomad_gpu.pool.ids import uuid_of

UNITS = {
    Resource.CORES: "cores",
    Resource.CPU: "MHz of CPU",
    Resource.MEMORY: "MB of RAM",
    Resource.DISK: "MB of disk",
}


class Step(Struct, frozen=True):
    """Its `str` is the advice. A `block` is a number from `Needs.blocks`."""

    def change_needs(self, needs: Needs) -> Needs:
        return needs

    def change_room(self, room: Room) -> Room:
        return room


class JobStep(Step, frozen=True):
    """An edit of the job, which its owner then submits."""


class RenameDevice(JobStep, frozen=True):
    block: int
    old: str
    new: str

    def change_needs(self, needs: Needs) -> Needs:
        return _with_block(needs, self.block, replace(needs.blocks[self.block], name=self.new))

    def __str__(self) -> str:
        return f'write "{self.new}" for "{self.old}"'


class SetDeviceCount(JobStep, frozen=True):
    block: int
    device: str
    count: int  # 0 removes the block
    in_gib: bool = False

    def change_needs(self, needs: Needs) -> Needs:
        if self.count:
            return _with_block(
                needs, self.block, replace(needs.blocks[self.block], count=self.count)
            )
        return replace(needs, blocks={n: old for n, old in needs.blocks.items() if n != self.block})

    def __str__(self) -> str:
        where = f'device block {self.block + 1}, "{self.device}"'
        if not self.count:
            return f"remove {where}"
        return f"set count = {self.count}{', which is GiB,' if self.in_gib else ''} in {where}"


class ChangeConstraint(JobStep, frozen=True):
    """Rewrites, moves or removes a constraint. A block of None is outside all `device` blocks."""

    old: Constraint
    old_block: int | None
    new: Constraint | None = None
    new_block: int | None = None

    def change_needs(self, needs: Needs) -> Needs:
        blocks = {}
        for number, request in needs.blocks.items():
            kept = self._edit(tuple(request.constraints or ()), number)
            blocks[number] = replace(request, constraints=list(kept))
        distinct = tuple(each for each in needs.distinct if each.constraint != self.old)
        constraints = self._edit(needs.constraints, None)
        return replace(needs, blocks=blocks, constraints=constraints, distinct=distinct)

    def _edit(self, old: tuple[Constraint, ...], block: int | None) -> tuple[Constraint, ...]:
        kept = tuple(each for each in old if (each, block) != (self.old, self.old_block))
        return (*kept, self.new) if self.new and block == self.new_block else kept

    def __str__(self) -> str:
        if not self.new:
            return f"remove the constraint `{self.old}`"
        written = (
            f'attribute = "{self.new.left}", operator = "{self.new.operand}" '
            f'and value = "{self.new.right}"'
        )
        if self.old_block == self.new_block:
            return f"change `{self.old}` to {written}"
        place = "out to the task" if self.new_block is None else "into the device block"
        if self.new_block:
            place = f"into device block {self.new_block + 1}"
        return f"move `{self.old}` {place}" + ("" if self.new == self.old else f", as {written}")


class Reduce(JobStep, frozen=True):
    resource: Resource
    at_most: int  # for all of the group's tasks together

    def change_needs(self, needs: Needs) -> Needs:
        amounts = Amounts({**needs.amounts, self.resource: self.at_most})
        return replace(needs, amounts=+amounts)

    def __str__(self) -> str:
        if self.resource is Resource.CORES and not self.at_most:
            return "reserve no cores"
        return f"ask for at most {self.at_most} {UNITS[self.resource]} in the group"


class AddDatacenter(JobStep, frozen=True):
    name: str

    def change_needs(self, needs: Needs) -> Needs:
        return replace(needs, datacenters=(*needs.datacenters, self.name))

    def __str__(self) -> str:
        return f'add "{self.name}" to datacenters'


class SetNodePool(JobStep, frozen=True):
    name: str

    def change_needs(self, needs: Needs) -> Needs:
        return replace(needs, node_pool=self.name)

    def __str__(self) -> str:
        return f'set node_pool = "{self.name}"'


class ChangePort(JobStep, frozen=True):
    port: int

    def change_needs(self, needs: Needs) -> Needs:
        return replace(needs, ports=needs.ports - {self.port})

    def __str__(self) -> str:
        return f"use another static port than {self.port}"


class DropCanaries(JobStep, frozen=True):
    def __str__(self) -> str:
        return "set canary = 0 in the update block, so that new allocations replace old ones"


class RunAgain(JobStep, frozen=True):
    def __str__(self) -> str:
        return "stop the job and run it again, since the new version fits only once the old is gone"


class LowerCount(JobStep, frozen=True):
    count: int

    def __str__(self) -> str:
        return f"lower the group's count to {self.count}"


class MoveGroupOut(JobStep, frozen=True):
    def __str__(self) -> str:
        return "move the group out of the job, since no node has room for it beside the others"


class NodeStep(Step, frozen=True):
    """Work for the operator of one node."""

    node_id: str
    node: str

    def change_room(self, room: Room) -> Room:
        return self._change(room) if room.node.id == self.node_id else room

    def _change(self, room: Room) -> Room:
        raise NotImplementedError


class OpenNode(NodeStep, frozen=True):
    start: bool  # it is down
    end_drain: bool
    make_eligible: bool  # which the end of a drain does too

    def _change(self, room: Room) -> Room:
        node = replace(room.node, status="ready", drain=False, scheduling_eligibility="eligible")
        return replace(room, node=node)

    def __str__(self) -> str:
        tasks, short_id = [f"bring {self.node} back"] if self.start else [], self.node_id[:8]
        if self.end_drain:
            tasks += [f"end the drain of {self.node} (`nomad node drain -disable {short_id}`)"]
        elif self.make_eligible:
            tasks += [f"make {self.node} eligible (`nomad node eligibility -enable {short_id}`)"]
        return " and ".join(tasks)


class Provide(NodeStep, frozen=True):
    wanted: Feature | Constraint

    def _change(self, room: Room) -> Room:
        return replace(room, provided=room.provided | {self.wanted})

    def __str__(self) -> str:
        if isinstance(self.wanted, Feature):
            return f"set up the {self.wanted} on {self.node}"
        return f"set {self.node} up so that it meets `{self.wanted}`"


class FixGpu(NodeStep, frozen=True):
    gpu: str  # its UUID, or its slot
    behind_slot: str | None = None  # the UUID of the slot's GPU
    is_changing: bool = False  # it is sound, and waits for its new group or ID

    def _change(self, room: Room) -> Room:
        groups = []
        for group in room.node.groups:
            instances = [
                replace(instance, healthy=True) if uuid_of(instance.id) == self.gpu else instance
                for instance in group.instances or ()
            ]
            groups.append(replace(group, instances=instances))
        return replace(room, node=room.node.with_groups(groups))

    def __str__(self) -> str:
        gpu = f"{self.behind_slot} ({self.gpu})" if self.behind_slot else self.gpu
        if self.is_changing:
            return (
                f"let {gpu} on {self.node} take its new group or ID, which it does within a minute "
                "once no allocation holds it, not even one of this job"
            )
        return f"put {gpu} on {self.node} back in service"


class EndJob(Step, frozen=True):
    job: JobKey
    only_stopping: bool  # it is enough that those of its allocations end which were told to stop

    def change_room(self, room: Room) -> Room:
        return replace(room, uses=tuple(use for use in room.uses if not self._ends(use)))

    def _ends(self, use: Use) -> bool:
        return use.job == self.job and (use.stopping or not self.only_stopping)

    def __str__(self) -> str:
        if self.only_stopping:
            return f"wait for the allocations of {'/'.join(self.job)} that are stopping"
        return f"wait for {'/'.join(self.job)} to end, or stop it"


class AwaitUnreadable(NodeStep, frozen=True):
    def _change(self, room: Room) -> Room:
        return replace(room, uses=tuple(use for use in room.uses if use.job))

    def __str__(self) -> str:
        return f"wait for the jobs of other namespaces on {self.node} to end"


class AwaitOwn(Step, frozen=True):
    """For a batch job, whose allocations can take turns."""

    at_once: int

    def __str__(self) -> str:
        return (
            f"wait for its own allocations to end, since there is room for {self.at_once} at a time"
        )


class MoveAllocation(Step, frozen=True):
    """For one that waits on its node. A stop frees its IDs, which the scheduler may reuse."""

    namespace: str
    alloc_id: str
    node: str

    def __str__(self) -> str:
        command = f"nomad alloc stop -namespace {shlex.quote(self.namespace)} {self.alloc_id[:8]}"
        return (
            f"move it with `{command}`, which spends no reschedule attempt; "
            f"if it comes back to {self.node}, wait 15 s and stop it again"
        )


class Evaluate(Step, frozen=True):
    job: JobKey

    def __str__(self) -> str:
        return f"have Nomad try again, with `nomad job eval -namespace {shlex.join(self.job)}`"


class AddGpus(Step, frozen=True):
    def __str__(self) -> str:
        return "add a node that suits it, or run `nomad-gpu doctor` on one that should"


def _with_block(needs: Needs, number: int, request: DeviceRequest) -> Needs:
    return replace(needs, blocks={**needs.blocks, number: request})
