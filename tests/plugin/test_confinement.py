"""What a raw_exec task can open, under the kernel's real device programs. The test plays Nomad.

With no driver behind a node, opening it fails with ENXIO if that is allowed, and with EPERM if not.
tests/vm/debian/test_guest.py has the same under a real agent.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from nomad_gpu import executables
from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.errors import Error
from nomad_gpu.install import confinement
from nomad_gpu.install.plan import InstallPlan, carry_out
from nomad_gpu.isolation import device_cgroup
from nomad_gpu.nomad.proto import device_pb2
from tests.support.waiting import until

SLICE = Path("/sys/fs/cgroup/nomad.slice")
EVERY_GPU = {"0", "1", "2", "3"}
PROBE = """
for node in /dev/nvidia[0-9] /dev/nvidia-caps/*; do
  case $(head -c0 $node 2>&1) in *"No such device"*) echo ${node#/dev/nvidia};; esac
done
"""


class BareTasks:
    def __init__(self, plugin, cleanup):
        self.plugin, self.cleanup, self.inside = plugin, cleanup, plugin.sandbox.run
        self.uuids = plugin.machine.uuids
        self.make_slices()

    def make_slices(self):
        for name in ("share.slice", "reserve.slice"):
            self.inside((SLICE / name).mkdir, parents=True)

    def cgroup(self, task):
        return SLICE / f"{'reserve' if task.cores else 'share'}.slice/{task.id}.{task.task}.scope"

    def start(self, *ids, **fields):
        """Reserves the IDs, if there are any, and notes that the task has started."""
        task = self.plugin.run(*ids, **fields) if ids else self.plugin.place(**fields)
        task.directory = str(self.plugin.directory / task.id)
        self.plugin.client_state.save()
        return task

    def spawn(self, task, *command, **options):
        self.inside(self.cgroup(task).mkdir, exist_ok=True)
        enter = ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', self.cgroup(task)]
        process = self.inside(subprocess.Popen, [*enter, *command], text=True, **options)
        self.cleanup.callback(lambda: (process.kill(), process.wait()))
        return process

    def keep_running(self, task, script=":"):
        process = self.spawn(task, "sh", "-c", f"{script}; echo; sleep 600", stdout=subprocess.PIPE)
        with process.stdout:
            process.stdout.readline()

    def output(self, task, *command):
        process = self.spawn(task, *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return process.communicate()[0]

    def opens(self, task, *wrapper):
        """The GPU nodes that the task can open, by what follows /dev/nvidia in their paths."""
        return set(self.output(task, *wrapper, "sh", "-c", PROBE).split())

    def minor(self, gpu):
        return str(self.plugin.machine.spec.gpus[gpu].minor)

    def reboot(self, meanwhile=lambda: None, **changes):
        def lose_the_cgroups():
            self.inside((SLICE / "cgroup.kill").write_text, "1")
            until(lambda: "populated 0" in self.inside((SLICE / "cgroup.events").read_text))
            self.inside(subprocess.check_call, ["find", SLICE, "-type", "d", "-delete"])
            self.make_slices()
            meanwhile()

        self.plugin.reboot(lose_the_cgroups, wait=False, **changes)

    def swap_minors(self, first, second):
        with self.plugin.machine.edit() as spec:
            a, b = spec.gpus[first], spec.gpus[second]
            a.minor, b.minor = b.minor, a.minor


@pytest.fixture
def new_node(new_plugin, cleanup):
    def start(profile="nvlink-pairs-4", **settings):
        node = BareTasks(new_plugin(profile, cgroups="v2"), cleanup)
        node.plugin.start(**settings)
        return node

    return start


def visible(task):
    return task.reserved_env.get("CUDA_VISIBLE_DEVICES")


def test_a_task_opens_its_own_gpus_and_one_with_no_reservation_opens_none(new_node):
    node = new_node()
    pair, with_cores = node.start(*node.uuids[1:3]), node.start(node.uuids[3], cores=[1])
    assert (node.opens(pair), visible(pair)) == ({node.minor(1), node.minor(2)}, "0,1")
    assert (node.opens(with_cores), visible(with_cores)) == ({node.minor(3)}, "0")
    for plain in (node.start(), node.start(cores=[0])):
        assert node.opens(plain) == set()
    others = "head -qc0 /dev/nvidiactl /dev/nvidia-uvm /dev/null; mknod /dev/made c 195 1; echo $?"
    assert [
        line.rpartition(": ")[2] for line in node.output(plain, "sh", "-c", others).splitlines()
    ] == [
        *["No such device or address"] * 2,
        "0",
    ]
    assert node.plugin.status().confinement.on


def test_a_task_with_two_blocks_of_slots_gets_all_of_its_gpus(new_node):
    node = new_node(placement="best-linked")
    task = node.plugin.place("slot-0", "slot-1", "slot-2")
    for block in (["slot-0"], ["slot-1", "slot-2"]):
        variables = node.plugin.call(device_pb2, "Reserve", device_ids=block).container_res.envs
    gpus = [node.uuids.index(uuid) for uuid in variables["NOMAD_GPU_UUIDS"].split(",")]
    assert (len(gpus), variables["CUDA_VISIBLE_DEVICES"]) == (3, "0,1,2")
    assert variables["NVIDIA_VISIBLE_DEVICES"] == variables["NOMAD_GPU_UUIDS"]
    assert node.opens(task) == set(map(node.minor, gpus))


def test_a_share_opens_the_gpu_that_was_chosen_for_it_also_after_a_reboot(new_node):
    node = new_node(memory_on_demand=True)
    node.start(node.uuids[1])  # its bridged partner is GPU 3
    share = node.start("share-0::0", "share-0::1")
    assert (node.opens(share), visible(share)) == ({node.minor(3)}, "0")
    node.reboot(meanwhile=(node.plugin.state_dir / "shares.json").unlink)
    until(lambda: node.opens(share) == {node.minor(3)})


def test_a_mig_device_opens_its_gpu_and_its_own_capabilities(new_node):
    node = new_node("a100-mig")
    uuid = node.plugin.machine.spec.gpus[0].slices[0].uuid
    response = node.plugin.start_task(task := node.plugin.place(uuid))
    given = {each.host_path.removeprefix("/dev/nvidia") for each in response.devices}
    assert node.opens(task) == given - {"ctl", "-uvm", "-uvm-tools"}
    assert (len(node.opens(task)), visible(task)) == (3, uuid)


def test_it_holds_through_a_kill_a_reboot_and_a_renumbering(new_node):
    node = new_node()
    task, plain = node.start(node.uuids[1]), node.start()
    node.plugin.kill_and_restart()
    assert (node.opens(task), node.opens(plain)) == ({node.minor(1)}, set())

    # The first message must find the programs in place, though NVML has yet to answer.
    before = node.minor(1)
    node.reboot(lambda: (node.swap_minors(1, 2), node.plugin.machine.fault(fate="hang")))
    assert node.minor(1) != before
    assert (node.opens(task), node.opens(plain)) == ({node.minor(1)}, set())

    node.plugin.machine.heal()
    node.plugin.cli("release")
    node.swap_minors(1, 2)
    node.plugin.wait_for(lambda: node.opens(task) == {before})


def test_a_hung_gpu_takes_no_gpu_from_a_running_task(new_node):
    node = new_node()
    task, machine = node.start(node.uuids[1]), node.plugin.machine

    machine.fault(fate="hang")
    # Through R580, a hung GPU's file blocks its reader.
    (file,) = machine.folder.glob(f"proc/**/{machine.spec.gpus[0].pci_address}/information")
    file.unlink()
    os.mkfifo(file)
    node.plugin.kill_and_restart(wait=False)
    assert (node.opens(task), node.opens(node.start())) == ({node.minor(1)}, set())


def test_tasks_that_were_running_keep_what_they_could_open(new_node):
    node = new_node(confine_raw_exec=False)
    holder = node.start(node.uuids[0], job_env={"CUDA_VISIBLE_DEVICES": "3"}, job_id="pinned")
    plain, ended = node.start(), node.start(node.uuids[1])
    for task in (holder, plain):
        node.keep_running(task)
    assert (visible(holder), visible(ended)) == (None, node.uuids[1])
    for _ in range(2):
        node.plugin.restart(confine_raw_exec=True)
        assert node.opens(holder) == node.opens(plain) == EVERY_GPU
    assert (node.opens(ended), node.opens(node.start())) == ({node.minor(1)}, set())
    (named,) = node.plugin.status().confinement.must_change
    assert "default/pinned" in named
    assert node.plugin.logged(task=named)
    node.reboot()
    assert (node.opens(holder), node.opens(plain)) == ({node.minor(0)}, set())


@pytest.mark.parametrize("off", [{"confine_raw_exec": False}, {"enabled": False}])
def test_turned_off_it_leaves_only_what_keeps_indexes_true(new_node, off):
    node = new_node()
    indexed, plain = node.start(node.uuids[1]), node.start()
    own_value = node.start(node.uuids[2], job_env={"CUDA_VISIBLE_DEVICES": "0"})
    assert node.opens(own_value) == {node.minor(2)}
    for again in (node.plugin.restart, node.reboot):
        again(**off)
        assert node.opens(plain) == node.opens(own_value) == EVERY_GPU
        assert node.opens(indexed) == {node.minor(1)}


def test_an_ignored_gpu_stays_open_to_every_task_but_those_with_indexes(new_node):
    node = new_node()
    earlier = node.start(node.uuids[1])
    node.plugin.restart(ignored_gpu_ids=[node.uuids[0]])
    later = node.start(node.uuids[2])
    assert (node.opens(earlier), node.opens(node.start())) == ({node.minor(1)}, {node.minor(0)})
    assert (node.opens(later), visible(later)) == ({node.minor(0), node.minor(2)}, node.uuids[2])


def test_a_task_that_can_get_no_program_is_served_with_the_denial_lifted(new_node):
    node = new_node()
    node.plugin.client_state.version = b"4"
    unknown = node.start(node.uuids[0])
    assert (node.opens(unknown), visible(unknown)) == (EVERY_GPU, node.uuids[0])
    state = node.plugin.status().confinement
    assert (state.on, state.problem.code) == (False, "unreadable")


def test_the_denial_stays_lifted_while_a_holders_job_cannot_be_decoded(new_node):
    node = new_node()
    unknown = node.start(node.uuids[0], record={"Job": None})
    node.plugin.restart()
    assert (node.opens(unknown), visible(unknown)) == (EVERY_GPU, node.uuids[0])
    assert node.plugin.status().confinement.problem.code == "unknown-caller"
    node.plugin.end(unknown)
    node.plugin.wait_for(lambda: node.plugin.status().confinement.on)


def test_other_drivers_and_a_cgroup_of_the_jobs_own_get_no_program(new_node):
    node = new_node()
    for uuid, fields, expected in zip(
        node.uuids,
        [{"driver": "exec"}, {"driver": "docker"}, {"config": {"cgroup_v2_override": "mine"}}],
        ["0", None, node.uuids[2]],
        strict=False,
    ):
        task = node.start(uuid, **fields)
        assert (visible(task), node.inside(node.cgroup(task).exists)) == (expected, False)
    assert node.plugin.status().confinement.on


def test_the_cgroup_of_a_task_that_never_starts_is_removed(new_node):
    node = new_node()
    task = node.plugin.run(node.uuids[0])
    assert device_cgroup.is_ours(node.inside(device_cgroup.attached, node.cgroup(task)))
    node.plugin.end(task)
    node.plugin.wait_for(lambda: not node.inside(node.cgroup(task).exists))


def test_unconfined_opens_every_gpu_and_leaves_a_holders_other_processes_their_own(new_node):
    node = new_node()
    holder, plain = node.start(node.uuids[1]), node.start()
    unconfined = [executables.find("nomad-gpu"), "unconfined", "--"]
    as_nobody = (
        "import locale, os, shutil; from nomad_gpu.cli import main, unconfined; os.setuid(65534); "
    )
    not_root = sys.executable, "-c", f"{as_nobody}main.main(['unconfined', '--', 'echo', 'ran'])"
    assert "as root" in node.output(plain, *not_root)
    assert node.opens(holder, *unconfined) == node.opens(plain, *unconfined) == EVERY_GPU
    assert node.opens(holder) == {node.minor(1)}
    show = [
        "env",
        "CUDA_VISIBLE_DEVICES=0",
        *unconfined,
        "sh",
        "-c",
        "echo ${CUDA_VISIBLE_DEVICES-unset}",
    ]
    assert node.output(holder, *show) == "unset\n"
    node.plugin.restart()
    assert (node.opens(plain), node.output(plain, *not_root)) == (EVERY_GPU, "ran\n")


def test_uninstall_waits_for_indexes_and_then_leaves_no_denial(new_node):
    node = new_node()
    indexed, plain = node.start(node.uuids[1]), node.start()
    config = AgentConfig(client_state_dir=str(node.plugin.directory))
    with pytest.raises(Error, match=indexed.id[:8]):
        node.inside(confinement.uninstall, config, InstallPlan())
    node.plugin.end(indexed)
    node.inside(carry_out, node.inside(confinement.uninstall, config, InstallPlan()))
    later = node.start(node.uuids[2])  # the plugin runs on until the agent restarts
    node.plugin.wait_for(lambda: not node.plugin.status().confinement.on)
    assert (node.opens(plain), node.opens(later), visible(later)) == (
        EVERY_GPU,
        EVERY_GPU,
        node.uuids[2],
    )
    node.plugin.restart()
    assert node.opens(node.start()) == set()
