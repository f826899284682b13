"""The driver's limit on the memory of raw_exec tasks, on real cgroups. The test plays Nomad.

tests/guard/test_memory_limit.py has containers. tests/vm/debian/test_driver_limits.py has both
under a real agent, on a kernel that has the controller.
"""

import time

import pytest

from nomad_gpu.isolation import grants
from nomad_gpu.nvml.limits import NO_LIMIT
from nomad_gpu.sim import answers
from tests.plugin.test_confinement import BareTasks
from tests.support import driver_limits
from tests.support.driver_limits import GIB
from tests.support.processes import alive

SET = "nvmlDeviceSetMemoryLimits_v1"
WHOLE_GPU = 47  # GiB


class LimitedTasks(BareTasks):
    """The first GPU is offered by the GiB."""

    def gib(self, first, count):
        return [f"{self.uuids[0]}::{number}" for number in range(first, first + count)]

    def allocates(self, task, *gib, gpu=0):
        return self.output(task, *driver_limits.allocate(self.plugin.machine, gpu, *gib)).split()

    def why_not(self, task):
        """Why the task has no limit of the driver's. None if it has one."""

        def found():
            tasks = self.plugin.status().driver_limits.tasks
            return [why for name, why in tasks.items() if task.id[:8] in name]

        return self.plugin.wait_for(found)[0]

    def children(self):
        every = self.plugin.process.children()
        return [c for c in every if alive(c) and "limits_child" in " ".join(c.cmdline())]


@pytest.fixture
def new_node(new_plugin, simulate, cleanup):
    def start(*, new_driver=True, **settings):
        machine = simulate("nvlink-pairs-4")
        if new_driver:
            driver_limits.upgrade(machine)
        node = LimitedTasks(new_plugin(machine, cgroups="v2"), cleanup)
        node.plugin.start(**{"memory_gpu_ids": machine.uuids[:1]} | settings)
        return node

    return start


def waited_or_limited(node, action):
    """Whether the action returned with a new limit set, or only after its second had passed."""
    machine = node.plugin.machine
    machine.fault(SET, stall=0.3)
    before, began = machine.limits(0), time.monotonic()
    result = action()
    assert machine.limits(0) != before or time.monotonic() - began > 1
    machine.heal()
    return result


def test_a_task_has_its_limit_before_it_starts_and_sees_it_as_the_size_of_the_gpu(new_node):
    node = new_node()
    small = waited_or_limited(node, lambda: node.start(*node.gib(0, 4)))
    with_cores, whole = node.start(*node.gib(4, 10), cores=[1]), node.start(node.uuids[1])
    assert node.why_not(small) is node.why_not(with_cores) is None
    assert node.allocates(small, 3, 2, 1) == ["4", "ok", "out-of-memory", "ok"]
    assert node.allocates(with_cores, 10) == ["10", "ok"]
    assert node.allocates(whole, 40, gpu=1) == [str(WHOLE_GPU), "ok"]
    # No ancestor has a limit, and there is no soft limit for dmem to add to them.
    assert node.plugin.machine.limits(0) == {
        str(node.cgroup(small)): (0, 4 * GIB),
        str(node.cgroup(with_cores)): (0, 10 * GIB),
    }
    node.plugin.wait_for_polls()
    assert node.plugin.machine.calls()[SET] == 2


def test_a_share_is_limited_on_the_gpu_that_was_chosen_for_it(new_node):
    node = new_node(memory_gpu_ids=[], memory_on_demand=True)
    share = node.start("share-0::0", "share-0::1")
    uuid = share.reserved_env["NOMAD_GPU_UUIDS"]
    assert node.why_not(share) is None
    assert node.allocates(share, 3, gpu=node.uuids.index(uuid)) == ["2", "out-of-memory"]
    granted = grants.load(str(node.plugin.state_dir))
    (ids,) = granted.device_ids.values()
    assert grants.memory_limits(granted, ids) == {uuid: 2 * GIB}


def test_the_limit_is_back_after_a_reboot_and_after_the_driver_has_dropped_it(new_node):
    node = new_node()
    machine, task = node.plugin.machine, node.start(*node.gib(0, 4))
    assert node.why_not(task) is None
    node.reboot(machine.drop_limits)
    node.plugin.wait_for(lambda: node.allocates(task) == ["4"])

    node.plugin.cli("release")
    machine.drop_limits()
    assert node.allocates(task) == [str(WHOLE_GPU)]
    node.plugin.cli("resume")
    node.plugin.wait_for(lambda: node.allocates(task) == ["4"])


def test_under_warn_no_limit_is_set_and_an_earlier_one_is_lifted(new_node):
    node = new_node()
    earlier = node.start(*node.gib(0, 4))
    assert node.why_not(earlier) is None
    assert grants.load(str(node.plugin.state_dir)).sizes == dict.fromkeys(node.gib(0, 4), GIB)
    node.plugin.restart(memory_overrun="warn")
    later = node.start(*node.gib(4, 2))
    lifted = {str(node.cgroup(earlier)): (0, NO_LIMIT)}
    node.plugin.wait_for(lambda: node.plugin.machine.limits(0) == lifted)
    assert node.allocates(earlier, 5) == node.allocates(later, 5) == [str(WHOLE_GPU), "ok"]
    assert not grants.load(str(node.plugin.state_dir)).sizes
    assert "warn" in node.plugin.status().driver_limits.problem


def test_a_limit_is_lifted_from_a_gpu_that_is_slow_to_be_read(new_node):
    node = new_node()
    machine, task = node.plugin.machine, node.start(*node.gib(0, 4))
    assert node.why_not(task) is None
    machine.fault("nvmlDeviceGetName", gpu=0, fate="hang")
    node.plugin.restart(memory_overrun="warn", wait=False)
    node.plugin.wait_for_polls(gpu=1)
    machine.heal()
    node.plugin.wait_for(lambda: machine.limits(0) == {str(node.cgroup(task)): (0, NO_LIMIT)})


def test_no_task_keeps_a_limit_that_an_ended_task_left_behind(new_node):
    node = new_node(memory_on_demand=True)
    plugin = node.plugin
    whole, by_exec = plugin.place(node.uuids[1]), plugin.place(*node.gib(0, 4), driver="exec")
    driver_limits.leave_behind(plugin, 1, node.cgroup(whole), 2)
    driver_limits.leave_behind(plugin, 0, node.cgroup(by_exec), 2)
    began = time.monotonic()
    plugin.start_task(whole)
    lifted = {str(node.cgroup(whole)): (0, NO_LIMIT)}
    assert plugin.machine.limits(1) == lifted or time.monotonic() - began > 1
    plugin.wait_for(lambda: node.allocates(whole, 40, gpu=1) == [str(WHOLE_GPU), "ok"])
    plugin.start_task(by_exec)
    plugin.wait_for(lambda: plugin.machine.limits(0) == {str(node.cgroup(by_exec)): (0, NO_LIMIT)})


def test_release_waits_for_a_call_that_sets_a_limit(new_node):
    node = new_node()
    node.plugin.machine.fault(SET, stall=4)
    node.start(*node.gib(0, 4))
    assert node.plugin.cli("release").returncode == 0
    assert not node.plugin.machine.holders()


def test_an_older_driver_is_not_asked(new_node):
    node = new_node(new_driver=False)
    loads = node.plugin.machine.loads()
    node.start(*node.gib(0, 4))
    assert node.plugin.status().driver_limits.problem == "the driver is older than R615"
    assert node.plugin.machine.loads() == loads
    assert not grants.load(str(node.plugin.state_dir)).sizes


def test_a_task_starts_whatever_the_driver_does(new_node):
    node = new_node()
    machine, seen = node.plugin.machine, node.plugin.ever_unhealthy()
    # Elsewhere, OPERATING_SYSTEM means a GPU that is blocked.
    machine.fault(SET, error=answers.OPERATING_SYSTEM)
    assert "error 17" in node.why_not(node.start(*node.gib(0, 1)))
    machine.heal()
    machine.fault("nvmlDeviceGetMemoryLimits_v1", error=answers.NOT_FOUND)
    assert "reports no limit" in node.why_not(node.start(*node.gib(1, 1)))
    elsewhere = node.start(*node.gib(2, 1), config={"cgroup_v2_override": "mine"})
    assert "neither a container" in node.why_not(elsewhere)
    machine.fault(SET, fate="crash")
    assert "status -11" in node.why_not(node.start(*node.gib(3, 1)))
    assert len(node.plugin.logged("the driver does not limit")) == 4

    machine.fault(SET, fate="hang")
    tasks = [node.start(*node.gib(first, 1)) for first in (4, 5)]
    assert len(node.plugin.wait_for(node.children)) == 1  # Reserve has not waited for it
    machine.heal()
    node.plugin.wait_for(lambda: [node.allocates(task) for task in tasks] == [["1"], ["1"]])
    assert not seen
