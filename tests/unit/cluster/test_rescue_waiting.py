"""Which allocations that wait on their node for a GPU `rescue` may move."""

import pytest

from nomad_gpu.cluster import rescue_waiting
from nomad_gpu.cluster.rescue_waiting import NodeQueue
from tests.unit.cluster.records import NOW, allocation

QUEUES = {"n": NodeQueue("gpu-1", {(("nvidia", "gpu", "A100"), "GPU-0")})}
RUNNING = {"State": "running", "Events": [{"Type": "Started", "Time": 10**9}]}


def found(*allocations):
    return list(rescue_waiting.find_waiting(QUEUES, allocations, NOW))


def beside_a_running_task(lifecycle):
    waiting = allocation(0, age=0, state="pending", TaskStates={"other": RUNNING})
    waiting.allocated_resources.task_lifecycles = {"other": lifecycle}
    return waiting


@pytest.mark.parametrize(
    ("candidate", "may_move"),
    [
        (allocation(0, age=0), True),
        (beside_a_running_task({"Hook": "prestart"}), True),
        (beside_a_running_task(None), False),
        (allocation(0, age=1), False),  # the servers have yet to learn that its ID has a GPU
        (allocation(1, age=0), False),
        (allocation(0, age=0, CreateTime=(NOW - 29) * 10**9), False),
        (allocation(0, age=0, DesiredStatus="stop"), False),
        (allocation(0, age=0, NodeID="other"), False),
    ],
)
def test_no_move_costs_any_work(candidate, may_move):
    assert bool(found(candidate)) == may_move


@pytest.mark.parametrize(
    "job",
    [{"Meta": {"nomad_gpu_rescue": "false"}}, {"Type": "system"}],
)
def test_what_keeps_a_job_on_a_failed_gpu_keeps_it_waiting(job):
    (waiting,) = found(allocation(0, age=0))
    assert rescue_waiting.reason_to_leave(waiting, waiting.allocation.job) is None
    assert rescue_waiting.reason_to_leave(waiting, allocation(0, job=job).job)
