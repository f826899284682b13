"""No trouble with `state_dir` stops GPUs being served."""

import subprocess

import pytest

from nomad_gpu.settings import DEFAULT_STATE_DIR
from tests.support.processes import cli
from tests.support.waiting import until


def test_damaged_files(new_plugin):
    plugin = new_plugin("rtx2080").start()
    plugin.shut_down()
    for name in ("inventory", "faults", "release", "reserved"):
        (plugin.state_dir / f"{name}.json").write_bytes(b'{"format": 1, "da')
    assert plugin.start().healthy
    assert len(plugin.logged("cannot read a file in state_dir")) == 4


def test_a_file_in_place_of_the_folder(new_plugin):
    plugin = new_plugin("rtx2080")
    plugin.state_dir.touch()
    assert plugin.start().healthy
    until(lambda: plugin.logged("cannot write to state_dir") and plugin.logged("control socket"))


@pytest.mark.parametrize(("options", "error"), [("ro", "Read-only"), ("size=4k", "No space")])
def test_a_read_only_or_full_folder_and_its_recovery(new_plugin, options, error):
    plugin = new_plugin("rtx2080", files=True)
    plugin.state_dir.mkdir()

    def shell(script):
        command = ["sh", "-c", script, "sh", plugin.state_dir]
        return plugin.sandbox.run(subprocess.run, command, capture_output=True, text=True).stdout

    shell(f'mount -t tmpfs -o {options} tmpfs "$1"; head -c 4096 /dev/zero > "$1/filler"')
    plugin.start()
    assert plugin.reserve(*plugin.healthy).envs
    plugin.machine.xid(0, 79)
    until(lambda: plugin.unhealthy)
    (line,) = until(lambda: plugin.logged("cannot write to state_dir"))
    assert error in line["error"]
    shell('mount -o remount,rw,size=1m "$1"')
    until(lambda: plugin.logged("can be written again"))
    assert "Xid 79" in plugin.restart().unhealthy[plugin.machine.uuids[0]]


def test_an_unwritable_default_gives_way_to_a_per_user_folder(new_plugin, tmp_path):
    plugin = new_plugin("rtx2080", files=True, environment={"XDG_STATE_HOME": str(tmp_path)})
    read_only = ["mount", "-t", "tmpfs", "-o", "ro", "tmpfs", DEFAULT_STATE_DIR.parent]
    plugin.sandbox.run(subprocess.run, read_only, check=True)
    plugin.start(state_dir=None)
    until((tmp_path / "nomad-gpu" / "inventory.json").exists)
    assert cli("release", sandbox=plugin.sandbox, env=plugin.environment).returncode == 0
