"""Which allocation has the command, and what its state means for the exit status."""

from collections.abc import Iterable
from typing import NamedTuple

from nomad_gpu.api.run_models import RunAllocation, TaskEvent, TaskHistory
from nomad_gpu.cluster.run.request import MAIN, TIME_LIMIT, Request

TIMED_OUT = 124
NOT_RUN = 125  # or lost
INTERRUPTED = 130  # by SIGINT
_KILLED = 137  # by SIGKILL
# The types of events, from nomad/structs/structs.go.
_STARTED, _TERMINATED, _KILLING = "Started", "Terminated", "Killing"
_STARTS_AGAIN = ("Failed Restoring Task", "Restart Signaled", "Restarting")
_CANNOT_START = ("Driver Failure", "Setup Failure", "Failed Validation", "Task hook failed")


class Outcome(NamedTuple):
    status: int
    words: str = ""


def current(allocations: Iterable[RunAllocation]) -> RunAllocation | None:
    """The oldest, unless Nomad ended that before the command began. None while it waits."""
    return next((each for each in allocations if not _ended_unused(each)), None)


def has_started(allocation: RunAllocation) -> bool:
    main = allocation.task(MAIN)
    return main.state == "running" or bool(main.of_type(_STARTED, _TERMINATED))


def must_stop(allocation: RunAllocation) -> bool:
    """Whether Nomad may be about to start the command a second time."""
    is_stopped = allocation.desired_status != "run"
    return has_started(allocation) and (is_stopped or _is_restarted(allocation))


def of(
    allocation: RunAllocation, request: Request, ram_mib: int, *, interrupted: bool
) -> Outcome | None:
    """None until the command has ended. `interrupted` is whether the user has stopped the job."""
    main, node = allocation.task(MAIN), allocation.node_name
    if not main.is_dead:
        if allocation.client_status in ("lost", "failed"):
            return Outcome(NOT_RUN, f"the command was lost, with its node {node}")
        return None
    if not has_started(allocation):
        return None if _ended_unused(allocation) else _not_started(allocation, request)
    if _is_restarted(allocation):
        return Outcome(NOT_RUN, f"the command was lost: Nomad restarted its task on {node}")
    end = next(iter(main.of_type(_TERMINATED)), None)
    if _was_killed(main):
        if cut_short := _by_time_limit(allocation.task(TIME_LIMIT), request):
            return cut_short
        if not interrupted:
            why = allocation.desired_description or "no reason is given"
            return Outcome(NOT_RUN, f"Nomad stopped the command on {node}: {why}")
        if not _has_exit_code(end):  # raw_exec may end its executor before that has reported
            return Outcome(INTERRUPTED, "the command was stopped; Nomad has no exit status for it")
    return _by_exit_code(end, ram_mib, was_killed=_was_killed(main))


def _ended_unused(allocation: RunAllocation) -> bool:
    main = allocation.task(MAIN)
    has_ended = main.is_dead or allocation.client_status == "complete"
    has_failed = main.of_type(*_CANNOT_START) and not _was_killed(main)
    is_stopped = allocation.desired_status != "run"
    return has_ended and is_stopped and not (has_started(allocation) or has_failed)


def _is_restarted(allocation: RunAllocation) -> bool:
    main = allocation.task(MAIN)
    return len(main.of_type(_STARTED)) > 1 or bool(main.of_type(*_STARTS_AGAIN))


def _was_killed(task: TaskHistory) -> bool:
    """Whether Nomad began to kill the task before it had ended or failed by itself."""
    ends = task.of_type(_KILLING, _TERMINATED, *_CANNOT_START)
    return bool(ends) and ends[0].type == _KILLING


def _not_started(allocation: RunAllocation, request: Request) -> Outcome:
    main = allocation.task(MAIN)
    words = f"the command could not start on {allocation.node_name}: {_failure(main)}"
    if request.user and not request.image and main.of_type("Driver Failure"):
        words += f"; the node needs the user {request.user} and an agent that is root, "
        words += "or else give --user ''"
    return Outcome(NOT_RUN, words)


def _failure(task: TaskHistory) -> str:
    events = task.of_type(*_CANNOT_START, _TERMINATED) or task.events
    return events[0].display_message if events else "no reason is given"


def _by_time_limit(limit: TaskHistory, request: Request) -> Outcome | None:
    if not limit.is_dead or _was_killed(limit) or not limit.of_type(*_CANNOT_START, _TERMINATED):
        return None
    if any(event.detail("exit_code") == "0" for event in limit.of_type(_TERMINATED)):
        return Outcome(TIMED_OUT, f"the time limit of {duration(request.seconds)} was reached")
    words = f"the command was stopped, as the `sleep` behind --time failed: {_failure(limit)}"
    return Outcome(NOT_RUN, words)


def _has_exit_code(end: TaskEvent | None) -> bool:
    """A driver that lost its process reports a negative code, or 0 with an error."""
    if not end:
        return False
    code = int(end.detail("exit_code"))
    return code > 0 or (code == 0 and not end.detail("exit_message"))


def _by_exit_code(end: TaskEvent | None, ram_mib: int, *, was_killed: bool) -> Outcome:
    if not end:
        return Outcome(NOT_RUN, "the command was lost: Nomad has no exit status for it")
    code, error = int(end.detail("exit_code")), end.detail("exit_message")
    if not _has_exit_code(end):
        return Outcome(NOT_RUN, f"the command was lost: {error or 'no reason is given'}")
    ram = f"its {ram_mib} MiB of RAM; raise --ram"
    if end.detail("oom_killed") == "true":
        return Outcome(code, f"the command ran out of {ram}")
    if code == _KILLED and not was_killed:  # on cgroup v1, raw_exec does not say why
        return Outcome(code, f"the command was killed, most likely for using more than {ram}")
    return Outcome(code)


def duration(seconds: float) -> str:
    """Such as "1h5m" or "42s", which --time would take."""
    whole = int(seconds)
    parts = {"h": whole // 3600, "m": whole // 60 % 60, "s": whole % 60}
    return "".join(f"{count}{unit}" for unit, count in parts.items() if count) or "0s"
