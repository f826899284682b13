"""How the guard reads its command line, its settings and a container's spec."""

import re

import pytest

from nomad_gpu.isolation.device_nodes import NumberSet
from nomad_gpu.isolation.guard import config, mounts
from nomad_gpu.isolation.guard.oci import OciSpec
from nomad_gpu.isolation.guard.runc_args import RuncArgs

MINE, THEIRS = "0a1b2c3d-0000-4000-8000-00000000000a", "0a1b2c3d-0000-4000-8000-00000000000b"


@pytest.mark.parametrize(
    ("line", "bundle"),
    [
        ("--root /r --log /l --log-format json create --bundle /b --pid-file /p id", "/b"),
        ("--as-nvidia --systemd-cgroup run -b /b id", "/b"),
        ("--root delete restore --bundle=/b id", "/b"),
        ("--new-option value create -bundle /a -b=/b id", "/b"),
        ("create id", "."),
        ("--root create delete --force id", None),
        ("exec id create", None),
        ("--version", None),
        ("", None),
    ],
)
def test_only_calls_that_start_a_container_are_inspected(line, bundle):
    args = RuncArgs(line.split())
    assert (args.bundle if args.starts_a_container else None) == bundle
    assert args.arguments == line.removeprefix("--as-nvidia").split()


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ([f"/d/{MINE}/alloc", f"/d/{MINE}/web/local", f"/d/{MINE}/web/secrets"], {MINE}),
        ([f"/d/{MINE}/a\nname/secrets"], {MINE}),
        ([f"/d/{MINE}/{THEIRS}/local"], {MINE}),
        ([f"/d/{MINE}/alloc", f"/d/{MINE}/web/local/{THEIRS}/alloc"], {MINE, THEIRS}),
        (["/opt/nomad/alloc", f"/kubelet/pods/{MINE}/etc-hosts", f"/d/{MINE}/allocs"], set()),
    ],
)
def test_mounts_show_the_allocation(sources, expected):
    assert mounts.allocations(sources) == expected


def test_an_unknown_engine_is_not_taken_for_docker():
    assert mounts.is_docker("/run/containerd/io.containerd.runtime.v2.task/moby/1f")
    assert not mounts.is_docker("/run/containerd/io.containerd.runtime.v2.task/nomad/1f")
    assert not mounts.is_docker("/var/lib/containers/storage/overlay-containers/1f/userdata")


@pytest.mark.parametrize(
    ("rule", "reaches"),
    [
        ({"allow": True, "access": "rwm"}, True),
        ({"allow": True, "type": "a", "major": -1, "minor": -1}, True),
        ({"allow": True, "type": "a", "major": 1, "minor": 3, "access": "m"}, True),
        ({"allow": True, "type": "c", "minor": 0, "access": "r"}, True),
        ({"allow": True, "type": "c", "major": 195, "access": "mw"}, True),
        ({"allow": True, "type": "c", "major": 226, "access": "rw"}, True),
        ({"allow": True, "type": "c", "major": 226, "minor": 129, "access": "rw"}, False),
        ({"allow": True, "type": "c", "major": 136, "access": "rwm"}, False),
        ({"allow": True, "type": "c", "access": "m"}, False),
        ({"allow": True, "type": "b", "access": "rwm"}, False),
        ({"allow": False, "access": "rwm"}, False),
    ],
)
def test_which_cgroup_rules_reach_a_gpu(rule, reaches):
    nvidia = NumberSet({195}, {(226, 128)})
    routes = OciSpec({"linux": {"resources": {"devices": [rule]}}}).routes({})
    assert any(nvidia.overlaps(route.major, route.minor) for route in routes) == reaches


def test_every_request_is_overruled_and_the_rest_is_kept():
    env = ["NVIDIA_VISIBLE_DEVICES=all"] * 2 + ["NVIDIA_IMEX_CHANNELS=0", "NVIDIA_GDS=enabled"]
    spec = OciSpec(
        {
            "process": {"env": env},
            "annotations": {"cdi.k8s.io/x": "a/b=c", "own/x": "nvidia.com/gpu=0", "kept": "1"},
            "mounts": [
                {"destination": "//var/run/x/../nvidia-container-devicesall"},
                {"destination": "/data"},
            ],
            "future": {"field": 2**63},
        }
    )
    spec.request_only([])
    assert spec.document == {
        "process": {"env": ["NVIDIA_GDS=enabled", "NVIDIA_VISIBLE_DEVICES=void"]},
        "annotations": {"kept": "1"},
        "mounts": [{"destination": "/data"}],
        "future": {"field": 2**63},
    }


@pytest.mark.parametrize(("given", "expected"), [("GPU-b", "GPU-a,GPU-b"), ("1", "1")])
def test_cuda_visible_devices_adds_up_unless_the_job_set_it(given, expected):
    spec = OciSpec({"process": {"env": ["NOMAD_GPU_UUIDS=GPU-b", f"CUDA_VISIBLE_DEVICES={given}"]}})
    spec.request_only(["GPU-a", "GPU-b"])
    assert spec.environment["CUDA_VISIBLE_DEVICES"] == expected


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (b'\xef\xbb\xbf{"privileged": "allow"}\r\n', None),
        (b'{"privileged": "allow",}', "line 1"),
        (b'{"privileged": "allow", "runtime": null}', None),
        (b"[]", "not a JSON object"),
        (b'{"privileged": true}', 'must be "allow" or "refuse"'),
        (b'{"privileged": "allow", "statedir": "/x"}', '"statedir" is not a key'),
        (b'{"state_dir": "state"}', "must be an absolute path"),
        (b'{"runtime": "./runc"}', "must be an absolute path or a program's name"),
    ],
)
def test_a_mistake_in_the_settings_is_named_and_fails_safe(tmp_path, monkeypatch, text, problem):
    (tmp_path / "runtime.json").write_bytes(text)
    monkeypatch.setenv(config.FILE_VARIABLE, str(tmp_path / "runtime.json"))
    settings = config.load()
    assert problem in settings.problem if problem else settings.problem is None
    assert settings.privileged == ("refuse" if problem else "allow")


def test_the_manual_has_every_key(repository):
    manual = (repository / "docs/isolation.md").read_text()
    table = manual.partition("## The guard's settings")[2].partition("##")[0]
    assert tuple(re.findall(r"(?m)^\| `(\w+)`", table)) == config.KEYS
