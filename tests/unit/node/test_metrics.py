"""The metrics of who has how much of a GPU."""

import pytest
from msgspec.structs import replace

from nomad_gpu.gpu.model import GIB, MigDevice
from nomad_gpu.node.services import metrics
from nomad_gpu.node.status import status_of
from tests.support.state_rig import A, StateRig, hold

GPU = replace(A, memory_bytes=40 * GIB)
# The first two are compute instances of one GPU instance.
PARTS = [(1, 0, 20 * GIB), (1, 1, 20 * GIB), (2, 0, 5 * GIB), (3, 0, None)]
IN_MIG = replace(
    GPU,
    mig=True,
    mig_devices=tuple(MigDevice(f"MIG-{n}", "Part", *part) for n, part in enumerate(PARTS)),
)


def samples(rig, name):
    status = status_of(rig.snapshot, rig.state.measurements, rig.now)
    families = metrics.families(status, rig.snapshot.pool.holds or ())
    return next(family.samples for family in families if family.name == f"nomad_gpu_{name}")


@pytest.mark.parametrize(
    ("gpu", "config", "held", "expected"),
    [
        (A, {}, [A.uuid], [1]),
        (GPU, {"placement": "best-linked"}, ["slot-0"], [1]),
        (GPU, {"replicas": 4}, [f"{A.uuid}::0", f"{A.uuid}::3"], [0.5]),
        (GPU, {"memory_gpu_ids": ["all"]}, [f"{A.uuid}::{n}" for n in range(10)], [0.25]),
        (IN_MIG, {}, ["MIG-0", "MIG-2", "MIG-3"], [0.25, 0.125]),
        (IN_MIG, {"replicas": 2}, ["MIG-2::1"], [0.0625]),
    ],
)
def test_a_holder_has_its_part_of_the_memory(gpu, config, held, expected):
    rig = StateRig(gpu, holds=[], **config)
    listings = {key: rig.snapshot.pool.by_id[key].listing for key in held}
    rig.read(*(hold(key, each.name, group_type=each.type) for key, each in listings.items()))
    ratios, holders = samples(rig, "held_ratio"), samples(rig, "held")
    assert [sample.value for sample in ratios] == pytest.approx(expected)
    # The dashboard takes the two series for one holder only if their labels are the same.
    assert all(sample.labels in [each.labels for each in holders] for sample in ratios)


def test_a_gpu_that_serves_shares_is_healthy_and_its_waiting_tasks_are_counted():
    rig = StateRig(GPU, holds=[], memory_on_demand=True)

    def values():
        names = "healthy", "unhealthy_info", "serves_shares", "waiting_tasks"
        return [[sample.value for sample in samples(rig, name)] for name in names]

    assert values() == [[1], [], [0], [0]]
    ids = "share-0::0", "share-0::1"
    rig.read(*(hold(key, "Model share-0", group_type="gpu-memory", reserved=False) for key in ids))
    assert values() == [[1], [], [1], [1]]
    rig.holds = None
    assert not samples(rig.read(), "waiting_tasks")
