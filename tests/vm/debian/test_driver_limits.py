"""The driver's limit on a task's memory, under a real agent, Docker with systemd's cgroups, and a
kernel that has the `misc` controller. The simulator charges a process as the driver would there."""

import json

import pytest

from tests.support import driver_limits
from tests.vm.debian import install
from tests.vm.debian.test_guest import guest, node_of, sleeping_tasks, switch_to  # noqa: F401

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]

UUID = "GPU-fef8089b"
PROFILE = f"""
driver_version = "{driver_limits.VERSION}"

[[gpus]]
uuid = "{UUID}"
pci_address = "0000:01:00.0"
memory_mib = 4096
"""


def allocates(guest, pid):  # noqa: F811
    """What a CUDA program meets in this process's cgroup, when it asks twice for 1 GiB."""
    script = f"""
        echo 0 >/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/{pid}/cgroup)/cgroup.procs
        LD_LIBRARY_PATH=/run/opengl-driver/lib CUDA_VISIBLE_DEVICES={UUID} python3 -IS - 1 1
    """
    return guest.run(script, driver_limits.PROGRAM).split()


def test_a_container_and_a_confined_task_are_limited(guest):  # noqa: F811
    assert "misc" in guest.run("cat /sys/fs/cgroup/cgroup.controllers")
    guest.write("/tmp/r615.toml", PROFILE)
    settings = {"memory_gpu_ids": ["all"]}
    switch_to(guest, "root", docker=True, profile="/tmp/r615.toml", settings=settings)
    node = node_of(guest)
    # raw_exec is first, because runc enables the controller in nomad.slice too.
    for driver, seconds in (("raw_exec", 981), ("docker", 982)):
        node.start_job(driver, f"exec sleep {seconds}", device="nvidia/gpu-memory")
        pid = node.until(lambda n=seconds: sleeping_tasks(guest).get(n), "the task")
        print(guest.run("journalctl -o cat -g 'does not limit' || true"))
        guest.run("systemctl daemon-reload")  # which has systemd write the cgroups again
        assert allocates(guest, pid) == ["1", "ok", "out-of-memory"]

    findings = json.loads(guest.attempt("nomad-gpu doctor --json --timeout 120").stdout)["findings"]
    said = [(each["level"], each["message"]) for each in findings if each["link"] == "memory"]
    assert ("pass", "the driver limits the GPU memory of 2 tasks") in said
    node.clean_up()
    install.stop_nomad(guest)
