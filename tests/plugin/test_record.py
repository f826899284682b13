"""The simulator's built-in machines, and `nomad-gpu record`, whose output is another one."""

import os

import pytest
from google.protobuf.text_format import MessageToString

from nomad_gpu.sim import answers, profile
from tests.support.marks import extended
from tests.support.processes import cli

SHARDS = 4


def fingerprint(plugin):
    """As text, with each UUID replaced by the device's place on the machine."""
    text = MessageToString(plugin.fingerprints.get())
    for gpu in plugin.machine.spec.gpus:
        text = text.replace(gpu.uuid, f"minor {gpu.minor}")
        for device in gpu.slices:
            text = text.replace(device.uuid, f"instance {device.gpu_instance}")
    return text


@pytest.fixture
def replay(new_plugin, tmp_path):
    """Starts a plugin on the machine that a run of `record` printed."""

    def start(recorded):
        assert recorded.returncode == 0, recorded.stderr
        (tmp_path / "recorded.toml").write_text(recorded.stdout)
        return new_plugin(str(tmp_path / "recorded.toml")).start(interval=1)

    return start


@pytest.mark.parametrize("shard", [0, *map(extended, range(1, SHARDS))])
def test_each_built_in_machine_stays_healthy_and_replays_the_same(new_plugin, replay, shard):
    plugins = [new_plugin(name).start(interval=1) for name in profile.names()[shard::SHARDS]]
    ever_unhealthy = [plugin.ever_unhealthy() for plugin in plugins]
    for plugin in plugins:
        environment = os.environ | plugin.machine.environment()
        no_plugin = "--state-dir", plugin.directory / "unused"
        replayed = replay(cli("record", *no_plugin, sandbox=plugin.sandbox, env=environment))
        assert fingerprint(replayed) == fingerprint(plugin)
        replayed.close()
    for plugin, unhealthy in zip(plugins, ever_unhealthy, strict=True):
        plugin.wait_for(
            lambda plugin=plugin: plugin.stats.count > 12
        )  # some conditions must last 10 s
        status = plugin.status()
        assert (plugin.degraded, status.unoffered, status.unidentified_gpus) == ({}, {}, {})
        assert plugin.healthy
        assert not unhealthy


def test_a_recording_has_what_is_wrong_and_no_uuid(new_plugin, replay):
    plugin = new_plugin("hgx-h100-8", files=True)
    machine = plugin.machine
    with machine.edit() as spec:
        for position, gpu in enumerate(spec.gpus):
            gpu.uuid = f"GPU-5ec2e7{position}0-0000-0000-0000-000000000000"
    machine.set(0, remap_failed=True, name='a "b" \\ c')
    machine.set(1, nvlinks_up=False)
    machine.set(2, listed=False)
    machine.fault("nvmlDeviceGetFieldValues", gpu=3, error=answers.UNKNOWN)
    plugin.start(interval=1)
    plugin.wait_for(lambda: plugin.logged(code="fields-unreadable"))
    recorded = plugin.cli("record")
    assert "5ec2e7" not in recorded.stdout
    replayed = replay(recorded)
    assert list(replayed.codes.values()) == ["remap-failed"]
    replayed.wait_for(lambda: replayed.logged(code="fields-unreadable"))
    assert sorted(replayed.degraded.values()) == ["fields-unreadable", "nvlinks-down"]
    assert replayed.status().unoffered == plugin.status().unoffered != {}
