"""Faults of one GPU, and the way back from each."""

import statistics
import time

import pytest

from nomad_gpu.sim import answers
from tests.support.waiting import holds, until

SLOW_SCANS = {"fingerprint_period": "1h", "interval": 30}


def test_every_polled_fault_is_seen_within_5_s_and_clears(new_plugin):
    cases = [
        ({"remap_failed": True}, "row remapping failed"),
        ({"retirement_pending": True}, "waiting to be retired"),
        ({"recovery_action": 2}, "recovery action 2; reboot"),
        ({"fabric_state": 2}, "fabric is not ready"),
        ({"fabric_state": 1}, "fabric is not ready"),
    ]
    plugin = new_plugin("hgx-h100-8").start(**SLOW_SCANS)
    machine, sound = plugin.machine, plugin.machine.spec
    with machine.edit() as spec:
        for gpu, (change, _) in zip(spec.gpus, cases, strict=False):
            setattr(gpu, *next(iter(change.items())))
        spec.gpus[7].remap_pending = True
    machine.lose(5)
    machine.fault(gpu=6, error=answers.RESET_REQUIRED)
    until(lambda: len(plugin.unhealthy) == 7, 5)
    expected = [reason for _, reason in cases] + ["GPU is lost", "needs a reset"]
    for uuid, reason in zip(machine.uuids, expected, strict=False):
        assert reason in plugin.unhealthy[uuid]
    assert plugin.logged("will be remapped")
    with machine.edit() as spec:
        spec.gpus, spec.faults = sound.gpus, []
        spec.gpus[1].retirement_pending = False
    until(lambda: not plugin.unhealthy, 20)


def test_a_fault_from_before_start_up_is_in_the_first_message(new_plugin):
    plugin = new_plugin("hgx-h100-8")
    plugin.machine.set(2, recovery_action=1)
    plugin.machine.set(3, fabric_state=1)
    plugin.start()
    until(lambda: plugin.healthy)
    assert set(plugin.unhealthy) == set(plugin.machine.uuids[2:4])
    assert plugin.fingerprints.count == 1


@pytest.mark.timed
def test_events_arrive_within_200_ms(new_plugin):
    plugin = new_plugin("dual-socket-8").start(**SLOW_SCANS)
    events = [
        (answers.EVENT_XID, 79, "Xid 79, the GPU fell off the bus; reboot"),
        (answers.EVENT_XID, 48, "Xid 48"),
        (answers.EVENT_XID, 119, "Xid 119"),
        # These wait a second for an Xid that would explain them.
        (answers.EVENT_DOUBLE_BIT_ECC, 0, "double-bit ECC"),
        (answers.EVENT_UNAVAILABLE, 0, "unavailable"),
    ]
    delays = []
    for gpu, (kind, data, reason) in enumerate(events):
        uuid, raised = plugin.machine.uuids[gpu], time.monotonic()
        plugin.machine.event(gpu, kind, data)
        assert reason in until(lambda uuid=uuid: plugin.unhealthy.get(uuid))
        delays.append(plugin.fingerprints.arrived - raised)
    assert statistics.median(delays[:3]) < 0.2
    assert max(delays[3:]) < 2


def test_application_xids_and_overrides(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start(fatal_xids=[63], ignored_xids=[109])
    for number in (13, 31, 43, 45, 94, 109):
        plugin.machine.xid(0, number)
    plugin.machine.xid(1, 63)
    assert list(until(lambda: plugin.unhealthy)) == [plugin.machine.uuids[1]]


def test_a_fault_reaches_its_own_slices(new_plugin):
    plugin = new_plugin("a100-mig").start()
    slices = [part.uuid for part in plugin.machine.spec.gpus[0].slices]
    plugin.machine.xid(0, 95, gpu_instance=3)
    assert list(until(lambda: plugin.unhealthy)) == [slices[1]]
    assert plugin.cli("reset-health", slices[1]).returncode == 0
    until(lambda: not plugin.unhealthy)
    plugin.machine.xid(0, 119)
    assert set(until(lambda: plugin.unhealthy)) == set(slices)


@pytest.fixture
def after_xid(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start()
    plugin.machine.xid(2, 119)
    until(lambda: plugin.unhealthy)
    assert "Xid 119" in plugin.restart().unhealthy[plugin.machine.uuids[2]]
    return plugin


def test_a_remembered_xid_clears_by_command(after_xid):
    uuid = after_xid.machine.uuids[2]
    assert "no GPU matches" in after_xid.cli("reset-health", "GPU-0bad").stderr
    assert after_xid.cli("reset-health", "2").returncode == 2
    result = after_xid.cli("reset-health", uuid[:12])
    assert (result.returncode, result.stdout) == (0, f"{uuid} is healthy\n")
    assert not after_xid.restart().unhealthy


def test_a_remembered_xid_clears_at_reboot(after_xid):
    assert not after_xid.reboot().unhealthy


def test_a_remembered_xid_clears_on_evidence_of_a_reset(after_xid):
    after_xid.machine.set(2, recovery_action=1)
    until(lambda: "recovery action" in str(after_xid.unhealthy))
    assert after_xid.cli("release").returncode == 0
    after_xid.machine.set(2, recovery_action=0)
    assert after_xid.cli("resume").returncode == 0
    until(lambda: not after_xid.unhealthy)


def test_reset_health_does_not_overrule_the_driver(new_plugin):
    plugin = new_plugin("nvlink-pairs-4")
    plugin.machine.set(0, remap_failed=True)
    result = plugin.start().cli("reset-health", "--all")
    assert result.returncode == 1
    assert "is still unhealthy: row remapping failed" in result.stdout


def test_a_lost_gpu_keeps_its_place_and_the_rest_their_stats(new_plugin):
    plugin = new_plugin("dual-socket-8").start()
    machine, ids, attributes = plugin.machine, plugin.ids, plugin.attributes()
    machine.lose(3)
    for temperature in (60, 70):
        assert list(until(lambda: plugin.unhealthy)) == [machine.uuids[3]]
        assert "lost" in plugin.unhealthy[machine.uuids[3]]
        assert (plugin.ids, plugin.attributes()) == (ids, attributes | {"healthy_count": 7})
        machine.set(4, temperature_c=temperature)
        until(lambda t=temperature: plugin.readings(machine.uuids[4])["Temperature"] == f"{t} C")
        assert set(plugin.readings(machine.uuids[3]).values()) == {"N/A"}
        plugin.restart()
    machine.heal()
    until(lambda: not plugin.unhealthy)
    machine.xid(3, 48)  # and it is listened to again
    until(lambda: plugin.unhealthy)


@pytest.mark.parametrize("lost_first", [True, False])
def test_a_lost_gpu_that_is_ignored_costs_nothing(new_plugin, lost_first):
    plugin = new_plugin("dual-socket-8")
    if lost_first:
        plugin.machine.lose(0)
    plugin.start(ignored_gpu_ids=plugin.machine.uuids[:1], fingerprint_period="200ms")
    plugin.machine.lose(0)
    holds(lambda: set(plugin.ids) == plugin.healthy == set(plugin.machine.uuids[1:]), 2)


def test_a_gpu_that_the_driver_drops_stays_listed(new_plugin):
    plugin = new_plugin("dual-socket-8").start(fingerprint_period="500ms")
    uuids = plugin.machine.uuids
    with plugin.machine.edit() as spec:
        del spec.gpus[2]
    until(lambda: "no longer lists" in plugin.unhealthy.get(uuids[2], ""))
    until(lambda: list(plugin.unhealthy) == [uuids[2]])
    assert plugin.ids == uuids


def test_a_start_while_disabled_forgets_nothing(after_xid):
    after_xid.restart(enabled=False).cli("list")
    assert "Xid 119" in str(after_xid.restart(enabled=True).unhealthy)


def test_the_remedy_in_a_reason_can_be_pasted(after_xid):
    (reason,) = after_xid.unhealthy.values()
    assert after_xid.cli(*reason.split("`")[1].split()[1:]).returncode == 0


def test_crashes_of_two_gpus_are_no_evidence_of_a_reset(after_xid):
    machine = after_xid.machine
    for gpu in (2, 0):
        machine.fault(gpu=gpu, fate="crash")
        until(lambda gpu=gpu: "crashed" in after_xid.unhealthy.get(machine.uuids[gpu], ""))
        until(lambda: after_xid.readings(machine.uuids[3])["Temperature"] != "N/A")
        time.sleep(1)
    machine.heal()
    until(lambda: "dmesg" not in str(after_xid.unhealthy), 30)
    assert list(after_xid.unhealthy) == [machine.uuids[2]]


def test_a_slow_fabric_query_is_heeded_and_cannot_be_overruled(new_plugin):
    plugin = new_plugin("hgx-h100-8").start()
    plugin.machine.fault("nvmlDeviceGetGpuFabricInfoV", gpu=1, stall=0.4)
    plugin.machine.set(1, fabric_state=1)
    until(lambda: plugin.unhealthy)
    assert [plugin.cli("reset-health", "--all").returncode for _ in range(3)] == [1, 1, 1]
