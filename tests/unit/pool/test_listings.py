"""Listings by kind: what each ID stands for, and a device that has two listings at once."""

import pytest
from msgspec.structs import replace

from nomad_gpu.gpu import islands, model
from nomad_gpu.gpu.inventory import Inventory
from nomad_gpu.gpu.model import GIB
from nomad_gpu.pool import listings
from nomad_gpu.pool.listings import Kind, Layout
from nomad_gpu.pool.on_demand import OnDemand
from nomad_gpu.pool.pool import Pool
from nomad_gpu.pool.stored import StoredLedger, StoredShares, StoredSlots
from tests.support.state_rig import A_IN_MIG, A, hold

GPU = replace(A, memory_bytes=2 * GIB)
ISLANDS = islands.assign(islands.Islands(), [GPU], "auto")
FIRST_GIB = f"{GPU.uuid}::0"


def listing(gpu=GPU, **layout):
    return listings.wanted(model.devices([gpu]), ISLANDS, Layout(**layout))[0]


IN_SLOT, BY_THE_GIB = listings.in_slot(listing()), listing(memory_gpu_ids=("all",))


@pytest.mark.parametrize(
    ("wanted", "kind"),
    [
        (listing(), Kind.WHOLE),
        (listings.in_slot(listing(A_IN_MIG)), Kind.WHOLE),
        (IN_SLOT, Kind.SLOT),
        (listings.in_slot(listing(replicas=2)), Kind.REPLICAS),
        (listing(replicas=2, shared_type="gpu-memory"), Kind.REPLICAS),
        (BY_THE_GIB, Kind.MEMORY),
        (listing(replace(A, memory_bytes=GIB), memory_gpu_ids=("all",)), Kind.MEMORY),
    ],
)
def test_an_id_in_nomads_records_gives_the_kind_of_its_listing(wanted, kind):
    assert wanted.kind is kind
    assert {listings.kind_of(wanted.type, wanted.name, key) for key in wanted.ids} == {kind}


def codes(pool):
    """The pool's reasons against each kind of listing."""
    return {key.kind: [r.code for r in each.reasons] for key, each in pool.view.bookings.items()}


@pytest.fixture
def pool():
    pool = Pool(StoredLedger(), StoredSlots(), OnDemand(StoredShares(), offering=False), ())
    pool.observe((), 0, 0)
    pool.want([IN_SLOT, BY_THE_GIB], Inventory(gpus=(GPU,), islands=ISLANDS), 0)
    pool.announce(0)
    return pool


def test_one_gpu_can_be_healthy_in_one_group_and_unhealthy_in_another(pool):
    assert [group.type for group in pool.view.groups] == ["gpu", "gpu-memory"]
    assert list(pool.view.by_id) == ["slot-0", FIRST_GIB, f"{GPU.uuid}::1"]
    assert codes(pool) == {Kind.SLOT: [], Kind.MEMORY: ["second-listing"]}


def test_a_hold_under_one_listing_keeps_tasks_off_the_other(pool):
    placed = hold(FIRST_GIB, BY_THE_GIB.name, group_type="gpu-memory", reserved=False)
    pool.observe((placed,), 1, 1)
    assert codes(pool)[Kind.SLOT] == ["held-in-other-form"]
    assert pool.view.earlier_holds("slot-0") == ()
    pool.reserve([FIRST_GIB])  # Nomad has yet to record the response
    assert (pool.view.earlier_holds("slot-0"), pool.view.earlier_holds(FIRST_GIB)) == (
        (placed,),
        (),
    )
    pool.observe((), 2, 2)
    assert codes(pool)[Kind.SLOT] == []
