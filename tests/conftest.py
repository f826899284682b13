import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from nomad_gpu.sim import library, nomad_binary, profile
from nomad_gpu.sim.agent import Agent
from nomad_gpu.sim.machine import Machine
from nomad_gpu.sim.sandbox import Sandbox
from tests.support.plugin import Plugin
from tests.support.prerequisites import need, obtain

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_folder(cleanup):
    """Unlike `tmp_path`, short enough for sockets and open to other users."""

    def make():
        scratch = tempfile.TemporaryDirectory(prefix="ng-", ignore_cleanup_errors=True)
        folder = Path(cleanup.enter_context(scratch))
        folder.chmod(0o755)
        return folder

    return make


@pytest.fixture
def simulate(new_folder):
    """Makes a machine from a profile's name."""
    obtain(library.find_or_build)
    return lambda name: Machine.create(new_folder(), profile.load(name))


@pytest.fixture
def sandbox_for(cleanup):
    """With `files=True` the test depends on seeing the driver's files, which takes root."""

    def make(machine, *, files=False):
        sandbox = cleanup.enter_context(Sandbox(machine, network=True))
        need(sandbox.private or not files, "root, for a mount namespace")
        return sandbox

    return make


@pytest.fixture
def new_plugin(cleanup, new_folder, simulate, sandbox_for):
    """Makes a plugin on a machine, or on a profile's name. Call its `start`."""

    def make(machine, *, files=False, environment=None):
        machine = simulate(machine) if isinstance(machine, str) else machine
        plugin = Plugin(new_folder(), sandbox_for(machine, files=files), environment)
        cleanup.callback(plugin.close)
        return plugin

    return make


@pytest.fixture(scope="session")
def nomad():
    return obtain(nomad_binary.find)


@pytest.fixture
def new_agent(cleanup, new_folder, simulate, sandbox_for, nomad):
    """Makes a real agent on a machine, or on a profile's name. Call `add_plugin` and `start`."""

    def make(machine, *, files=False, binary=None, dev=True):
        machine = simulate(machine) if isinstance(machine, str) else machine
        sandbox = sandbox_for(machine, files=files)
        return cleanup.enter_context(Agent(binary or nomad, new_folder(), sandbox, dev=dev))

    return make


@pytest.fixture
def gpu_agent(new_agent):
    """Starts an agent with the plugin, and waits until the scheduler sees GPUs."""

    def start(machine, settings=None, **options):
        agent = new_agent(machine, **options)
        agent.add_plugin(settings)
        agent.start()
        agent.wait_for(agent.device_groups, "GPUs")
        return agent

    return start


@pytest.fixture
def repository():
    return Path(__file__).parents[1]
