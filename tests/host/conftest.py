"""What a GPU node looks like from a shell on it. See docs/testing.md for the ways to run this."""

from pathlib import Path

import pytest

from tests.host.node import Node


def pytest_addoption(parser):
    add = parser.getgroup("GPU node").addoption
    add(
        "--destructive",
        action="store_true",
        help="also restart Nomad and unload the driver. The node must have no other work",
    )
    add("--guarded", action="store_true", help="also check that containers open only their GPUs")
    add("--confined", action="store_true", help="also check the same for raw_exec tasks")
    add("--toolkit", action="store_true", help="also check the NixOS module's CDI file")
    add(
        "--state",
        choices=["working", "disabled", "unsupported"],
        default="working",
        help="what to expect (default: %(default)s). disabled: enabled = false; "
        "unsupported: built without nvidiaGpuSupport",
    )
    for name, default, meaning in (
        ("--drivers", "docker", "task drivers to run jobs with, such as docker,raw_exec"),
        ("--image", "busybox:stable", "a Docker image with a shell"),
        ("--kernel-modules", "nvidia_uvm,nvidia", "what --destructive unloads, in this order"),
        ("--state-dir", "/var/lib/nomad-gpu", "the plugin's state_dir"),
        ("--patience", 60.0, "seconds to wait for any one change"),
    ):
        add(name, type=type(default), default=default, help=f"{meaning} (default: {default})")
    add("--api-socket", help="a local socket that leads to Nomad's API, to use in place of curl")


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
