"""What the events of a task mean for the exit status."""

import pytest

from nomad_gpu.api.run_models import RunAllocation, TaskEvent, TaskHistory
from nomad_gpu.cluster.run import outcome
from nomad_gpu.cluster.run.request import Request

REQUEST = Request(job_id="job", command=("true",), seconds=3900)


def ended(code, **details):
    return TaskEvent("Terminated", details={"exit_code": str(code)} | details)


def task(*events, state="dead"):
    return TaskHistory(state, [TaskEvent(e, f"<{e}>") if isinstance(e, str) else e for e in events])


def allocation(main, limit=None, **more):
    tasks = {"main": main, "time-limit": limit or TaskHistory()}
    return RunAllocation(id="id", node_name="gpu-1", task_states=tasks, **more)


KILLED = task("Started", "Killing", ended(130))
STOPPED = {"desired_status": "stop", "desired_description": "it is drained"}


@pytest.mark.parametrize(
    ("state", "status", "words"),
    [
        (allocation(task("Started", ended(0))), 0, ""),
        (allocation(task("Started", ended(3), "Killing"), **STOPPED), 3, ""),
        (allocation(task("Started", ended(3)), task("Started", "Killing", ended(137))), 3, ""),
        (allocation(task("Started", ended(137))), 137, "most likely for using more than its 64"),
        (allocation(task("Started", ended(1, oom_killed="true"))), 1, "ran out of its 64 MiB"),
        (allocation(KILLED, task("Started", ended(0))), 124, "time limit of 1h5m"),
        (allocation(KILLED, task("Started", ended(127))), 125, "`sleep` behind --time failed"),
        (allocation(KILLED, **STOPPED), 125, "stopped the command on gpu-1: it is drained"),
        (allocation(task("Received", "Driver Failure", "Not Restarting")), 125, "<Driver Failure>"),
        (allocation(task("Started", ended(0, exit_message="no executor"))), 125, "no executor"),
        (allocation(task("Started", ended(-1))), 125, "lost"),
        (allocation(task("Started", "Failed Restoring Task", ended(0))), 125, "restarted"),
        (allocation(task("Started", state="running"), client_status="lost"), 125, "its node"),
    ],
)
def test_how_it_ended(state, status, words):
    end = outcome.of(state, REQUEST, 64, interrupted=False)
    assert (end.status, bool(end.words)) == (status, bool(words))
    assert words in end.words


@pytest.mark.parametrize("code", [3, 137])
def test_after_ctrl_c_the_status_is_the_commands(code):
    state = allocation(task("Started", "Killing", ended(code)), **STOPPED)
    assert outcome.of(state, REQUEST, 64, interrupted=True) == (code, "")


def test_ctrl_c_is_no_loss_even_if_the_driver_reports_no_status():
    state = allocation(task("Started", "Killing", ended(0, exit_message="EOF")), **STOPPED)
    assert outcome.of(state, REQUEST, 64, interrupted=True).status == 130


def test_a_silent_node_is_no_end():
    state = allocation(task("Started", state="running"), client_status="unknown")
    assert outcome.of(state, REQUEST, 64, interrupted=False) is None
    assert not outcome.must_stop(state)


def test_a_replacement_is_followed_only_if_the_command_cannot_have_begun():
    second = allocation(TaskHistory())
    unused = allocation(task("Received", "Killing"), **STOPPED)
    assert outcome.current([unused, second]) is second
    assert not outcome.must_stop(unused)
    for first in (
        allocation(KILLED, **STOPPED),
        allocation(task("Received", state="pending"), **STOPPED),
        allocation(TaskHistory(), client_status="lost", **STOPPED),
    ):
        assert outcome.current([first, second]) is first
