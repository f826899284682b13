"""Slots, `mig_type` and `group_name`, under a real agent outside dev mode."""

import json
import os
import shutil
import signal
import time

import pytest

from nomad_gpu.sim import nomad_binary
from nomad_gpu.sim.spec import Slice
from tests.support import jobs
from tests.support.churn import Churn
from tests.support.prerequisites import obtain
from tests.support.processes import cli

ECHO = "echo $NOMAD_GPU_UUIDS"
TWO = 'device "nvidia/gpu" { count = 2 }'
SLOTS = {"placement": "best-linked"}


def gpus_of(agent, allocation):
    return set(
        agent.wait_for(lambda: agent.output(allocation, "main"), "output").split()[0].split(",")
    )


def pairs(agent):
    gpus = agent.sandbox.machine.spec.gpus
    return [{gpu.uuid, gpus[gpu.nvlinks[0]].uuid} for gpu in gpus]


@pytest.mark.parametrize("profile", ["nvlink-pairs-8", "dgx-1", "dual-socket-8"])
def test_jobs_of_every_size_get_the_best_that_is_free(new_agent, profile):
    churn = Churn(new_agent(profile, dev=False), "best-linked").run(24, kill_every=8)
    assert (churn.clashes, churn.never_ran, churn.worse_than_was_free) == ([], set(), [])


@pytest.mark.parametrize("version", ["1.4.9", "1.11.3"])
def test_a_holder_keeps_its_gpus_when_the_map_is_lost(gpu_agent, version):
    binary = obtain(lambda: nomad_binary.obtain(version))
    agent = gpu_agent("nvlink-pairs-4", SLOTS, dev=False, binary=binary)
    uuids = agent.sandbox.machine.uuids
    first = jobs.start(agent, jobs.shell_job(f"{ECHO}; sleep 600", TWO.replace("2", "1")))
    second = jobs.start(agent, jobs.shell_job(f"{ECHO}; sleep 600", TWO))
    held = gpus_of(agent, first) | gpus_of(agent, second)
    assert gpus_of(agent, second) in pairs(agent)
    agent.stop()
    shutil.rmtree(agent.state_dir)
    agent.start()
    assert {jobs.run(agent, jobs.shell_job(ECHO))} == set(uuids) - held
    assert jobs.holders(agent) == {
        u: [one["ID"]] for one in (first, second) for u in gpus_of(agent, one)
    }
    (stats,) = agent.api("client/stats")["DeviceStats"]
    named = (stats["InstanceStats"][slot]["Stats"] for slot in jobs.device_ids(agent, second))
    assert {one["Attributes"]["GPU UUID"]["StringVal"] for one in named} == gpus_of(agent, second)


def test_a_gpu_that_fails_before_reserve_is_replaced_and_its_slot_is_not(gpu_agent):
    agent = gpu_agent("nvlink-pairs-4", SLOTS, dev=False)
    machine = agent.sandbox.machine
    waits = jobs.other_task("prestart", jobs.waiting_for(gate := agent.folder / "gate"))
    first = jobs.start(agent, jobs.shell_job(f"{ECHO}; sleep 600", TWO, group=waits))
    own = jobs.device_ids(agent, first)
    machine.xid(failed := int(own[0].removeprefix("slot-")), 79)
    agent.wait_for(lambda: jobs.health(agent)[own[0]], "the fault")
    gate.touch()
    assert gpus_of(agent, first) in [
        its for its in pairs(agent) if machine.uuids[failed] not in its
    ]
    agent.wait_for(lambda: not any(jobs.health(agent)[slot] for slot in own), "health to follow")
    assert [why.partition(":")[0] for why in jobs.health(agent).values() if why] == [
        machine.uuids[failed]
    ]


def test_nothing_moves_that_cannot_be_stored(gpu_agent):
    agent = gpu_agent("nvlink-pairs-4", SLOTS, dev=False)
    (agent.state_dir / "slots.json").unlink()
    (agent.state_dir / "slots.json").mkdir()
    unlinked = """device "nvidia/gpu" {
      count = 2
      constraint {
        attribute = "${device.ids}"
        operator  = "set_contains"
        value     = "slot-0,slot-1"
      }
    }"""
    given = jobs.run(agent, jobs.shell_job(ECHO, unlinked))
    assert set(given.split(",")) == set(agent.sandbox.machine.uuids[:2])
    (agent.state_dir / "slots.json").rmdir()
    assert set(jobs.run(agent, jobs.shell_job(ECHO, unlinked)).split(",")) in pairs(agent)


def test_slots_beside_replicas_slices_an_ignored_gpu_and_another_model(gpu_agent, simulate):
    machine = simulate("dual-socket-8")
    machine.set(2, mig=True, slices=[Slice(profile="7g.40gb", gpu_instance=0, memory_mib=40192)])
    machine.set(3, name="NVIDIA L4", memory_mib=23034)
    uuids = machine.uuids
    settings = SLOTS | {"ignored_gpu_ids": uuids[:1], "group_name": "any", "mig_type": "gpu-mig"}
    settings |= {"replicas": 2, "shared_gpu_ids": uuids[1:2], "shared_type": "gpu-shared"}
    agent = gpu_agent(machine, settings, dev=False)

    def given(name, count=1):
        job = jobs.shell_job(ECHO, f'device "{name}" {{ count = {count} }}')
        return set(jobs.run(agent, job).split(","))

    assert given("nvidia/gpu", 5) == set(uuids[3:])
    assert given("nvidia/gpu") == {uuids[3]}  # its switch has no other whole GPU
    assert given("nvidia/gpu/any", 4) == set(uuids[4:])
    assert given("nvidia/gpu-shared") == {uuids[1]}
    assert given("nvidia/gpu-mig") == {machine.spec.gpus[2].slices[0].uuid}
    doctor = cli(
        "doctor",
        "--json",
        "--config",
        agent.config_dir,
        sandbox=agent.sandbox,
        env=agent.environment,
    )
    found = {one["link"]: one for one in json.loads(doctor.stdout)["findings"]}
    assert found["scheduler"]["message"] == "Nomad can schedule 7 of 7 devices on this node"
    assert "placement" not in found


def test_a_task_waits_for_gpus_that_are_still_being_attached(gpu_agent):
    agent = gpu_agent("nvlink-pairs-4", SLOTS, dev=False)
    waits = jobs.other_task("prestart", jobs.waiting_for(gate := agent.folder / "gate"))
    first = jobs.start(agent, jobs.shell_job(f"{ECHO}; sleep 600", TWO, group=waits))
    for gpu in (2, 3):
        agent.sandbox.machine.fault("nvmlDeviceGetHandleByIndex_v2", gpu=gpu, fate="hang")
    os.kill(jobs.plugin_status(agent).pid, signal.SIGKILL)
    agent.wait_for(lambda: jobs.plugin_status(agent).mode == "serving", "the next plugin")
    gate.touch()
    time.sleep(6.5)  # past its first message, but short of calling that a hang
    agent.sandbox.machine.heal()
    assert gpus_of(agent, first) in pairs(agent)
