"""The README and docs/install.md."""

import os

import pytest

from nomad_gpu import __version__
from nomad_gpu.sim.sandbox import Sandbox
from tests.manual.node import gpus_in
from tests.manual.pages import follows
from tests.manual.terminal import VENV, Terminal, forget_hosts_install
from tests.support.prerequisites import need_root

pytestmark = pytest.mark.timeout(900)  # with the wait for another test's Docker daemon

README = "README.md#install-it-and-run-a-job"
SET_UP, UPGRADE = "docs/install.md#set-up-a-node", "docs/install.md#upgrade"


@follows(README)
def test_the_readme_leads_from_a_plain_nomad_to_a_gpu_job(new_node, steps):
    node = new_node("rtx2080")
    node.agent.start()
    assert "0 failures" in node.terminal.follow(steps, through="doctor")
    assert gpus_in(node.terminal.follow(steps)) == (node.machine.uuids, ["/dev/nvidia0"])


@pytest.mark.extended
@follows(SET_UP, UPGRADE, "docs/install.md#uninstall")
def test_a_node_is_set_up_upgraded_and_uninstalled_beside_a_training_job(new_node, steps):
    node = new_node("rtx2080")
    node.agent.start()
    assert "nvidia/gpu/GeForce RTX 2080" in node.terminal.follow(steps, through="node status")
    training = node.start_job("training")
    containers = node.live.docker_pids()

    node.terminal.follow(steps, through="doctor")
    assert node.live.docker_pids() == containers

    node.drain_beside(training, steps.popleft())
    node.terminal.follow(steps)
    assert not node.sandbox.run(os.path.lexists, VENV)
    node.agent.wait_for(lambda: not node.agent.device_groups(), "the GPU to leave Nomad")
    node.start_job("without-a-gpu", gpus=0)


@pytest.mark.extended
@follows(README, SET_UP, UPGRADE, pip=True)
def test_the_lines_with_pip_install_the_checkout(steps, cleanup, new_directory, repository):
    need_root()
    sandbox = cleanup.enter_context(Sandbox())  # with the host's network, for the package index
    forget_hosts_install(sandbox)
    terminal = Terminal(sandbox, new_directory(), dict(os.environ))
    terminal.cwd = repository
    while steps:
        terminal.follow(steps, through="pip install")
        assert terminal.run(f"{VENV}/bin/nomad-gpu --version") == f"nomad-gpu {__version__}\n"
