"""A driver that hangs, crashes, dawdles, arrives late or is replaced."""

import ctypes
import json
import os
import time

import pytest

from nomad_gpu.sim import answers
from tests.support.prerequisites import need
from tests.support.processes import alive
from tests.support.waiting import holds, until

POWER = "nvmlDeviceGetPowerUsage"


def reports_afresh(plugin, gpu, temperature, seconds=15):
    plugin.machine.set(gpu, temperature_c=temperature)
    uuid = plugin.machine.uuids[gpu]
    until(lambda: plugin.readings(uuid).get("Temperature") == f"{temperature} C", seconds)


@pytest.mark.parametrize("fate", ["hang", "crash"])
@pytest.mark.parametrize("call", [POWER, None])
def test_a_gpu_that_always_stops_the_worker_costs_only_itself(new_plugin, fate, call):
    plugin = new_plugin("dual-socket-8").start()
    machine, bad, seen = plugin.machine, plugin.machine.uuids[3], set()
    plugin.fingerprints.watchers.append(lambda _: seen.update(plugin.unhealthy))
    machine.fault(call, gpu=3, fate=fate)
    reports_afresh(plugin, 7, 50, seconds=8)  # before the hang is even noticed
    assert plugin.reserve(machine.uuids[7]).envs["NOMAD_GPU_UUIDS"] == machine.uuids[7]
    assert {"hang": "hung", "crash": "crashed"}[fate] in until(lambda: plugin.unhealthy, 30)[bad]
    reports_afresh(plugin, 7, 60)
    assert set(plugin.readings(bad).values()) == {"N/A"}
    holds(lambda: bad in plugin.unhealthy, 3)
    assert plugin.status().worker_restarts == (fate == "crash")
    machine.heal()
    until(lambda: not plugin.unhealthy, 40)
    assert seen == {bad}


@pytest.mark.timed
def test_a_gpu_that_hangs_from_the_start_and_shutdown_meanwhile(new_plugin):
    plugin = new_plugin("dual-socket-8")
    plugin.machine.fault(gpu=0, fate="hang")
    plugin.start()
    until(lambda: plugin.healthy == set(plugin.machine.uuids[1:]), 25)
    assert plugin.logged("cannot be identified")
    until(lambda: len(plugin.workers) == 2)  # one of them hanging, on trial
    workers = plugin.workers
    assert plugin.shut_down() == 0
    until(lambda: not any(map(alive, workers)), 2)


def test_old_readings_are_not_served_as_new(new_plugin):
    plugin = new_plugin("rtx2080").start()
    (uuid,) = plugin.ids
    assert plugin.readings(uuid)["Temperature"] == "38 C"
    plugin.workers[0].suspend()
    stopped = time.time()
    time.sleep(2.5)
    assert plugin.stats.get().groups[0].instance_stats[uuid].timestamp.seconds <= stopped
    until(lambda: plugin.readings(uuid)["Temperature"] == "N/A", 8)
    reports_afresh(plugin, 0, 50, seconds=30)  # and a silent worker is replaced


@pytest.mark.parametrize(
    "call",
    [
        "nvmlSystemGetCudaDriverVersion",
        "nvmlSystemGetConfComputeState",
        "nvmlDeviceGetTopologyCommonAncestor",
    ],
)
def test_a_crashing_call_that_is_no_one_gpus_fault_is_left_out(new_plugin, call):
    plugin = new_plugin("nvlink-pairs-4")
    plugin.machine.fault(call, fate="crash")
    plugin.start()
    until(lambda: len(plugin.healthy) == 4)
    holds(lambda: not plugin.unhealthy, 2)


def test_eight_gpus_that_take_3_s_each_all_come_up(new_plugin):
    plugin = new_plugin("hgx-h100-8")
    plugin.machine.fault("nvmlDeviceGetHandleByIndex_v2", stall=3)
    assert not plugin.start().groups  # the first message does not wait for them
    until(lambda: len(plugin.healthy) == 8, 45)
    assert plugin.status().worker_restarts == 0
    assert plugin.attributes()["island_size"] == 8


def test_a_slow_init_is_not_a_hang(new_plugin):
    plugin = new_plugin("rtx2080")
    plugin.machine.fault("nvmlInitWithFlags", stall=13)
    plugin.start()
    until(lambda: plugin.healthy, 30)
    assert plugin.machine.calls()["nvmlInitWithFlags"] == 1


@pytest.mark.parametrize("how", [{"fate": "crash"}, {"error": answers.UNKNOWN}])
def test_a_failing_init_is_retried_ever_more_slowly(new_plugin, how):
    plugin = new_plugin("rtx2080")
    plugin.machine.fault("nvmlInitWithFlags", **how)
    plugin.start()
    holds(lambda: not plugin.groups, 6)
    assert 2 <= plugin.machine.loads() <= 6
    assert len(plugin.logged("no usable GPUs")) == 1
    plugin.machine.heal()
    until(lambda: plugin.healthy)


@pytest.mark.parametrize("missing", ["driver_version", "library_version"])
def test_a_late_driver_is_noticed_within_15_s(new_plugin, missing):
    plugin = new_plugin("rtx2080")
    with plugin.machine.edit() as spec:
        setattr(spec, missing, None)
    plugin.start(nvml_library=str(plugin.machine.library), fingerprint_period="1h")
    holds(lambda: not plugin.groups, 17)  # until the retries are at their slowest
    (line,) = plugin.log
    assert "install the" in line["@message"]
    with plugin.machine.edit() as spec:
        setattr(spec, missing, "580.95.05")
    until(lambda: plugin.healthy, 15)


def test_hot_added_gpus_and_new_slices_need_no_restart(new_plugin):
    plugin = new_plugin("a100-mig").start(fingerprint_period="500ms")
    machine = plugin.machine
    machine.set(0, slices=[{"profile": "7g.40gb", "gpu_instance": 0, "memory_mib": 40192}])
    machine.add(name="Late", pci_address="0000:99:00.0")
    expected = {machine.spec.gpus[0].slices[0].uuid, *machine.uuids[1:]}
    until(lambda: set(plugin.ids) == plugin.healthy == expected)


def test_a_destroyed_slice_is_withdrawn_without_waiting_for_a_scan(new_plugin):
    plugin = new_plugin("a100-mig").start(fingerprint_period="1h")
    plugin.machine.set(0, slices=[], mig=False)
    until(lambda: set(plugin.ids) == set(plugin.machine.uuids))


def test_an_upgrade_without_reboot_names_both_versions(new_plugin):
    plugin = new_plugin("nvlink-pairs-4", files=True).start(fingerprint_period="1h")
    with plugin.machine.edit() as spec:
        spec.library_version = "590.48.01"
    until(lambda: len(plugin.unhealthy) == 4)
    (reason,) = set(plugin.unhealthy.values())
    assert "library is 590.48.01 but the kernel module is 580.95.05" in reason
    until(lambda: not plugin.machine.holders())  # so that the module can be reloaded
    with plugin.machine.edit() as spec:
        spec.driver_version = "590.48.01"
    until(lambda: not plugin.unhealthy)
    assert plugin.attributes()["driver_version"] == "590.48.01"


@pytest.fixture
def make_unkillable(cleanup):
    """A tracer can stop a process on its way out, with its files open, as a stuck driver does."""
    libc, seize, detach, stop_at_exit = ctypes.CDLL(None), 0x4206, 17, 0x40

    def free(pid):
        libc.ptrace(detach, pid, None, None)

    def hold(process):
        seized = libc.ptrace(seize, process.pid, None, ctypes.c_void_p(stop_at_exit)) == 0
        need(seized, "permission to trace a child process")
        cleanup.callback(free, process.pid)
        return lambda: (os.waitpid(process.pid, 0), free(process.pid))

    return hold


def test_workers_that_cannot_be_killed_do_not_pile_up(new_plugin, make_unkillable):
    plugin = new_plugin("nvlink-pairs-4").start()
    free = make_unkillable(plugin.workers[0])
    plugin.machine.fault(POWER, gpu=1, fate="hang")
    until(lambda: plugin.unhealthy, 30)
    reports_afresh(plugin, 0, 50)
    result = plugin.cli("release")
    assert result.returncode == 1
    assert "stuck in the kernel" in result.stderr
    plugin.cli("resume")
    until(lambda: list(plugin.codes.values()) == ["quarantined"], 30)
    loads = plugin.machine.loads()
    holds(lambda: plugin.machine.loads() == loads, 14)  # no trial, while the last one is stuck
    assert len(plugin.workers) <= 2
    assert "hung" in plugin.unhealthy[plugin.machine.uuids[1]]
    plugin.machine.heal()
    free()
    until(lambda: not plugin.unhealthy, 40)


def test_a_gpu_that_stops_init_is_singled_out(new_plugin):
    plugin = new_plugin("nvlink-pairs-4")
    with plugin.machine.edit() as spec:
        spec.attach_at_init = True
    plugin.machine.fault(gpu=0, fate="crash")
    plugin.start()
    until(lambda: plugin.healthy == set(plugin.machine.uuids[1:]))


@pytest.mark.parametrize(("how", "listed"), [({"fate": "crash"}, None), ({"stall": 0.4}, [])])
def test_a_bad_process_list_costs_only_the_list(new_plugin, how, listed):
    plugin = new_plugin("rtx2080").start()
    plugin.machine.fault("nvmlDeviceGetComputeRunningProcesses_v3", **how)
    assert json.loads(plugin.cli("list", "--json").stdout)["gpus"][0]["processes"] == listed
    holds(lambda: plugin.healthy, 2)


def test_xids_are_heard_again_soon_after_the_wait_for_them_crashed(new_plugin):
    plugin = new_plugin("rtx2080")
    plugin.machine.fault("nvmlEventSetWait_v2", fate="crash")
    plugin.start()
    until(lambda: plugin.logged("Xids go unseen"))
    plugin.machine.heal()
    until(lambda: plugin.machine.xid(0, 79) or "Xid 79" in str(plugin.unhealthy))


def test_an_unreadable_mig_mode_does_not_offer_the_parent(new_plugin):
    plugin = new_plugin("a100-mig")
    plugin.machine.fault("nvmlDeviceGetMigMode", error=answers.UNKNOWN)
    assert len(plugin.start().healthy) == 5
    assert plugin.machine.uuids[0] not in plugin.ids


def test_destroyed_slices_are_unhealthy_while_the_listing_fails(new_plugin):
    plugin = new_plugin("a100-mig").start(fingerprint_period="300ms")
    plugin.machine.fault("nvmlDeviceGetMaxMigDeviceCount", error=answers.UNKNOWN)
    plugin.machine.set(0, slices=[])
    until(lambda: plugin.healthy == {plugin.machine.uuids[1]})
