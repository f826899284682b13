"""Rules of the scheduler that the generated jobs of tests/cluster seldom or never meet."""

import msgspec
import pytest

from nomad_gpu.api.jobs import Job
from nomad_gpu.cluster.scheduler import certainty, devices
from nomad_gpu.cluster.scheduler.devices import Choice
from nomad_gpu.cluster.scheduler.needs import needs_of
from nomad_gpu.cluster.scheduler.operators import text_holds


@pytest.mark.parametrize(
    ("pattern", "text", "holds"),
    [
        (r"^([\w-]+,?)*GPU-deadbeef", "GPU-fef8089b-4820-abfc-e83e-94318197576e," * 640, False),
        (r"^\pL+ [[:upper:]]\d+\z", "NVIDIA A100", True),
        (r"\Q1g.5gb\E", "MIG 1gx5gb", False),
        (r"(?U)a+?b(?i)C", "aabc", True),
        (r"A100$", "A100\n", False),
        (r"^\d$", "\N{ARABIC-INDIC DIGIT ONE}", False),
        (r"(?=A)A", "A", False),  # Go refuses it, and the scheduler takes that as no match
    ],
    ids=lambda value: str(value)[:24],
)
def test_regular_expressions_have_gos_answers(pattern, text, holds, capfd):
    assert text_holds("regexp", text, pattern) == holds
    assert capfd.readouterr().err == ""


def test_blocks_that_fit_only_if_the_scheduler_is_lucky_are_not_counted_on():
    a100, l4 = frozenset("a"), frozenset("l")
    lucky = [Choice(1, [a100, l4]), Choice(1, [l4])]
    assert (devices.assign(lucky, {}), devices.always_fit(lucky)) == (a100 | l4, False)
    assert devices.always_fit([Choice(1, [a100]), Choice(1, [l4])])


@pytest.mark.parametrize(("blocks", "fits"), [(16, True), (17, False)])
def test_many_blocks_on_many_gpus_get_the_right_answer(blocks, fits):
    gpus = [frozenset((gpu, gib) for gib in range(80)) for gpu in range(8)]
    assert (devices.assign([Choice(40, gpus)] * blocks, {}) is not None) == fits


@pytest.mark.parametrize(
    ("group", "doubt"),
    [
        ({"Networks": [{"DynamicPorts": [{"HostNetwork": "default"}]}]}, None),
        ({"Networks": [{"DynamicPorts": [{"HostNetwork": "storage"}]}]}, "a host network"),
        ({"Volumes": {"data": {"Type": "csi"}}}, "a CSI volume"),
        ({"Constraints": [{"Operand": "distinct_property"}]}, "distinct_property"),
        ({"Tasks": [{"Resources": {"NUMA": {"Affinity": "require"}}}]}, "NUMA"),
        (
            {
                "Tasks": [
                    {
                        "Resources": {
                            "Devices": [
                                {"Name": "gpu", "Constraints": [{"LTarget": "${device.ids}"}]}
                            ]
                        }
                    }
                ]
            },
            "a constraint on device IDs",
        ),
    ],
)
def test_what_is_not_followed_leaves_room_in_doubt(group, doubt):
    job = msgspec.convert({"ID": "job", "TaskGroups": [{"Name": "main"} | group]}, Job)
    (only,) = job.task_groups
    assert certainty.doubt(needs_of(job, only), only) == doubt
