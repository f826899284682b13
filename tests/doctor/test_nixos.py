"""An agent laid out as NixOS does it: one JSON file, -plugin-dir, and a wrapped script."""

import json
import shutil
from pathlib import Path

import pytest

from nomad_gpu import executables
from tests.doctor.clinic import PLUGIN
from tests.doctor.test_driver import bind

GUARD_OPTION = "services.nomad.nvidia.guard.enable = true"


@pytest.fixture
def nixos(bare):
    agent = bare.agent
    package, plugins = agent.folder / "package", agent.folder / "nomad-plugins"
    wrapper, wrapped = package / PLUGIN, package / f".{PLUGIN}-wrapped"
    package.mkdir()
    shutil.copy(executables.find(PLUGIN), wrapped)
    wrapper.write_text(f'#!/bin/sh\nexec {wrapped} "$@"\n')
    wrapper.chmod(0o755)
    plugins.mkdir()
    (plugins / PLUGIN).symlink_to(wrapper)

    # The module writes every setting, also those that are empty.
    settings = {"state_dir": str(agent.state_dir), "ignored_gpu_ids": [], "nvml_library": ""}
    bare.change_base(lambda base: base.update(plugin={PLUGIN: {"config": settings}}))
    agent.arguments = [f"-config={agent.config_dir}/00-base.json", f"-plugin-dir={plugins}"]

    release = agent.folder / "os-release"
    release.write_text("ID=nixos\n")
    bare.shell(f"mount --no-mtab --bind {release} /etc/os-release")
    return bare


def test_a_sound_node_is_only_told_of_the_guard(nixos):
    nixos.serve()
    report = nixos.doctor(config=False)
    assert report.failures + report.codes("warn") == ["no-isolation"], report.text
    assert GUARD_OPTION in report["no-isolation"]["fix"]
    assert not report["no-isolation"]["commands"]
    assert GUARD_OPTION in nixos.run("install", "--guard").stderr


def test_no_fix_writes_to_generated_files(nixos):
    bind(nixos.machine, 0, "nouveau")
    nixos.sandbox.run(Path("/dev/nvidia-uvm").unlink)
    report = nixos.doctor()
    assert "modprobe nvidia_uvm" in report["no-uvm"]["fix"]
    assert "services.xserver.videoDrivers" in report["nouveau"]["fix"]
    assert "/etc/" not in json.dumps([one["commands"] for one in report.findings])


def test_a_new_driver_calls_for_a_reboot_and_not_for_modprobe(nixos):
    with nixos.machine.edit() as spec:
        spec.library_version = "590.48.01"
    fix = nixos.doctor()["version-mismatch"]["fix"]
    assert ("nixos-rebuild boot" in fix, "reload" in fix) == (True, False)
