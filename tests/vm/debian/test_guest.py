"""tests/host against a Debian guest: a real kernel, systemd, Docker and Nomad, but not NixOS."""

import json
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import testinfra

from nomad_gpu.sim import library, nomad_binary
from tests.host.node import Node
from tests.nix import project, tools
from tests.support.prerequisites import need, need_command, need_root, obtain
from tests.vm.debian import guest as qemu
from tests.vm.debian import install

pytestmark = pytest.mark.timeout(1500)

STATE_DIR = "/var/lib/nomad-gpu"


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


def node_of(guest):
    options = SimpleNamespace(
        kernel_modules="", image=install.IMAGE, patience=qemu.PATIENCE, state_dir=STATE_DIR
    )
    return Node(testinfra.get_host("ssh://guest", ssh_config=str(guest.ssh_config)), options)


def first_gpu(node):
    return json.loads(node.nomad_gpu("list", "--json"))["gpus"][0]


def check_that_the_kernels_own_record_withdraws_a_gpu(guest):
    """Only the kernel can write one. Netfilter's log module has it print any prefix."""
    node = node_of(guest)
    xid = f"NVRM: Xid (PCI:{first_gpu(node)['pci_address'][:-2]})"
    install.on_machine(guest, "fault(fate='hang')")
    guest.run(f"""
        echo '<4>{xid}: 119, from a program' >/dev/kmsg
        nft add table inet xid
        nft add chain inet xid out '{{ type filter hook output priority 0; }}'
        nft add rule inet xid out udp dport 9 log prefix '"{xid}: 95, "'
        bash -c 'echo >/dev/udp/127.0.0.1/9'
        nft delete table inet xid
    """)
    node.until(lambda: "Xid 95" in str(first_gpu(node)["reason"]), "the Xid")
    assert "Xid 119" not in first_gpu(node)["reason"]
    install.on_machine(guest, "heal()")


def check_that_list_names_the_allocation(guest, driver):
    """Here, since the guest has cgroup v2 and the machine that runs the other tests may not."""
    assert guest.run("stat -f -c %T /sys/fs/cgroup") == "cgroup2fs\n"
    node = node_of(guest)
    # With no variables, only the cgroup and the mounts can tell whose the process is.
    allocation = node.allocation(node.start_job(driver, "env -i sleep 987"), "running")
    sleepers = "pgrep -x -f 'sleep 987' || true"
    pid = node.until(lambda: guest.run(sleepers).strip(), "the task")
    install.on_machine(guest, f"set(0, processes=[dict(pid={pid}, memory_mib=3)])")
    gpu = node.until(lambda: (found := first_gpu(node))["allocations"] and found, "a process")
    assert [holder["alloc_id"] for holder in gpu["holders"]] == [allocation["ID"]]
    assert gpu["allocations"] == [{"id": allocation["ID"], "memory_bytes": 3 * 2**20}]
    install.on_machine(guest, "set(0, processes=[])")
    node.clean_up()
    node.until(lambda: not guest.run(sleepers), "the task to end")


def agent_uid(guest):
    return int(guest.run("ps -o uid= -p $(systemctl show --value -p MainPID nomad)"))


class TestInAGuestOfItsOwn:
    """These take as long as the others together, and a class goes to another worker."""

    def test_unprivileged_agent_with_docker_and_the_guard(self, guest):
        switch_to(guest, dropPrivileges=True, guarded=True, readKernelLog=True)
        host_suite(guest, "--drivers=docker", "--guarded")
        assert agent_uid(guest) != 0
        check_that_list_names_the_allocation(guest, "docker")
        check_that_the_kernels_own_record_withdraws_a_gpu(guest)

    def test_flag_off(self, guest):
        switch_to(guest, dropPrivileges=True, guarded=False, build="flag-off")
        host_suite(guest, "--state=unsupported")


def test_root_agent(guest):
    switch_to(guest, dropPrivileges=False, guarded=False, settings={"nvml_library": ""})
    host_suite(guest, "--drivers=raw_exec")
    assert agent_uid(guest) == 0
    check_that_list_names_the_allocation(guest, "raw_exec")


def test_overruns_are_ended_on_cgroup_v2(guest):
    switch_to(guest, dropPrivileges=False, guarded=True, settings={"memory_gpu_ids": ["all"]})
    node = node_of(guest)
    for driver, seconds in (("docker", 981), ("raw_exec", 982), ("raw_exec", 983)):
        node.start_job(driver, f"exec sleep {seconds}", device="nvidia/gpu-memory")

    def sleepers():
        lines = guest.run("pgrep -a -x -f 'sleep 98.' || true").splitlines()
        return {int(seconds): int(pid) for pid, _, seconds in map(str.split, lines)}

    pids = node.until(lambda: len(found := sleepers()) == 3 and found, "the tasks")
    using = [{"pid": pid, "memory_mib": 1024 + (seconds < 983)} for seconds, pid in pids.items()]
    install.on_machine(guest, f"set(0, processes={using})")
    node.until(lambda: list(sleepers()) == [983], "two of them to be ended")
    install.on_machine(guest, "set(0, processes=[])")
    node.clean_up()
    node.until(lambda: not sleepers(), "the last to end")


def test_disabled(guest):
    switch_to(guest, dropPrivileges=True, guarded=False, settings={"enabled": False})
    host_suite(guest, "--state=disabled")
