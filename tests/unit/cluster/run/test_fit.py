"""The defaults that a request gets from the nodes."""

import msgspec
import pytest

from nomad_gpu.api.models import NomadNode
from nomad_gpu.cluster.run import fit
from nomad_gpu.cluster.run.request import Request
from tests.support import made_up_nodes


def node(gpus, ram_gib, model="NVIDIA H100 (80GB)", shares=0, **more):
    groups = [made_up_nodes.device_group(model, gpus)]
    groups += [made_up_nodes.device_group(model, shares, kind="gpu-memory")] * bool(shares)
    for group in groups:
        group["Attributes"]["model"] = {"String": model}
    made_up = made_up_nodes.node("node", *groups, memory_mb=ram_gib * 1024 + 1000, **more)
    return msgspec.convert(made_up, NomadNode)


def request(**options):
    return Request(job_id="job", command=("true",), **options)


@pytest.mark.parametrize(
    ("nodes", "options", "ram_gib"),
    [
        ([node(8, 2048)], {}, 16),
        ([node(8, 2048)], {"gpus": 4}, 64),
        ([node(2, 16)], {}, 6),
        ([node(2, 16)], {"gpus": 2}, 12),
        ([node(8, 2048), node(2, 16)], {}, 6),
        ([node(1, 32, shares=24)], {"gib": 6}, 6),
        ([node(1, 32, shares=24)], {"gib": 1}, 2),
        ([node(8, 8)], {}, 1),
        ([node(2, 16)], {"ram_mib": 102400}, 100),
    ],
)
def test_default_ram(nodes, options, ram_gib):
    assert fit.choices_for(request(**options), "raw_exec", nodes).ram_mib == ram_gib * 1024


def test_logs_shrink_to_suit_a_disk_that_is_nearly_full():
    def disk_mib(free):
        return fit.choices_for(request(), "raw_exec", [node(2, 16, disk_mb=free)]).disk_mib

    assert (disk_mib(100000), disk_mib(200)) == (1001, 75)


@pytest.mark.parametrize(("text", "found"), [("h100 (80", 1), ("H1.0", 0), ("[", 0)])
def test_a_model_is_text_and_no_pattern(text, found):
    assert len(fit.suitable(request(model=text), [node(1, 16)])) == found
