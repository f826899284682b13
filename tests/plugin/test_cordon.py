import pytest

from tests.support.waiting import until


def test_a_cordon_takes_one_gpu_out_until_it_is_lifted_whatever_happens(new_plugin):
    plugin = new_plugin("nvlink-pairs-4").start()
    uuid = plugin.machine.uuids[1]
    assert plugin.cli("cordon", "0000:21:00.0", "--reason", "ticket {42}").returncode == 0
    assert "(ticket {42})" in until(lambda: plugin.unhealthy)[uuid]
    plugin.cli("reset-health", "--all")
    assert plugin.reboot().codes == {uuid: "cordoned"}
    assert plugin.cli("uncordon", uuid).stdout == f"{uuid} is healthy\n"
    assert not plugin.restart().unhealthy


def test_a_card_covers_its_slices_and_a_slice_only_itself(new_plugin):
    plugin = new_plugin("a100-mig").start()
    card = plugin.machine.spec.gpus[0]
    plugin.cli("cordon", card.slices[0].uuid, "--reason", "one")
    assert list(until(lambda: plugin.unhealthy)) == [card.slices[0].uuid]
    plugin.cli("cordon", card.uuid, "--reason", "all")
    until(lambda: len(plugin.unhealthy) == 4)
    plugin.cli("uncordon", card.uuid)
    until(lambda: not plugin.unhealthy)


@pytest.mark.parametrize(
    ("gpu", "reason", "complaint"),
    [
        ("GPU-b", "why", "several GPUs"),
        ("GPU-0", "why", "no GPU matches"),
        ("GPU-b3", "a\nb", "one line"),
        ("GPU-b3", " ", "one line"),
    ],
)
def test_a_bad_order_changes_nothing(new_plugin, gpu, reason, complaint):
    plugin = new_plugin("nvlink-pairs-4").start()
    done = plugin.cli("cordon", gpu, "--reason", reason)
    assert (done.returncode, complaint in done.stderr) == (1, True)
    assert all(device.healthy for device in plugin.status().devices)
