"""What Nomad and the operator see of slots and slices. With no agent, holders are unknown."""

import json

import pytest

from nomad_gpu.sim.spec import Slice
from tests.support.processes import cli
from tests.support.waiting import until


def test_a_slot_says_nothing_of_its_gpu_but_in_stats_faults_and_answers(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start(placement="best-linked")
    uuids, (group,) = plugin.machine.uuids, plugin.groups.values()
    assert plugin.ids == ["slot-0", "slot-1", "slot-2", "slot-3"]
    assert (group.device_name, plugin.attributes()["placement"]) == (
        "NVIDIA RTX A6000",
        "best-linked",
    )
    assert "GPU-" not in str(group)
    assert "pci_bus_id" not in str(group)
    assert plugin.readings("slot-2")["GPU UUID"] == uuids[2]
    assert dict(plugin.reserve("slot-2").envs) == dict.fromkeys(
        ["NOMAD_GPU_UUIDS", "NVIDIA_VISIBLE_DEVICES", "NOMAD_GPU_SLOT_2"], uuids[2]
    )
    plugin.machine.xid(2, 79)
    assert until(lambda: plugin.unhealthy)["slot-2"].startswith(f"{uuids[2]}: Xid 79")
    assert plugin.logged("none is chosen for its links")
    assert "offered as slot-2" in plugin.cli("list").stdout


def test_a_damaged_map_is_not_guessed_once_a_slot_has_been_given(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start(placement="best-linked")
    plugin.reserve("slot-0")
    plugin.reboot(lambda: (plugin.state_dir / "slots.json").write_text("{"))
    assert set(plugin.codes.values()) == {"slots-unknown"}
    assert plugin.cli("reset-health", "--all").returncode == 0


@pytest.mark.parametrize(
    ("profile", "helps"),
    {
        "nvlink-pairs-4": True,
        "dgx-1": True,
        "dual-socket-8": True,
        "hgx-h100-8": False,
        "a100-mig": False,
    }.items(),
)
def test_topology_recommends_slots_where_they_help(simulate, new_folder, profile, helps):
    environment = simulate(profile).environment()
    arguments = "topology", "--state-dir", new_folder()
    assert ("best-linked" in cli(*arguments, env=environment).stdout) == helps
    assert (
        json.loads(cli(*arguments, "--json", env=environment).stdout)["best_linked_helps"] == helps
    )


def test_a_slice_that_is_cut_appears_within_ten_seconds_with_its_card(new_plugin, simulate):
    machine = simulate("a100-mig")
    first, *others = machine.spec.gpus[0].slices
    machine.set(0, slices=others)
    machine.set(1, mig=True)
    plugin = new_plugin(machine).start(interval=1, mig_type="gpu-mig")
    lost = plugin.ever_unhealthy()
    machine.set(0, slices=[*others, first])
    machine.set(1, slices=[Slice(profile="7g.40gb", gpu_instance=0, memory_mib=40192)])
    until(lambda: len(plugin.healthy) == 5, 10)
    assert not lost
    assert {group.device_type for group in plugin.groups.values()} == {"gpu-mig"}
    listed = plugin.cli("list").stdout
    assert [listed.count(f"slice of {uuid[:12]}") for uuid in machine.uuids] == [4, 1]
