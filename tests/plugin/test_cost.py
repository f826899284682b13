"""NVML calls are most of the cost on real hardware. `make bench` measures the rest."""

import time

import pytest

from tests.support.waiting import until


@pytest.mark.parametrize("profile", ["dual-socket-8", "hgx-h100-8"])
def test_at_most_nine_calls_a_gpu_a_second(new_plugin, profile):
    plugin = new_plugin(profile).start(interval=1, replicas=10)
    machine = plugin.machine
    until(lambda: plugin.stats.count > 1)
    time.sleep(0.5)  # between two samples
    before, messages = machine.calls(), plugin.stats.count
    time.sleep(60)  # one fingerprint_period, so that a scan is counted
    calls = machine.calls() - before
    assert calls["nvmlDeviceGetName"] == 8
    assert plugin.stats.count - messages >= 55
    assert calls.total() / 8 / 60 <= 9
    assert "N/A" not in plugin.readings(f"{machine.uuids[0]}::0").values()
