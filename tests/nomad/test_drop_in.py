"""What users of HashiCorp's plugin depend on, seen through a real agent."""

import re
import signal
import time

import psutil
import pytest

from nomad_gpu.errors import Error
from nomad_gpu.sim import nomad_binary
from tests.support import jobs
from tests.support.prerequisites import NOMAD_VERSIONS, need_command, obtain
from tests.support.processes import alive
from tests.support.waiting import until

UUID = "GPU-16efc9cd-6886-5c12-52f8-2bef887747d9"
SUMMARY = f"""\
Device Resource Utilization
nvidia/gpu/GeForce RTX 2080 SUPER[{UUID}]  0 / 7979 MiB
"""
STATS = f"""\
Device Stats
Device              = nvidia/gpu/GeForce RTX 2080 SUPER[{UUID}]
BAR1 buffer state   = 2 / 256 MiB
Decoder utilization = 0 %
ECC L1 errors       = N/A
ECC L2 errors       = N/A
ECC memory errors   = N/A
Encoder utilization = 0 %
GPU utilization     = 0 %
Memory state        = 0 / 7979 MiB
Memory utilization  = 0 %
Power usage         = 23 / 250 W
Temperature         = 38 C
"""


def shows_the_card_and_runs_a_job(agent):
    agent.wait_for(agent.device_groups, "GPUs")
    agent.wait_for(lambda: agent.api("client/stats")["DeviceStats"], "stats")
    assert "detected plugin: name=nvidia-gpu type=device" in agent.log
    assert SUMMARY in agent.cli("node", "status", "-self")
    assert STATS in agent.cli("node", "status", "-self", "-stats")
    script = "echo $NVIDIA_VISIBLE_DEVICES $NOMAD_GPU_UUIDS"
    assert jobs.run(agent, jobs.shell_job(script)).split() == [UUID, UUID]


@pytest.mark.parametrize("syntax", ["hcl", "json"])
@pytest.mark.parametrize("label", ["nomad-device-nvidia", "nvidia-gpu"])
def test_discovery_status_and_a_job(new_agent, label, syntax):
    agent = new_agent("rtx2080")
    settings = {"enabled": True, "ignored_gpu_ids": ["GPU-fef8089b"], "fingerprint_period": "5s"}
    agent.add_plugin(settings | {"ignored_xids": [109], "replicas": 1}, label=label, syntax=syntax)
    agent.start()
    shows_the_card_and_runs_a_job(agent)
    assert re.search(r"\[WARN\].*ignored_gpu_ids matches no GPU.*entry=GPU-fef8089b", agent.log)


@pytest.mark.parametrize("version", NOMAD_VERSIONS)
def test_smoke(gpu_agent, version):
    agent = gpu_agent("rtx2080", binary=obtain(nomad_binary.obtain, version))
    assert f"v{version}" in agent.cli("version")
    shows_the_card_and_runs_a_job(agent)


@pytest.mark.parametrize("syntax", ["hcl", "json"])
def test_constraints_choose_among_cards(new_agent, simulate, syntax):
    machine = simulate("nvlink-pairs-4")
    machine.set(2, name="Small card", memory_mib=8192, compute_capability="12.0")
    agent = new_agent(machine)
    agent.add_plugin(syntax=syntax)
    agent.start()
    agent.wait_for(agent.device_groups, "GPUs")

    def job(attribute, operator, value):
        rule = f'attribute = "${{device.attr.{attribute}}}"\noperator = "{operator}"\n'
        device = f'device "nvidia/gpu" {{\nconstraint {{\n{rule}value = "{value}"\n}}\n}}'
        return jobs.shell_job("echo $NOMAD_GPU_UUIDS", device)

    small = machine.uuids[2]
    assert jobs.run(agent, job("memory", "<", "10 GiB")) == small
    assert jobs.run(agent, job("memory", ">=", "40 GiB")) in set(machine.uuids) - {small}
    assert jobs.run(agent, job("compute_capability", ">=", "9.0")) == small
    assert jobs.run(agent, job("model", "=", "Small card")) == small
    assert jobs.run(agent, job("cuda_version", "version", ">= 12.4")) in machine.uuids
    for impossible in (job("memory", ">", "64 GiB"), job("cuda_version", "version", ">= 13.1")):
        refused = agent.submit(impossible)
        jobs.wait_until_blocked(agent, refused)
        assert not agent.allocations(refused)


@pytest.mark.parametrize("syntax", ["hcl", "json"])
def test_exec_sees_only_its_own_device_node(new_agent, syntax):
    agent = new_agent("dual-socket-8", files=True)
    busybox = need_command("busybox")
    chroot = f'client {{ chroot_env {{ "{busybox}" = "/bin/sh" }} }}'
    (agent.config_dir / "chroot.hcl").write_text(chroot)
    agent.add_plugin(syntax=syntax)
    agent.start()
    agent.wait_for(agent.device_groups, "GPUs")
    job = jobs.shell_job("echo $NOMAD_GPU_UUIDS /dev/nvidia*", driver="exec")
    uuid, *nodes = jobs.run(agent, job).split()
    (minor,) = (gpu.minor for gpu in agent.sandbox.machine.spec.gpus if gpu.uuid == uuid)
    common = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
    assert set(nodes) == {f"/dev/nvidia{minor}", *common}


@pytest.mark.parametrize("syntax", ["hcl", "json"])
def test_disabled_never_loads_the_library(new_agent, syntax):
    agent = new_agent("rtx2080")
    agent.add_plugin({"enabled": False}, syntax=syntax)
    agent.start()
    assert "the plugin is disabled" in agent.log
    assert not agent.device_groups()
    assert agent.sandbox.machine.loads() == 0
    assert not re.search(r"\[ERROR\].*device", agent.log)


@pytest.mark.parametrize("syntax", ["hcl", "json"])
def test_without_a_driver_the_agent_starts_at_once(new_agent, syntax):
    agent = new_agent("rtx2080")
    with agent.sandbox.machine.edit() as spec:
        spec.driver_version = None
    agent.add_plugin(syntax=syntax)
    started = time.monotonic()
    agent.start()
    assert time.monotonic() - started < 30  # a silent plugin costs 50 s
    assert not agent.device_groups()
    time.sleep(2)
    assert agent.log.count("kernel module is not loaded; run `modprobe nvidia`") == 1


def test_a_bad_setting_stops_the_agent_and_says_why(new_agent):
    agent = new_agent("rtx2080")
    agent.add_plugin({"fingerprint_period": "60"})
    with pytest.raises(Error, match="Nomad exited"):
        agent.start()
    assert 'fingerprint_period = "60" is not a duration' in agent.log
    assert 'a correct example: fingerprint_period = "30s"' in agent.log


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.timed
def test_plugin_and_worker_end_with_the_agent(gpu_agent, how):
    agent = gpu_agent("rtx2080")
    family = psutil.Process(agent.process.pid).children(recursive=True)
    assert len(family) == 2
    agent.sandbox.machine.fault(fate="hang")
    time.sleep(1.2)
    agent.stop(how)
    until(lambda: not any(map(alive, family)), 2)
