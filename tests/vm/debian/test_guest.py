"""tests/host against a Debian guest: a real kernel, systemd, Docker and Nomad, but not NixOS.

The guest boots once, and each test gives it another set-up. Every program that it starts takes
seconds to emulate, so the tests start few.
"""

import json
import platform
import re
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

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]

STATE_DIR = "/var/lib/nomad-gpu"
TWO_GPUS = """
[[gpus]]
pci_address = "0000:01:00.0"

[[gpus]]
pci_address = "0000:7f:00.0"
memory_mib = 4096
"""


@pytest.fixture(scope="module")
def guest():
    need(platform.machine() == "x86_64", "an x86-64 host, whose Nomad the guest can run")
    need_root()
    for command in ("curl", "mmdebstrap", "mkfs.ext4", "qemu-system-x86_64", "ssh"):
        need_command(command)
    tools.ci_script("debian-mirror")
    obtain(library.find_or_build)
    image = qemu.image(sorted(project.DEPENDENCIES))
    tools.nix_directory()
    # Not the machine's own Nomad, which may be linked against libraries that the guest lacks.
    nomad = obtain(nomad_binary.obtain, nomad_binary.DEFAULT_VERSION)
    with tempfile.TemporaryDirectory(prefix="ng-guest-") as scratch:
        payload = Path(scratch, "payload")
        install.lay_out(payload, nomad, image)
        with qemu.boot(image, payload, Path(scratch)) as guest:
            install.prepare(guest)
            yield guest


def switch_to(guest, name, **changes):
    """Sets up one of tests/vm/nodes.nix, and returns the options that its NixOS test has."""
    arguments = {"name": name, "changes": changes, "commands": install.COMMANDS}
    files = tools.call(install.HERE / "node.nix", arguments)
    install.switch_to(guest, files)
    return ["--destructive", *files["node"]["suite"]]


def run_host_suite(guest, *options):
    command = [
        *(sys.executable, "-m", "pytest", project.ROOT / "tests/host", "-v", "-x", "--durations=9"),
        *("--hosts=ssh://guest", f"--ssh-config={guest.ssh_config}"),
        *(f"--api-socket={guest.api_socket}", f"--patience={qemu.TIMEOUT_SECONDS}"),
        *("--kernel-modules=vhost_net", f"--image={install.IMAGE}"),
    ]
    failed = subprocess.run([*command, *options], check=False).returncode
    assert not failed, guest.run("journalctl --no-pager -n 100 -u 'nomad*' -u docker -u 'nvidia*'")


def node_of(guest):
    options = SimpleNamespace(
        kernel_modules="",
        image=install.IMAGE,
        patience=qemu.TIMEOUT_SECONDS,
        state_dir=STATE_DIR,
        api_socket=guest.api_socket,
    )
    return Node(testinfra.get_host("ssh://guest", ssh_config=str(guest.ssh_config)), options)


def listed_gpus(node):
    return json.loads(node.nomad_gpu("list", "--json"))["gpus"]


def sleeping_tasks(guest):
    """The process ID of each task that runs `sleep 98N`, by that number."""
    lines = guest.run("pgrep -a -x -f 'sleep 98.' || true").splitlines()
    return {int(seconds): int(pid) for pid, _, seconds in map(str.split, lines)}


def agent_uid(guest):
    return int(guest.run("ps -o uid= -p $(systemctl show --value -p MainPID nomad)"))


def check_that_list_names_the_allocation(node, position, allocation, memory_mib):
    def gpu_in_use():
        gpu = listed_gpus(node)[position]
        return gpu if gpu["allocations"] else None

    gpu = node.until(gpu_in_use, "a process")
    assert gpu["allocations"] == [{"id": allocation["ID"], "memory_bytes": memory_mib * 2**20}]
    assert [holder["alloc_id"] for holder in gpu["holders"]] == [allocation["ID"]]
    return gpu


def check_that_an_xid_from_the_kernel_makes_a_gpu_unhealthy(guest, node, gpu):
    """Only the kernel's own records count. Netfilter's log module has it print any prefix."""
    xid = f"NVRM: Xid (PCI:{gpu['pci_address'][:-2]})"
    install.on_machine(guest, "set(0, processes=[])", "fault(fate='hang')")
    guest.run(f"""
        echo '<4>{xid}: 119, from a program' >/dev/kmsg
        nft -f - <<'END'
            add table inet xid
            add chain inet xid out {{ type filter hook output priority 0; }}
            add rule inet xid out udp dport 9 log prefix "{xid}: 95, "
END
        bash -c 'echo >/dev/udp/127.0.0.1/9'
        nft delete table inet xid
    """)
    node.until(lambda: "Xid 95" in node.gpus()[gpu["uuid"]]["HealthDescription"], "the Xid")
    assert "Xid 119" not in str(listed_gpus(node)[0]["reasons"])


def test_the_default_an_unprivileged_agent_with_docker_and_the_guard(guest):
    assert guest.run("stat -f -c %T /sys/fs/cgroup") == "cgroup2fs\n"
    run_host_suite(guest, *switch_to(guest, "unprivileged"), "-k", "not doctor")  # which is slow
    assert agent_uid(guest) != 0

    node = node_of(guest)
    # With no variables, only the cgroup and the mounts can tell which task the process is in.
    allocation = node.allocation(node.start_job("docker", "env -i sleep 987"), "running")
    pid = node.until(lambda: sleeping_tasks(guest), "the task")[987]
    install.on_machine(guest, f"set(0, processes=[dict(pid={pid}, memory_mib=3)])")
    gpu = check_that_list_names_the_allocation(node, 0, allocation, 3)
    node.clean_up()
    check_that_an_xid_from_the_kernel_makes_a_gpu_unhealthy(guest, node, gpu)
    install.on_machine(guest, "heal()")
    node.until(lambda: not sleeping_tasks(guest), "the task to end")


def test_a_root_agent_on_cgroup_v2_confines_tasks_and_kills_those_over_their_memory(guest):
    guest.write("/tmp/two-gpus.toml", TWO_GPUS)
    settings = {"memory_gpu_ids": ["0000:7f:00.0"]}
    changes = {"docker": True, "profile": "/tmp/two-gpus.toml", "settings": settings}
    run_host_suite(guest, *switch_to(guest, "root", **changes), "-k", "test_jobs")
    assert agent_uid(guest) == 0

    node = node_of(guest)
    *_, within_limit = (
        node.start_job(driver, f"exec env -i sleep {seconds}", device="nvidia/gpu-memory")
        for driver, seconds in (("docker", 981), ("raw_exec", 982), ("raw_exec", 983))
    )
    node.until(lambda: len(sleeping_tasks(guest)) == 3, "the tasks")
    processes = [
        {"pid": pid, "memory_mib": 1024 if seconds == 983 else 1025}
        for seconds, pid in sleeping_tasks(guest).items()
    ]
    install.on_machine(guest, f"set(1, processes={processes})")
    node.until(lambda: list(sleeping_tasks(guest)) == [983], "two of them to be killed")
    survivors = [process for process in processes if process["memory_mib"] == 1024]
    install.on_machine(guest, f"set(1, processes={survivors})")
    node.until(lambda: len(node.live_allocations()) == 1, "the two allocations to end")
    check_that_list_names_the_allocation(node, 1, node.allocation(within_limit, "running"), 1024)
    node.clean_up()
    node.until(lambda: not sleeping_tasks(guest), "the last task to end")


def test_confinement_holds_through_restarts_in_a_sandbox_with_cgroups_of_its_own(guest):
    install.stop_nomad(guest)
    guest.run("echo +cpuset +cpu +io +memory +pids >/sys/fs/cgroup/cgroup.subtree_control")
    tree = "find /sys/fs/cgroup -type d -path '*nomad*' -not -path '*/system.slice/*'"
    before = guest.run(tree)
    install.python(guest, (install.HERE / "confined_jobs.py").read_text())
    assert guest.run(tree) == before


@pytest.mark.parametrize("name", ["toolkit", "unprivileged", "root", "flag-off", "disabled"])
def test_the_steps_of_a_nixos_test(guest, name):
    run_host_suite(guest, *switch_to(guest, name))


def test_the_cdi_file_follows_a_renumbering_that_a_dynamic_users_plugin_sees(guest):
    """systemd makes that user's state_dir a link, and only after the watch on it has begun."""
    switch_to(guest, "toolkit", dropPrivileges=True, profile="rtx2080")
    node = node_of(guest)
    node.wait_for_gpus()
    guest.run("""
        systemctl stop nomad-gpu-cdi.timer
        systemctl start nomad-gpu-cdi.service
        mknod -m 666 /dev/nvidia5 c 195 5
    """)
    run = node.unit("InvocationID", install.GENERATOR)
    install.on_machine(guest, "set(0, minor=5)")
    node.until(lambda: "/dev/nvidia5" in guest.run("cat /run/cdi/*.json"), "the new number")
    assert node.output(node.run_job("docker", "ls /dev/nvidia[0-9]")).split() == ["/dev/nvidia5"]
    node.clean_up()
    # A restart would also restart whatever requires the generator.
    assert node.unit("InvocationID", install.GENERATOR) == run


def test_install_reloads_a_docker_that_systemd_runs(guest):
    """With socket activation, the process that listens is systemd and not Docker."""
    switch_to(guest, "root", docker=True)
    install.stop_nomad(guest)
    output = guest.run(f"""
        rm /etc/docker/daemon.json /etc/nomad-gpu/runtime.json
        systemctl restart docker
        echo 'data_dir = "/tmp/agent"' >/tmp/agent.hcl
        default() {{ echo "default: $(docker info --format '{{{{.DefaultRuntime}}}}')"; }}
        nomad-gpu install --config /tmp/agent.hcl
        default
        container=$(docker run --detach --network none {install.IMAGE} sleep 600)
        nomad-gpu install --config /tmp/agent.hcl --uninstall
        systemctl reload docker
        default
        docker exec "$container" env
        docker rm --force "$container"
    """)
    assert re.findall("default: (.*)", output) == ["nomad-gpu", "runc"], output
