"""Every fault is heard, whatever else is wrong, and only evidence of a reset clears one."""

import time

import pytest
from msgspec.structs import replace

from nomad_gpu.sim import answers, driver_files
from nomad_gpu.sim.spec import Slice
from tests.support.waiting import holds, until

POWER = "nvmlDeviceGetPowerUsage"


@pytest.fixture
def without_log(new_plugin, simulate):
    """A plugin that has only NVML to hear by."""

    def make(name):
        machine = simulate(name)
        with machine.edit() as spec:
            spec.kernel_log = False
        return new_plugin(machine)

    return make


def log_xid(machine, gpu, number, **options):
    machine.log(driver_files.xid_text(machine.spec.gpus[gpu].pci_address, number), **options)


@pytest.mark.timed
def test_a_lost_gpu_does_not_deafen_the_others(without_log):
    plugin = without_log("dual-socket-8").start()
    machine = plugin.machine
    machine.lose(0)
    until(lambda: plugin.unhealthy)
    machine.xid(1, 95)
    until(lambda: plugin.codes == {machine.uuids[0]: "lost", machine.uuids[1]: "xid"}, 2)


def test_hung_gpus_cost_the_sound_ones_neither_their_place_nor_their_events(without_log):
    plugin = without_log("dual-socket-8").start(fingerprint_period="1s")
    machine, seen = plugin.machine, plugin.ever_unhealthy()
    for gpu in range(4):
        machine.fault(gpu=gpu, fate="hang")
    raised, end = 0, time.monotonic() + 25
    while time.monotonic() < end:
        machine.xid(7, 13)
        raised += 1
        time.sleep(0.05)
    assert seen == set(machine.uuids[:4])
    assert set(plugin.codes.values()) == {"quarantined"}
    assert plugin.status().xid_counts[machine.uuids[7]] == {13: raised}

    machine.xid(0, 119)  # the driver raises it long after the call began to hang
    machine.heal()
    until(lambda: plugin.codes == {machine.uuids[0]: "xid"}, 60)
    assert plugin.status().worker_restarts == 0


def test_a_hang_that_holds_up_every_gpu_ends_the_worker(new_plugin):
    plugin = new_plugin("nvlink-pairs-4")
    plugin.start(ignored_gpu_ids=plugin.machine.uuids[3:])
    plugin.machine.fault(POWER, fate="hang")
    until(lambda: plugin.status().worker_restarts, 20)
    plugin.machine.heal()
    until(lambda: len(plugin.unhealthy) == 1)
    until(lambda: not plugin.unhealthy, 30)


@pytest.mark.parametrize("attach_at_init", [False, True])
def test_a_restart_while_a_gpu_hangs_has_the_others_in_its_first_message(
    new_plugin, attach_at_init
):
    plugin = new_plugin("dual-socket-8").start()
    with plugin.machine.edit() as spec:
        spec.attach_at_init = attach_at_init
    plugin.machine.fault(gpu=0, fate="hang")
    until(lambda: plugin.unhealthy or not attach_at_init, 20)
    assert plugin.restart().healthy == set(plugin.machine.uuids[1:])
    assert plugin.fingerprints.count == 1


def test_a_link_query_that_hangs_costs_no_gpu(new_plugin):
    plugin = new_plugin("dual-socket-8").start()
    plugin.machine.fault("nvmlDeviceGetTopologyCommonAncestor", gpu=2, fate="hang")
    seen = plugin.restart().ever_unhealthy()
    until(lambda: plugin.logged("some links stay unknown"), 20)
    assert not seen


def test_a_slow_gpu_is_not_blamed_for_anothers_crash(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start()
    machine, seen = plugin.machine, plugin.ever_unhealthy()
    machine.fault(POWER, gpu=2, stall=0.9)
    machine.fault(POWER, gpu=0, stall=2, fate="crash")
    until(lambda: seen)
    holds(lambda: seen == {machine.uuids[0]}, 5)


def test_a_gpu_is_known_by_its_identity_when_it_takes_anothers_index(new_plugin):
    plugin = new_plugin("dual-socket-8").start(fingerprint_period="500ms")
    machine, (gone, neighbour, *_) = plugin.machine, plugin.machine.uuids
    machine.xid(1, 95)
    machine.fault(gpu=0, fate="crash")
    until(lambda: plugin.codes == {gone: "quarantined", neighbour: "xid"})
    said = set()
    plugin.fingerprints.watchers.append(lambda _: said.add(plugin.codes.get(neighbour)))
    with machine.edit() as spec:
        del spec.gpus[0], spec.faults[0]
    until(lambda: plugin.codes[gone] == "missing")
    holds(lambda: said == {"xid"}, 7)


@pytest.mark.timed
def test_a_storm_of_harmless_xids_delays_no_other(new_plugin, simulate):
    machine = simulate("hgx-h100-8")
    with machine.edit() as spec:
        cut = [Slice(profile="1g.10gb", gpu_instance=n, memory_mib=9984) for n in range(7)]
        spec.gpus = [
            replace(spec.gpus[0], uuid="", minor=n, pci_address=f"0000:{n + 1:02x}:00.0")
            for n in range(13)
        ]
        for gpu in spec.gpus[:12]:
            gpu.mig, gpu.slices = True, [replace(one) for one in cut]
    plugin = new_plugin(machine).start()
    until(lambda: len(plugin.healthy) == 85)
    machine.xid(0, 13, count=20_000)
    raised = time.monotonic()
    machine.xid(12, 79)
    until(lambda: plugin.unhealthy)
    assert plugin.fingerprints.arrived - raised < 1
    until(lambda: plugin.status().xid_counts[machine.uuids[0]] == {13: 20_000})
    holds(lambda: plugin.status().xid_counts[machine.uuids[0]] == {13: 20_000}, 3)


def test_the_events_that_come_with_an_xid_follow_it(new_plugin):
    plugin = new_plugin("a100-mig").start(ignored_xids=[48, 119])
    machine, seen = plugin.machine, plugin.ever_unhealthy()
    machine.xid(1, 48)
    machine.xid(1, 119)
    machine.xid(0, 94, gpu_instance=2)
    machine.xid(0, 95, gpu_instance=3)
    until(lambda: seen)
    holds(lambda: seen == {machine.spec.gpus[0].slices[1].uuid}, 3)


@pytest.mark.timed
def test_a_recovery_event_has_the_action_polled_at_once(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start(interval=30)
    time.sleep(2.5)  # until samples are 2 s apart
    for gpu in range(3):
        plugin.machine.set(gpu, recovery_action=1)
        plugin.machine.event(gpu, answers.EVENT_RECOVERY_ACTION, 0)
        until(lambda gpu=gpu: len(plugin.unhealthy) > gpu, 0.8)


def test_clearing_the_ecc_counts_is_no_reset(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start()
    plugin.machine.set(0, ecc_uncorrected=1)
    plugin.machine.xid(0, 48)
    plugin.machine.xid(0, 64)
    until(lambda: plugin.unhealthy and plugin.degraded)
    plugin.machine.set(0, ecc_uncorrected=0)
    until(lambda: not plugin.degraded)
    assert list(plugin.codes.values()) == ["xid"]


def test_a_gpu_whose_every_reading_stops_working_is_withdrawn(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start()
    machine = plugin.machine
    machine.fault(gpu=1, error=answers.UNKNOWN)
    for call in ("nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetUUID"):
        machine.fault(call, gpu=1)
    until(lambda: plugin.codes == {machine.uuids[1]: "no-readings"})
    machine.heal()
    until(lambda: not plugin.unhealthy)


def test_when_the_batch_of_fields_fails_that_is_said_and_other_calls_serve(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start()
    machine = plugin.machine
    machine.fault("nvmlDeviceGetFieldValues", gpu=1, error=answers.UNKNOWN)
    until(lambda: plugin.degraded == {machine.uuids[1]: "fields-unreadable"})
    assert plugin.logged("health fields cannot be read")
    machine.set(1, remap_failed=True)
    until(lambda: plugin.codes == {machine.uuids[1]: "remap-failed"})


@pytest.mark.timed
def test_the_log_is_heard_while_nvml_hangs_and_only_the_kernels_own_records(new_plugin):
    plugin = new_plugin("nvlink-pairs-4", files=True).start()
    machine = plugin.machine
    machine.fault(fate="hang")
    log_xid(machine, 0, 79, priority=12)
    forged = driver_files.xid_text(machine.spec.gpus[1].pci_address, 79)
    machine.log(f"NVRM: Xid (PCI:0000:ff:00): 13, pid=1, name=x\n4,999999,1,c;{forged}")
    log_xid(machine, 2, 119)
    until(lambda: plugin.codes == {machine.uuids[2]: "xid"}, 3)


def test_an_xid_counts_once_and_does_not_return_once_cleared(new_plugin):
    plugin = new_plugin("rtx2080", files=True).start()
    (uuid,) = plugin.ids
    plugin.machine.xid(0, 109)
    plugin.machine.xid(0, 109)
    log_xid(plugin.machine, 0, 31)
    until(lambda: 31 in plugin.status().xid_counts[uuid])
    assert plugin.status().xid_counts[uuid] == {109: 2, 31: 1}
    plugin.cli("reset-health", "--all")
    plugin.restart()
    holds(lambda: not plugin.unhealthy and not plugin.degraded, 1)


@pytest.mark.parametrize("during", ["downtime", "a release"])
def test_an_xid_that_was_missed_only_degrades_unless_the_driver_confirms_it(new_plugin, during):
    plugin = new_plugin("nvlink-pairs-4", files=True)
    machine, (reset, unmended, *_) = plugin.machine, plugin.machine.uuids
    if during == "a release":
        plugin.start().cli("release")
    machine.xid(0, 48)
    machine.xid(1, 48)
    machine.set(1, ecc_uncorrected=1)
    if during == "a release":
        until(lambda: len(plugin.logged("reported an Xid")) == 2)
        plugin.cli("resume")
    else:
        plugin.start()
    until(lambda: plugin.codes == {unmended: "xid"})
    assert plugin.restart().degraded[reset] == "missed-xid"
    plugin.cli("reset-health", reset)
    assert reset not in plugin.restart().degraded


def test_a_hung_gpu_does_not_stop_the_worker_that_follows_anothers_crash(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start()
    machine, seen = plugin.machine, plugin.ever_unhealthy()
    with machine.edit() as spec:
        spec.attach_at_init = True
    machine.fault(gpu=0, fate="hang")
    until(lambda: seen, 20)
    machine.fault(POWER, gpu=1, fate="crash")
    until(lambda: plugin.status().worker_restarts)
    machine.set(2, temperature_c=77)
    until(lambda: plugin.readings(machine.uuids[2])["Temperature"] == "77 C", 8)
    machine.heal(1)
    until(lambda: list(plugin.unhealthy) == machine.uuids[:1], 30)
    assert seen == set(machine.uuids[:2])
