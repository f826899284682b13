"""The part of a GPU that each holder has, which the dashboard's GPU-hours go by."""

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
    status = status_of(rig.snapshot, rig.state.measurements, rig.now)
    families = {each.name: each for each in metrics.families(status, rig.snapshot.pool.holds)}
    ratios, holders = (families[f"nomad_gpu_{name}"].samples for name in ("held_ratio", "held"))
    assert [sample.value for sample in ratios] == pytest.approx(expected)
    # The dashboard takes the two series for one holder only if their labels are the same.
    assert all(sample.labels in [each.labels for each in holders] for sample in ratios)
