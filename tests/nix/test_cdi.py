"""nixos-module/cdi.py on a simulated machine. tests/host/test_cdi.py has it under systemd."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nomad_gpu import files
from tests.nix import project

FILE = Path("/run/cdi/nvidia-container-toolkit.json")
# The generator's unit: it is active unless it is stopped, and fails while it has no `spec`.
SYSTEMCTL = """#!/bin/sh
cd "$(dirname "$0")"
if [ "$2" = is-active ]; then exec [ ! -e stopped ]; fi
echo >>runs
./cdi prepare && cat spec >"$RUNTIME_DIRECTORY/nvidia-container-toolkit.json" &&
  . ./meanwhile && ./cdi publish && rm -f stopped
"""


class Node:
    def __init__(self, directory, sandbox, state_dir):
        self.directory, self.sandbox, self.state_dir = directory, sandbox, state_dir
        self.libcuda, self.hook = directory / "libcuda.so", directory / "hook"
        self.spec, self.meanwhile = directory / "spec", directory / "meanwhile"
        for empty in (self.libcuda, self.hook, self.meanwhile, directory / "runs"):
            empty.touch()
        self.use_generator("first")
        self._script("systemctl", SYSTEMCTL)
        self.generate("GPU-1")
        sandbox.run(Path("/run/aside").mkdir)

    def use_generator(self, name, options="--needs-module"):
        program = f"{sys.executable} -IS {project.ROOT}/nixos-module/cdi.py"
        options += f" --state-dir={self.state_dir} --generator={name}"
        self._script("cdi", f'#!/bin/sh\nexec {program} {options} "$@"\n')

    def generate(self, name):
        """Has the generator write a file with this device from now on."""
        device = {"name": name, "containerEdits": {"hooks": [{"path": str(self.hook)}]}}
        mounts = [{"hostPath": str(self.libcuda)}]
        self.spec.write_text(
            json.dumps({"devices": [device], "containerEdits": {"mounts": mounts}})
        )

    def stop_generator(self):
        (self.directory / "stopped").touch()

    def change_inventory(self):
        with (self.state_dir / "inventory.json").open("a") as inventory:
            inventory.write("changed")

    def keep(self):
        """Whether the service succeeds, and how often it runs the generator."""
        (runs := self.directory / "runs").write_text("")
        path = f"{self.directory}:{os.environ['PATH']}"
        environment = {"PATH": path, "RUNTIME_DIRECTORY": "/run/aside"}
        command = ["cdi", "keep"]
        done = self.sandbox.run(
            subprocess.run, command, env=environment, stderr=subprocess.PIPE, timeout=30
        )
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        return not done.returncode, len(runs.read_text())

    @property
    def device(self):
        """The device that containers can be given."""
        if not self.sandbox.run(FILE.exists):
            return None
        return json.loads(self.sandbox.run(FILE.read_text))["devices"][0]["name"]

    def _script(self, name, text):
        (self.directory / name).write_text(text)
        (self.directory / name).chmod(0o755)


@pytest.fixture
def node(simulate, sandbox_for, new_directory):
    sandbox = sandbox_for(simulate("nvlink-pairs-4"), files=True)
    node = Node(new_directory(), sandbox, new_directory())
    assert (node.keep(), node.device) == ((True, 1), "GPU-1")
    return node


def set_driver(node, version):
    with node.sandbox.machine.edit() as spec:
        spec.driver_version = version


def swap_minors(node):
    with node.sandbox.machine.edit() as spec:
        first, second, *_ = spec.gpus
        first.minor, second.minor = second.minor, first.minor


def remove_last_gpu(node):
    with node.sandbox.machine.edit() as spec:
        for gpu in spec.gpus:
            gpu.nvlinks = ()
        return spec.gpus.pop()


def reuse_a_minor(node):
    node.sandbox.machine.add(pci_address="0000:7f:00.0", minor=remove_last_gpu(node).minor)


HARMLESS = {
    "stop": Node.stop_generator,
    "inventory": Node.change_inventory,
    "new generator": lambda node: node.use_generator("second"),
    "new GPU": lambda node: node.sandbox.machine.add(pci_address="0000:7f:00.0", minor=9),
    "GPU gone": remove_last_gpu,
}
HARMFUL = {
    "minors": swap_minors,
    "minor reused": reuse_a_minor,
    "driver": lambda node: set_driver(node, "580.95.050"),
    "library": lambda node: node.libcuda.unlink(),
    "hook": lambda node: node.hook.unlink(),
    "emptied": lambda node: node.sandbox.run(FILE.write_text, ""),
    "deleted": lambda node: node.sandbox.run(FILE.unlink),
}


@pytest.mark.parametrize("change", [*HARMLESS, *HARMFUL])
def test_the_last_file_outlasts_a_failing_generator_unless_it_is_wrong(node, change):
    (HARMLESS | HARMFUL)[change](node)
    node.spec.unlink()
    assert (node.keep(), node.device) == ((False, 1), "GPU-1" if change in HARMLESS else None)
    node.libcuda.touch()
    node.hook.touch()
    node.generate("GPU-2")
    assert (node.keep(), node.device) == ((True, 1), "GPU-2")
    assert node.keep() == (True, 0)


def test_a_file_with_mig_devices_is_not_kept_once_those_may_have_changed(node):
    node.generate("MIG-1")
    node.stop_generator()
    node.keep()
    node.spec.unlink()
    node.stop_generator()
    assert (node.keep(), node.device) == ((False, 1), "MIG-1")
    node.change_inventory()
    assert (node.keep(), node.device) == ((False, 1), None)


@pytest.mark.parametrize("text", ["", "[]", '{"devices": [', '{"devices": [1]}'])
def test_a_damaged_file_does_not_replace_a_good_one(node, text):
    node.spec.write_text(text)
    node.stop_generator()
    assert (node.keep(), node.device) == ((False, 1), "GPU-1")


def test_the_file_is_written_again_until_the_inventory_is_still(node):
    node.meanwhile.write_text(f"echo new >{node.state_dir}/inventory.json")
    node.change_inventory()
    assert node.keep() == (True, 2)


def test_a_renumbering_under_the_generator_takes_the_old_file_and_the_new(node):
    information = min(node.sandbox.machine.folder.glob("proc/driver/nvidia/gpus/*/information"))
    node.meanwhile.write_text(f"echo 'Device Minor: 9' >{information}; rm spec")
    node.stop_generator()
    assert (node.keep(), node.device) == ((False, 2), None)


def test_an_unloaded_module_takes_the_file_and_is_not_loaded_again(node):
    set_driver(node, None)
    assert (node.keep(), node.device) == ((True, 0), None)
    node.use_generator("wsl", options="")
    assert (node.keep(), node.device) == ((True, 1), "GPU-1")


def test_no_file_of_the_agents_user_stops_the_generator(node):
    boot_id = node.sandbox.run(files.boot_id)
    release, elsewhere = node.state_dir / "release.json", node.directory / "release.json"
    os.mkfifo(node.state_dir / "inventory.json")
    for data in ("{}", "[]", '{"active": true, "until": "soon"}', "[" * 10**5):
        release.write_text(f'{{"boot_id": "{boot_id}", "data": {data}}}')
        node.stop_generator()
        assert node.keep() == (True, 1)
    elsewhere.write_text(json.dumps({"boot_id": boot_id, "data": {"active": True, "until": None}}))
    release.unlink()
    release.symlink_to(elsewhere)
    node.stop_generator()
    assert node.keep() == (True, 1)


def test_the_generator_waits_while_the_plugin_has_released_the_driver(new_plugin, new_directory):
    plugin = new_plugin("rtx2080", files=True).start()
    node = Node(new_directory(), plugin.sandbox, plugin.state_dir)
    assert plugin.cli("release").returncode == 0
    assert node.keep() == (True, 0)
    assert plugin.cli("release", "--for", "1h").returncode == 0
    plugin.shut_down()
    assert node.keep() == (True, 0)

    # With no plugin to end it, a release ends by its time or by a reboot.
    file = plugin.state_dir / "release.json"
    stored = json.loads(file.read_text())
    for change in ({"data": stored["data"] | {"until": 1}}, {"boot_id": "earlier"}):
        file.write_text(json.dumps(stored | change))
        node.stop_generator()
        assert node.keep() == (True, 1)
