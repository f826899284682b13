"""What a GPU node looks like from a shell on it. See docs/testing.md for the ways to run this."""

from pathlib import Path

import pytest

from tests.host.node import Node


def pytest_addoption(parser):
    add = parser.getgroup("GPU node").addoption
    add("--destructive", action="store_true", help="also restart Nomad and unload the driver")
    add("--guarded", action="store_true", help="the guard is Docker's default runtime")
    add("--confined", action="store_true", help="raw_exec tasks can open only their own GPUs")
    add("--toolkit", action="store_true", help="the NixOS module runs NVIDIA's toolkit")
    add(
        "--state",
        choices=["working", "disabled", "unsupported"],
        default="working",
        help="disabled: enabled = false; unsupported: built without nvidiaGpuSupport",
    )
    add("--drivers", default="docker", help="task drivers to run jobs with: docker,raw_exec")
    add("--image", default="busybox:stable", help="a Docker image with a shell")
    add("--kernel-modules", default="nvidia_uvm,nvidia", help="in the order to unload them")
    add("--state-dir", default="/var/lib/nomad-gpu", help="the plugin's state_dir")
    add("--api-socket", help="a socket on this machine that SSH forwards to Nomad's HTTP API")
    add("--patience", type=float, default=60, help="seconds to wait for any one change")


def pytest_ignore_collect(config):
    """The project's other tests must not take the machine that they run on for a GPU node."""
    return None if config.rootpath == Path(__file__).parent else True


def pytest_generate_tests(metafunc):
    if "driver" in metafunc.fixturenames:
        metafunc.parametrize("driver", metafunc.config.option.drivers.split(","))


@pytest.fixture(autouse=True)
def _applicable(request):
    options = request.config.option
    marker = request.node.get_closest_marker("state")
    states = marker.args if marker else ("working",)
    if options.state not in states:
        pytest.skip(f"needs --state={' or '.join(states)}")
    for flag in ("destructive", "guarded", "confined", "toolkit"):
        if request.node.get_closest_marker(flag) and not getattr(options, flag):
            pytest.skip(f"needs --{flag}")


@pytest.fixture
def node(host, request, _applicable):
    node = Node(host, request.config.option)
    yield node
    node.clean_up()
