"""docs/simulator.md."""

import os
import sys
import sysconfig

import pytest

from tests.manual.pages import follows, snippet
from tests.manual.terminal import Terminal

PAGE = "docs/simulator.md"


@pytest.fixture
def terminal(simulate, sandbox_for, new_directory):
    """On a machine of four GPUs, which stands for the reader's real one."""
    machine, directory = simulate("nvlink-pairs-4"), new_directory()
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    variables = os.environ | machine.environment() | {"PATH": path, "XDG_STATE_HOME": directory}
    return Terminal(sandbox_for(machine), directory, variables)


@follows(f"{PAGE}#run-any-command", f"{PAGE}#your-own-profile")
def test_a_profile_and_a_recording_are_simulated(terminal, steps):
    assert "GPU7" in terminal.follow(steps, through="topology")
    assert terminal.follow(steps).count("RTX A6000") == 4


def test_the_profile_and_the_script_work(terminal):
    (terminal.cwd / "mine.toml").write_text(snippet(f"{PAGE}#your-own-profile", "toml"))
    assert "row remapping failed" in terminal.run("nomad-gpu sim mine.toml -- nomad-gpu list")
    (terminal.cwd / "change.py").write_text(snippet(f"{PAGE}#changing-a-running-machine", "python"))
    both = f"{sys.executable} change.py && nomad-gpu list"
    assert "91C" in terminal.run(f"nomad-gpu sim dgx-1 -- sh -c '{both}'")
