"""The rules by which grants are issued, read and bound."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nomad_gpu import files
from nomad_gpu.isolation import grants
from nomad_gpu.isolation.device_nodes import DeviceNumbers
from nomad_gpu.isolation.grants import Grants
from nomad_gpu.isolation.guard.tokens import bind
from nomad_gpu.node.services.grants import by_task
from nomad_gpu.pool.holds import Hold, Holder
from nomad_gpu.pool.listings import Kind

NUMBERS = {
    "GPU-a": DeviceNumbers("GPU-a", 0),
    "GPU-b": DeviceNumbers("GPU-b", 1),
    "GPU-c::0": DeviceNumbers("GPU-c", 2),
    "GPU-c::1": DeviceNumbers("GPU-c", 2),
}
FIRST, SECOND = "1" * 64, "2" * 64


def issued(*reservations):
    current = Grants({}, NUMBERS)
    for token, ids in reservations:
        current = grants.issue(current, token, ids)
    return current


def stored(fields):
    return {"grants": {"digest": ["id"]}, "boot_id": "now", "devices": {"id": fields}}


def test_reserving_one_device_revokes_the_whole_older_grant():
    current = issued((FIRST, ["GPU-a", "GPU-b"]), (SECOND, ["GPU-b"]))
    assert current.device_ids == {grants.digest(SECOND): ["GPU-b"]}


def test_a_replica_does_not_revoke_its_sibling():
    assert len(issued((FIRST, ["GPU-c::0"]), (SECOND, ["GPU-c::1"])).device_ids) == 2


def test_sharing_a_gpu_revokes_the_grant_from_when_it_was_exclusive():
    current = grants.issue(Grants({"old": ["GPU-c"]}, NUMBERS), FIRST, ["GPU-c::0"])
    assert "old" not in current.device_ids


def test_a_gpu_that_is_absent_for_now_keeps_its_grant_within_a_bound():
    absent = {f"old-{n}": [f"MIG-{n}"] for n in range(grants.MOST_ABSENT + 1)}
    kept = grants.issue(Grants(absent, NUMBERS), FIRST, ["GPU-a"]).device_ids
    assert list(kept) == [*list(absent)[1:], grants.digest(FIRST)]


def test_an_exclusive_reservation_revokes_the_grants_of_replicas():
    current = grants.issue(Grants({"old": ["GPU-a::3"]}, NUMBERS), FIRST, ["GPU-a"])
    assert "old" not in current.device_ids


@given(st.lists(st.sets(st.sampled_from(sorted(NUMBERS)), min_size=1), min_size=1))
def test_no_id_is_ever_in_two_grants(reservations):
    current = issued(*((grants.new_token(), ids) for ids in reservations))
    held = [key for ids in current.device_ids.values() for key in ids]
    assert len(held) == len(set(held))
    assert sorted(reservations[-1]) in current.device_ids.values()


def test_a_grant_ends_with_its_hold_only_where_that_is_known():
    granted = {"first": ["GPU-a", "GPU-b"], "second": ["GPU-c::0"]}
    assert grants.only_held(granted, {"GPU-a", "GPU-b", "GPU-c::1"}).keys() == {"first"}
    assert grants.only_held(granted, None) == granted


def test_a_grant_by_name_ends_when_its_id_is_reserved_again():
    def hold(allocation, device_id, reserved=True):
        holder = Holder("default", "job", "group", allocation)
        return Hold(holder, "gpu", "A100", device_id, Kind.WHOLE, reserved, task="main")

    holds = [hold("old", "GPU-a"), hold("old", "GPU-b"), hold("new", "GPU-b", reserved=False)]
    tasks = by_task(holds)
    assert tasks == {"old/main": ["GPU-a", "GPU-b"]}
    assert grants.issue(Grants({}, NUMBERS, {}, tasks), FIRST, ["GPU-b"]).tasks == {}
    assert by_task([*holds[:2], hold("new", "GPU-b")]) == {}
    assert (
        grants.decode(stored(["GPU-a", 0, None, None]) | {"tasks": tasks}, "later").tasks == tasks
    )


def test_a_token_binds_to_the_first_allocation():
    current = issued((FIRST, ["GPU-a"]), (SECOND, ["GPU-b"]))
    bindings, ids, rejections = bind({"A": FIRST}, "mine", current, {"revoked": "long gone"})
    assert (bindings, ids, rejections) == ({grants.digest(FIRST): "mine"}, ["GPU-a"], [])
    assert bind({"A": FIRST}, "mine", current, bindings) == (bindings, ids, [])
    _, ids, rejections = bind({"A": FIRST, "B": SECOND}, "theirs", current, bindings)
    assert (ids, rejections) == (["GPU-b"], ["A belongs to another allocation"])


@pytest.mark.parametrize("token", ["", "../grants", SECOND, grants.digest(FIRST), "\ud800" * 64])
def test_other_text_is_no_token(token):
    bindings, ids, rejections = bind({"A": token}, "mine", issued((FIRST, ["GPU-a"])), {})
    assert (bindings, ids, len(rejections)) == ({}, [], 1)


@pytest.mark.parametrize("uuid", ["GPU-fef8089b-4820", "MIG-GPU-fef8089b/1/0", "36baf986-26a8"])
def test_a_reboot_keeps_the_grants_and_forgets_the_numbers(uuid):
    content = stored([uuid, 3, None, None])
    assert grants.decode(content, "now") == Grants(
        {"digest": ["id"]}, {"id": DeviceNumbers(uuid, 3)}
    )
    assert grants.decode(content, "later") == Grants({"digest": ["id"]}, {})


@pytest.mark.parametrize(
    "content",
    [
        {},
        stored(["all", 0, None, None]),
        stored(["GPU-a,GPU-b", 0, None, None]),
        stored(["nvidia.com/gpu=all", 0, None, None]),
        stored(["GPU-a\n", 0, None, None]),
        stored(["GPU-a", "/../sda", None, None]),
        stored(["GPU-a", True, None, None]),
        stored(["GPU-a", 0, -1, 0]),
        stored(["GPU-a", 0]),
        stored(["GPU-a", 0, None, None]) | {"cards": {"GPU-a": ["GPU-a"]}},
        stored(["GPU-a", 0, None, None]) | {"grants": {"digest": "id"}},
        stored(["GPU-a", 0, None, None]) | {"tasks": {"task": "id"}},
        stored(["GPU-a", 0, None, None]) | {"grants": {"digest": [[]]}},
    ],
)
def test_a_malformed_file_is_rejected(content):
    with pytest.raises(ValueError, match="malformed"):
        grants.decode(content, "now")


def test_format_1_keeps_its_grants_and_their_owners(monkeypatch):
    """The files are as the first release wrote them, and must never be changed."""
    monkeypatch.setattr(files, "boot_id", lambda: "first")
    old = str(Path(__file__).parents[1] / "state-format-1")
    current, owners = grants.load(old), files.read_json(old, "bindings.json")["allocations"]
    assert current.numbers == NUMBERS | {"MIG-d": DeviceNumbers("MIG-d", 3, 2, 0)}
    tokens = {"A": FIRST, "B": SECOND}
    assert bind(tokens, "owner", current, owners)[1] == ["GPU-a", "GPU-b", "GPU-c::1", "MIG-d"]
    assert bind(tokens, "another", current, owners)[1] == ["GPU-c::1", "MIG-d"]


def test_a_task_is_limited_only_on_a_gpu_that_it_has_by_size_alone():
    ids = ["GPU-a::0", "GPU-a::1", "GPU-b", "GPU-c::0", "GPU-c::slot"]
    numbers = {key: DeviceNumbers(key[:5], 0) for key in ids}
    current = Grants({}, numbers, sizes={"GPU-a::0": 3, "GPU-a::1": 4, "GPU-c::0": 1})
    assert grants.memory_limits(current, ids) == {"GPU-a": 7}
    current = current._replace(sizes={"GPU-b": None, "GPU-c::0": 1, "GPU-c::slot": None})
    assert grants.memory_limits(current, ids) == {"GPU-b": None, "GPU-c": None}


@pytest.mark.parametrize("sizes", [[], {"id": 0}, {"id": True}, {"id": "1"}, {"id": 2**64}])
def test_malformed_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="sizes"):
        grants.decode({"grants": {}, "devices": {}, "sizes": sizes}, "now")
