"""What Nomad and the operator see of cards that are offered by the GiB."""

import pytest

from tests.support.waiting import until


def test_a_card_is_a_group_with_its_attributes_health_and_one_set_of_stats(new_plugin):
    plugin = new_plugin("h200")
    plugin.machine.add(name="NVIDIA L4", memory_mib=23034, pci_address="0000:00:01.0")
    uuid, whole = plugin.machine.uuids
    plugin.start(memory_gpu_ids=[uuid], access="guarded")
    name = f"gpu-memory/NVIDIA H200 {uuid[:12]}"
    assert {key: len(group.devices) for key, group in plugin.groups.items()} == {
        name: 139,
        "gpu/NVIDIA L4": 1,
    }
    expected = {"model": "NVIDIA H200", "index": 1, "memory": (143771, "MiB"), "shared": True}
    assert expected.items() <= plugin.attributes(name).items()
    given = plugin.reserve(*(f"{uuid}::{n}" for n in range(10))).envs
    assert (given["NOMAD_GPU_UUIDS"], given["NOMAD_GPU_MEMORY_MIB"]) == (uuid, "10240")
    assert "NOMAD_GPU_MEMORY_MIB" not in plugin.reserve(whole).envs
    assert "Temperature" in plugin.readings(f"{uuid}::0")
    assert plugin.readings(f"{uuid}::1") == {"Reserved": "1 GiB"}
    until(lambda: plugin.logged("no task is held to its share"))  # there is no agent
    plugin.machine.xid(0, 79)
    until(lambda: plugin.healthy == {whole})


@pytest.mark.parametrize(
    ("profile", "why"),
    [("gb10", "the system's own"), ("jetson-orin", "the system's own"), ("a100-mig", "MIG mode")],
)
def test_a_card_that_can_have_no_units_says_why(new_plugin, profile, why):
    plugin = new_plugin(profile).start(memory_gpu_ids=["all"])
    assert why in plugin.cli("list").stdout
    assert plugin.logged("is not offered by the GiB")
    assert not plugin.unhealthy


def test_eight_cards_of_180_units_are_far_within_grpcs_4_mib(new_plugin, simulate):
    machine = simulate("hgx-h100-8")
    for gpu in range(8):
        machine.set(gpu, memory_mib=180 * 1024)
    plugin = new_plugin(machine).start(memory_gpu_ids=["all"])
    assert len(plugin.healthy) == 8 * 180
    assert plugin.fingerprints.get().ByteSize() < 2**17
    assert plugin.stats.get().ByteSize() < 2**18
    for gpu in range(8):
        machine.xid(gpu, 79)
    until(lambda: not plugin.healthy)
    assert plugin.fingerprints.get().ByteSize() < 2**19
