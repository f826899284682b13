"""Slots, `mig_type` and `group_name`, under a real agent outside dev mode."""

import json
import shutil

import pytest

from nomad_gpu.sim import nomad_binary
from nomad_gpu.sim.spec import Slice
from tests.support import jobs, nvlink_topology
from tests.support.churn import Churn
from tests.support.marks import extended
from tests.support.prerequisites import obtain
from tests.support.processes import cli

ECHO = "echo $NOMAD_GPU_UUIDS"
TWO_GPUS = 'device "nvidia/gpu" { count = 2 }'


def gpus_of(agent, allocation):
    return set(jobs.output(agent, allocation).split(","))


def test_jobs_of_every_size_get_the_best_that_is_free(new_agent):
    churn = Churn(new_agent("dgx-1", dev=False), "best-linked").run(12, kill_every=4)
    assert len(churn.runs) >= 12
    assert (churn.clashes, churn.never_ran, churn.worse_than_was_free) == ([], set(), [])


@pytest.mark.parametrize("version", [extended("1.4.9"), "1.11.3"])
def test_a_holder_keeps_its_gpus_when_the_map_is_lost(new_agent, version):
    agent = new_agent("nvlink-pairs-4", dev=False, binary=obtain(nomad_binary.obtain, version))
    agent.add_plugin()
    agent.start()
    machine = agent.sandbox.machine
    single = jobs.start(agent, jobs.shell_job(f"{ECHO}; sleep 600"))
    held = gpus_of(agent, single)
    pair = jobs.start(agent, jobs.shell_job(f"{ECHO}; sleep 600", TWO_GPUS))
    held |= gpus_of(agent, pair)
    assert gpus_of(agent, pair) in nvlink_topology.pairs(machine.spec)
    jobs.replace_plugin(agent, meanwhile=lambda: shutil.rmtree(agent.state_dir))
    assert {jobs.run(agent, jobs.shell_job(ECHO))} == set(machine.uuids) - held
    assert jobs.holders(agent) == {
        uuid: [holder["ID"]] for holder in (single, pair) for uuid in gpus_of(agent, holder)
    }
    slots, expected = jobs.device_ids(agent, pair), gpus_of(agent, pair)

    def gpus_in_stats():
        groups = agent.api("client/stats")["DeviceStats"] or ()
        stats = [group["InstanceStats"][slot]["Stats"] for group in groups for slot in slots]
        return {entry["Attributes"]["GPU UUID"]["StringVal"] for entry in stats}

    agent.wait_for(lambda: gpus_in_stats() == expected, "stats that name the holder's GPUs")


def test_slots_beside_replicas_mig_devices_an_ignored_gpu_and_another_model(gpu_agent, simulate):
    machine = simulate("dual-socket-8")
    machine.set(2, mig=True, slices=[Slice(profile="7g.40gb", gpu_instance=0, memory_mib=40192)])
    machine.set(3, name="NVIDIA L4", memory_mib=23034)
    uuids = machine.uuids
    settings = {"ignored_gpu_ids": uuids[:1], "group_name": "any"}
    settings |= {"replicas": 2, "shared_gpu_ids": uuids[1:2], "shared_type": "gpu-shared"}
    agent = gpu_agent(machine, settings, dev=False)

    def gpus_for(name, count=1):
        job = jobs.shell_job(ECHO, f'device "{name}" {{ count = {count} }}')
        return set(jobs.run(agent, job).split(","))

    assert gpus_for("nvidia/gpu", 5) == set(uuids[3:])
    assert gpus_for("nvidia/gpu") == {uuids[3]}  # its switch has no other whole GPU
    assert gpus_for("nvidia/gpu/any", 4) == set(uuids[4:])
    assert gpus_for("nvidia/gpu-shared", 2) == {uuids[1]}
    assert gpus_for("nvidia/gpu-mig") == {machine.spec.gpus[2].slices[0].uuid}
    arguments = "doctor", "--json", "--config", agent.config_dir
    report = json.loads(cli(*arguments, sandbox=agent.sandbox, env=agent.environment).stdout)
    findings = {finding["link"]: finding for finding in report["findings"]}
    assert "7 of 7 devices" in findings["scheduler"]["message"]
    assert "placement" not in findings
