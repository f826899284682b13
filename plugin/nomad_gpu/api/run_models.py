"""The answers of Nomad's API that only `run` reads."""

from msgspec import field

from nomad_gpu.api.record import Record


class TaskEvent(Record):
    type: str
    display_message: str = ""
    details: dict[str, str] | None = None

    def detail(self, name: str) -> str:
        return (self.details or {}).get(name, "")


class TaskHistory(Record):
    state: str = "pending"
    events: list[TaskEvent] | None = None  # the last ten

    @property
    def is_dead(self) -> bool:
        return self.state == "dead"

    def of_type(self, *types: str) -> list[TaskEvent]:
        return [event for event in self.events or () if event.type in types]


class RunAllocation(Record):
    id: str = field(name="ID")
    node_id: str = field(name="NodeID", default="")
    node_name: str = ""
    create_index: int = 0
    client_status: str = "pending"
    desired_status: str = "run"
    desired_description: str = ""
    task_states: dict[str, TaskHistory] | None = None

    def task(self, name: str) -> TaskHistory:
        return (self.task_states or {}).get(name) or TaskHistory()


class LogFrame(Record):
    """A piece of one log file. One with no data only keeps the connection alive."""

    file: str = ""  # such as "alloc/logs/main.stdout.3"
    offset: int = 0  # in that file, of the end of the first read that went into `data`
    data: bytes = b""


class NodeCounts(Record):
    """What the scheduler made of the ready nodes, for a task group that it could not place."""

    nodes_evaluated: int = 0
    nodes_filtered: int = 0  # they would not do even when idle


class Plan(Record):
    failures: dict[str, NodeCounts] | None = field(name="FailedTGAllocs", default=None)


class _PoolConfiguration(Record):
    default: str = ""


class Namespace(Record):
    node_pool_configuration: _PoolConfiguration | None = None  # only in Nomad Enterprise
