from collections import deque

import pytest

from tests.doctor.conftest import new_rig  # noqa: F401
from tests.guard.test_install import LiveHost
from tests.manual.node import Node


@pytest.fixture
def steps():
    """The lines that the test has yet to run. `pages.follows` fills it."""
    return deque()


@pytest.fixture
def new_node(new_rig, new_directory, installed, cleanup):  # noqa: F811
    """Makes a node from a profile's name. Call its `install`, or start its agent."""

    def make(machine="nvlink-pairs-4"):
        live = LiveHost(new_rig(machine, cgroups=True, dev=False), new_directory(), cleanup)
        return Node(live, new_directory(), installed, cleanup)

    return make
