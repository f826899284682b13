"""NVML calls are most of the cost on real hardware. `make bench` measures the rest."""

import time

import pytest

from tests.support.waiting import holds, until

PROFILES = pytest.mark.parametrize("profile", ["dual-socket-8", "hgx-h100-8"])


@PROFILES
def test_at_most_nine_calls_a_gpu_a_second_and_three_when_idle(new_plugin, profile):
    plugin, idle = (new_plugin(profile).start(interval=1, replicas=10) for _ in range(2))
    machine, first = plugin.machine, f"{plugin.machine.uuids[0]}::0"
    plugin.reserve(*plugin.ids[:4])
    for gpu in range(8):
        machine.set(gpu, gpu_percent=0 if f"{machine.uuids[gpu]}::0" in plugin.ids[:4] else 50)
    until(lambda: idle.stats.count > 17, 30)  # it rests after 15 s, however late it started
    sent = plugin.stats.count
    until(lambda: plugin.stats.count > sent, 5)
    time.sleep(0.5)  # between two samples
    before, idle_before, messages = machine.calls(), idle.machine.calls(), plugin.stats.count
    lost = idle.ever_unhealthy()
    holds(lambda: idle.readings(first)["Memory state"] != "N/A", 60)  # so that a scan is counted
    calls, idle_calls = machine.calls() - before, idle.machine.calls() - idle_before
    assert calls["nvmlDeviceGetName"] == idle_calls["nvmlDeviceGetName"] == 8
    assert plugin.stats.count - messages >= 55
    assert calls["nvmlDeviceGetPowerUsage"] >= 8 * 55
    assert calls.total() / 8 / 60 <= 9
    assert idle_calls.total() / 8 / 60 <= 3
    assert "N/A" not in plugin.readings(first).values()
    assert not lost


@pytest.mark.timed
@PROFILES
def test_a_gpu_that_rests_is_heard_as_soon_as_ever_and_wakes_when_reserved(new_plugin, profile):
    idle = new_plugin(profile).start(interval=1, replicas=10)
    uuids = idle.machine.uuids
    first = f"{uuids[0]}::0"
    until(lambda: idle.stats.count > 18, 30)
    read = idle.machine.calls()["nvmlDeviceGetPowerUsage"]
    holds(lambda: idle.machine.calls()["nvmlDeviceGetPowerUsage"] == read, 2)

    idle.machine.lose(1)
    idle.machine.set(2, remap_failed=True)
    idle.machine.xid(3, 79)
    until(lambda: {one.partition("::")[0] for one in idle.unhealthy} == set(uuids[1:4]), 2)
    idle.machine.set(0, temperature_c=77)
    idle.reserve(first)
    until(lambda: idle.readings(first)["Temperature"] == "77 C", 2)
