"""The driver's limit on a container's memory, under real Docker, Podman and runc on cgroup v2.

The test plays Nomad's task driver. tests/vm/debian/test_driver_limits.py has a real agent.
"""

import json
import uuid
from pathlib import Path

import pytest

from nomad_gpu.nvml.limits import NO_LIMIT
from nomad_gpu.sim import answers
from tests.guard import engines
from tests.guard.host import Host
from tests.support import driver_limits
from tests.support.driver_limits import GIB
from tests.support.prerequisites import need_command

pytestmark = pytest.mark.timeout(900)  # with the wait for another test's Docker daemon

SET = "nvmlDeviceSetMemoryLimits_v1"
SCRIPT = ["sh", "-c", "for each in /limits/*; do cat $each; echo; done; cat /proc/self/cgroup"]
TOO_SLOW = "NVML took over 1 s"


class ContainerNode:
    def __init__(self, plugin, host):
        self.plugin, self.host = plugin, host
        self.machine, self.uuids = plugin.machine, plugin.machine.uuids
        self.three_gib = [f"{self.uuids[0]}::{number}" for number in range(3)]
        self.engine = None  # given variables and volumes, it runs SCRIPT and returns the output
        self.before_start = lambda: None
        self.cgroup = None  # of the last container

    def run(self, *ids):
        """The soft and hard limits that were on the container when its program began."""
        task = self.plugin.run(*ids, driver="docker")
        variables = task.reserved_env | {"NOMAD_GPU_MEMORY_MIB": "9999"}  # as a job could
        (directory := self.host.directory / str(uuid.uuid4()) / "alloc").mkdir(parents=True)
        volumes = [f"{directory}:/alloc", f"{self.machine.folder}/limits:/limits"]
        self.machine.drop_limits()
        self.before_start()
        self.host.syslog.clear()
        lines = self.engine([*map("=".join, variables.items())], volumes).splitlines()
        self.plugin.end(task)
        self.cgroup = Path(lines[-1].replace("0::", "/sys/fs/cgroup"))
        limits = [line.split()[:2] for line in lines if line.endswith(f" {self.cgroup}")]
        return tuple(map(int, limits[0])) if limits else None

    def run_in_time(self, *ids):
        """On a busy machine, even a sound driver can take over the guard's second."""
        for _ in range(20):
            limit = self.run(*ids)
            if not any(TOO_SLOW in line for line in self.host.syslog):
                return limit
        raise AssertionError("the guard never had an answer in time")


@pytest.fixture
def node(new_plugin, simulate, new_directory, cleanup):
    machine = driver_limits.upgrade(simulate("nvlink-pairs-4"))
    plugin = new_plugin(machine, cgroups="v2")
    host = Host(plugin.sandbox, new_directory(), plugin.state_dir)
    cleanup.callback(host.close)
    plugin.sandbox.run(Path("/run/opengl-driver").symlink_to, machine.folder)
    plugin.start(memory_gpu_ids=machine.uuids[:1])
    return ContainerNode(plugin, host)


def test_a_container_has_its_limit_before_its_program_begins_or_else_starts_without(node, cleanup):
    need_command("dockerd")
    daemon, three_gib = json.loads(engines.example("daemon.json")), node.three_gib
    docker = cleanup.enter_context(engines.Docker(node.host.sandbox, node.host.directory, daemon))
    node.engine = lambda env, binds: docker.run(SCRIPT, env, Binds=binds, CgroupnsMode="host")
    assert node.run_in_time(*three_gib) == (0, 3 * GIB)
    assert not node.host.syslog

    loads = node.machine.loads()
    assert (node.run(node.uuids[1]), node.machine.loads()) == (None, loads)

    node.machine.fault(SET, error=answers.NOT_SUPPORTED)
    assert node.run_in_time(*three_gib) is None
    node.host.wait_for_syslog(f"{SET} gave error 3")

    node.machine.fault(SET, fate="hang")
    assert node.run(*three_gib) is None
    node.host.wait_for_syslog(TOO_SLOW)
    node.plugin.wait_for(lambda: node.machine.holders() == [w.pid for w in node.plugin.workers])

    node.machine.heal()
    node.host.configure(nvidia_runtime=None)  # the guard then runs runc itself
    assert node.run_in_time(*three_gib) == (0, 3 * GIB)

    # A whole GPU may have served shares. The driver reports a parent's limit as the container's.
    node.plugin.restart(memory_on_demand=True)
    assert (node.run_in_time(node.uuids[2]), node.host.syslog) == (None, [])
    node.before_start = lambda: driver_limits.leave_behind(node.plugin, 1, node.cgroup.parent, 2)
    assert node.run_in_time(node.uuids[1]) == (0, NO_LIMIT)


def test_under_podman(node):
    need_command("podman")
    podman = engines.Podman(
        node.host.sandbox, node.host.directory, engines.example("containers.conf")
    )

    def run(env, volumes):
        options = [*(f"--env={each}" for each in env), *(f"--volume={each}" for each in volumes)]
        # The sandbox's cgroups may have no controller for processes.
        done = podman.run(*options, "--cgroupns=host", "--pids-limit=0", engines.IMAGE, *SCRIPT)
        assert done.stdout, done.stderr
        return done.stdout

    node.engine = run
    assert node.run_in_time(*node.three_gib) == (0, 3 * GIB)
