"""Any call fails in any way on any GPU: the streams stay valid, and other GPUs are not affected."""

import os
import random

import pytest

from nomad_gpu.sim import answers
from nomad_gpu.sim.spec import Fault

SEED = int(os.environ.get("FAULT_SEED", "1"))
ERROR_CODES = [*range(1, 31), 999, 12345]
SHARDS = 4
GPU_CALLS = [call for call in answers.CALLS if "Device" in call and "Count_v2" not in call]
DRIVER_CALLS = [call for call in answers.CALLS if call not in GPU_CALLS]


def random_fault(rng, call):
    kinds = [
        {"error": rng.choice(ERROR_CODES)},
        {"fate": "crash"},
        {"stall": 0.3},
        {"garble": True},
    ]
    return {"call": call, **rng.choices(kinds, weights=[6, 2, 1, 1])[0]}


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.extended
def test_faults_of_one_gpu(new_plugin, shard):
    rng = random.Random(f"{SEED} {shard}")
    calls = list(GPU_CALLS)
    random.Random(SEED).shuffle(calls)
    calls = calls[shard::SHARDS]
    for batch in (calls[:4], calls[4:9], calls[9:]):
        plugin = new_plugin(rng.choice(["hgx-h100-8", "dgx-1", "a100-mig", "nvlink-pairs-4"]))
        gpus = list(range(len(plugin.machine.uuids)))
        *faulty, observed = rng.sample(gpus, min(len(gpus), 4))
        if plugin.machine.spec.gpus[observed].mig:
            faulty, observed = [observed], faulty[0]
        faults = [random_fault(rng, call) | {"gpu": rng.choice(faulty)} for call in batch]
        if batch == calls[:4]:  # only one batch has a hang, which takes ten seconds to notice
            faults[0] = {"call": batch[0], "gpu": faulty[0], "fate": "hang"}
        print(plugin.machine.spec.description, faults)
        early = rng.randrange(len(faults))
        check_that_others_go_on(plugin, faults[:early], faults[early:], faulty, observed)
        plugin.close()


def check_that_others_go_on(plugin, before_start, after_start, faulty, observed):
    """`faulty` are the GPUs that have faults. `observed` has none, and must go on being read."""
    machine = plugin.machine
    untouched = {uuid for gpu, uuid in enumerate(machine.uuids) if gpu not in faulty}
    observed_uuid = machine.uuids[observed]
    with machine.edit() as spec:
        spec.faults += [Fault(**fault) for fault in before_start]
    plugin.start(interval=0.1, wait=False, fingerprint_period="300ms")
    plugin.wait_for(lambda: untouched <= plugin.healthy)
    harmed = set()
    plugin.fingerprints.watchers.append(lambda _: harmed.update(untouched - plugin.healthy))
    for degrees, fault in enumerate(after_start, 50):
        with machine.edit() as spec:
            spec.faults.append(Fault(**fault))
            spec.gpus[observed].temperature_c = degrees
            spec.gpus[observed].gpu_percent = 1  # an idle GPU is seldom read
        expected = f"{degrees} C"
        plugin.wait_for(
            lambda text=expected: plugin.readings(observed_uuid).get("Temperature") == text
        )
        plugin.wait_for_polls(4, gpu=observed)  # which takes in a scan
    assert not harmed
    assert plugin.fingerprints.get()
    assert plugin.stats.get()
    assert not plugin.logged("Traceback")


@pytest.mark.parametrize("call", DRIVER_CALLS)
def test_faults_of_the_whole_driver(new_plugin, call):
    plugin = new_plugin("nvlink-pairs-4")
    plugin.machine.fault(**random_fault(random.Random(f"{SEED} {call}"), call))
    plugin.start(fingerprint_period="300ms")
    if call in ("nvmlInitWithFlags", "nvmlDeviceGetCount_v2"):
        plugin.machine.heal()
    plugin.wait_until_healthy()
    plugin.wait_for(lambda: plugin.stats.count > 3)
    assert plugin.healthy == set(plugin.machine.uuids)
    assert not plugin.logged("Traceback")
