"""Says, from what a Nomad client has stored of an allocation, which of its tasks can still run and
what they hold. The sources cited are under Nomad's client/allocrunner."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from nomad_gpu.pool.groups import VENDOR
from nomad_gpu.pool.holds import Hold, Holder, Task
from nomad_gpu.pool.listings import kind_of
from nomad_gpu.tasks.records import AllocationRecord


class StoredTask(Struct, frozen=True):
    task: Task
    begun: bool = False  # the client has stored something of it, which it does before Reserve
    dead: bool | None = None  # None if its state has yet to be stored
    run_complete: bool = False  # it is dead, and `nomad alloc restart -all-tasks` cannot revive it
    reserved: bool = False  # the client has stored the response of Reserve
    named_gpus: Mapping[str, str] = {}  # by the ID of a slot or a share, its GPU in that response


class StoredAllocation(Struct, frozen=True):
    record: AllocationRecord
    tasks: tuple[StoredTask, ...]
    cgroup_overrides: tuple[str, ...] = ()  # the cgroups that its tasks chose for themselves

    @property
    def begun(self) -> bool:
        return any(task.begun for task in self.tasks)

    @property
    def is_final(self) -> bool:
        """Whether no task can run again, whatever the client stores later."""
        return all(task.dead and task.run_complete for task in self.tasks)

    @property
    def live_tasks(self) -> list[StoredTask]:
        """The tasks that run, or may yet.

        A dead task can be revived, with its old GPUs, until all but the poststop tasks are dead or
        the allocation is stopped. Then the client marks it complete (taskrunner/task_runner.go).
        """
        # A late update writes a deleted allocation back, without tasks, and nothing ends that
        # record (updateAlloc in client/client.go).
        if is_stopped(self.record) and not self.begun:
            return []
        if all(map(self._is_dead, self.tasks)):
            return []
        return [task for task in self.tasks if not (task.dead and task.run_complete)]

    def holds(self) -> Iterator[Hold]:
        record = self.record
        holder = Holder(record.namespace, record.job_id, record.task_group, record.id)
        for stored in self.live_tasks:
            blocks = record.task_resources[stored.task.name].devices or ()
            for devices in (block for block in blocks if block.vendor == VENDOR):
                for device_id in devices.ids or ():
                    yield Hold(
                        holder,
                        devices.type,
                        devices.name,
                        device_id,
                        kind_of(devices.type, devices.name, device_id),
                        reserved=stored.reserved,
                        gpu_uuid=stored.named_gpus.get(device_id),
                        task=stored.task.name,
                        begun=stored.begun,
                        create_index=record.create_index,
                    )

    def _is_dead(self, task: StoredTask) -> bool:
        # The servers' status counts only for a task with no state, since "lost" tasks run on.
        return has_ended(self.record) if task.dead is None else task.dead


def is_stopped(record: AllocationRecord) -> bool:
    return record.desired_status in ("stop", "evict")


def has_ended(record: AllocationRecord) -> bool:
    return record.client_status in ("complete", "failed")
