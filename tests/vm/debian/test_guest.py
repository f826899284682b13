"""tests/host against a Debian guest: a real kernel, systemd, Docker and Nomad, but not NixOS."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from nomad_gpu.sim import library, nomad_binary
from tests.nix import project, tools
from tests.support.prerequisites import need, need_command, need_root, obtain
from tests.vm.debian import guest as qemu
from tests.vm.debian import install

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module")
def guest():
    need(platform.machine() == "x86_64", "an x86-64 host, whose Nomad the guest can run")
    need_root()
    for command in ("mmdebstrap", "mkfs.ext4", "qemu-system-x86_64", "ssh"):
        need_command(command)
    tools.ci_script("debian-mirror")
    tools.nix_folder()
    obtain(library.find_or_build)
    # Not the machine's own Nomad, which may be linked against libraries that the guest lacks.
    nomad = obtain(nomad_binary.obtain, nomad_binary.DEFAULT_VERSION)
    image = qemu.image(sorted(project.DEPENDENCIES))
    with tempfile.TemporaryDirectory(prefix="ng-guest-") as scratch:
        payload = Path(scratch, "payload")
        install.lay_out(payload, nomad)
        with qemu.boot(image, payload, Path(scratch)) as guest:
            install.prepare(guest)
            yield guest


def switch_to(guest, *, build="flag-on", **arguments):
    install.switch_to(guest, tools.call(install.HERE / "node.nix", arguments), build)


def host_suite(guest, *options):
    command = [
        *(sys.executable, "-m", "pytest", project.ROOT / "tests/host", "-v", "-x", "--durations=5"),
        *("--hosts=ssh://guest", f"--ssh-config={guest.ssh_config}", "--destructive"),
        *("--kernel-modules=vhost_net", f"--image={install.IMAGE}", f"--patience={qemu.PATIENCE}"),
    ]
    failed = subprocess.run([*command, *options], check=False).returncode
    assert not failed, guest.run("journalctl --no-pager -n 100 -u nomad -u docker")


def agent_uid(guest):
    return int(guest.run("ps -o uid= -p $(systemctl show --value -p MainPID nomad)"))


def test_unprivileged_agent_with_docker_and_the_guard(guest):
    switch_to(guest, dropPrivileges=True, guarded=True)
    host_suite(guest, "--drivers=docker", "--guarded")
    assert agent_uid(guest) != 0


def test_root_agent(guest):
    switch_to(guest, dropPrivileges=False, guarded=False)
    host_suite(guest, "--drivers=raw_exec")
    assert agent_uid(guest) == 0


def test_disabled(guest):
    switch_to(guest, dropPrivileges=True, guarded=False, settings={"enabled": False})
    host_suite(guest, "--state=disabled")


def test_flag_off(guest):
    switch_to(guest, dropPrivileges=True, guarded=False, build="flag-off")
    host_suite(guest, "--state=unsupported")
