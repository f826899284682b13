"""How `status` counts GPUs."""

import pytest

from nomad_gpu.api.models import DeviceStat
from nomad_gpu.cluster import status
from nomad_gpu.cluster.namespaces import by_namespace
from tests.unit.cluster.records import allocation, node


@pytest.mark.parametrize(
    ("condition", "states"),
    [
        ({}, "held free out"),
        ({"Drain": True}, "held out out"),
        ({"SchedulingEligibility": "ineligible"}, "held out out"),
        ({"Status": "down"}, "out out out"),
    ],
)
def test_a_gpu_is_free_only_if_a_new_job_could_get_it(condition, states):
    held = status.holders([allocation(0, DesiredStatus="stop")])
    gpus = status.gpus_on(node("", "", "bad", **condition), held)
    assert [gpu.state for gpu in gpus] == states.split()


def test_replicas_count_once_and_mig_devices_have_their_own_total():
    gpus = status.gpus_on(node("", "", "", ids=["GPU-0::0", "GPU-0::1", "MIG-0"]), {})
    counts = status.counts(list(gpus))
    assert (counts.whole_gpus.free, counts.mig_devices.free, counts.models["A100"].free) == (
        1,
        1,
        2,
    )


def test_a_namespace_has_each_kind_of_device_and_unreadable_ones_have_the_rest():
    ids = ["GPU-0", "GPU-1::0", "GPU-1::1", "GPU-1::2", "MIG-0", "GPU-2"]
    group, ours = ("nvidia", "gpu", "A100"), [allocation(0)]
    held = {"n": {(group, key): [] if key in ("GPU-1::2", "GPU-2") else ours for key in ids}}
    uses = by_namespace(status.gpus_on(node(*[""] * 6, ids=ids), held), [])
    amounts = [(use.namespace, use.gpus, use.replicas, use.mig_devices) for use in uses]
    assert amounts == [("default", 1, 2, 1), (None, 1, 1, 0)]


def test_nodes_of_one_name_are_counted_apart():
    nodes = node("", ID="aaaaaaaa-1"), node("", ID="bbbbbbbb-2"), node("", Name="gpu-2")
    counts = status.counts([gpu for member in nodes for gpu in status.gpus_on(member, {})])
    assert list(counts.nodes) == ["gpu-1 (aaaaaaaa)", "gpu-1 (bbbbbbbb)", "gpu-2"]


def test_stats_that_do_not_say_what_is_held_never_mean_free():
    two_gpus, held, free = node("", ""), {"Held": DeviceStat(1)}, {"Held": DeviceStat(0)}
    only = {(("nvidia", "gpu", "A100"), "GPU-1")}
    assert status.held_by_stats(two_gpus, {"GPU-0": free, "GPU-1": held}) == only
    assert status.held_by_stats(two_gpus, {}) is None
    # While holders are unknown, every GiB has the stat "Reserved".
    assert (
        status.held_by_stats(two_gpus, {"GPU-0": {}, "GPU-1": {"Reserved": DeviceStat(1)}}) is None
    )


def test_a_busy_gpu_that_waits_for_its_new_id_is_held():
    waits, broken = "it is held [held-in-old-form]", "Xid 79 [held-in-old-form,xid]"
    held = status.holders(map(allocation, range(3)))
    gpus = status.gpus_on(node(waits, "soon [changing-form]", broken, "soon [changing-form]"), held)
    assert [gpu.state for gpu in gpus] == ["held", "held", "out", "out"]
