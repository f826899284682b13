"""The manual's tables and links, held against the code. tests/manual runs its commands."""

import ast
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest
from msgspec.structs import replace

from nomad_gpu import doctor
from nomad_gpu.cli.main import COMMANDS, main
from nomad_gpu.cluster.why.explain import WaitCause
from nomad_gpu.gpu.inventory import Inventory
from nomad_gpu.gpu.model import Driver
from nomad_gpu.node.services import metrics
from nomad_gpu.node.status import status_of
from nomad_gpu.nomad.stat_names import GIB_STAT, HELD_STAT
from nomad_gpu.nomad.stats import STATS
from nomad_gpu.pool.attributes import attributes, share_attributes
from nomad_gpu.pool.ids import SLOT_STAT
from nomad_gpu.pool.share_groups import ShareGroup
from nomad_gpu.sim import profile
from tests.support.markdown import PAGES, anchors, prose
from tests.support.state_rig import A, StateRig

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def section(name, heading):
    return page(name).split(f"## {heading}\n")[1].split("\n#")[0]


def table(heading, name="reference"):
    """The second column of the table under a heading, by each name in its first column."""
    rows = re.findall(r"(?m)^\| (`.*?) \| *(.*?) *\|", section(name, heading))
    return {key: second for first, second in rows for key in re.findall("`(.+?)`", first)}


def options_of(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    return set(re.findall(r"--[a-z-]+", capsys.readouterr().out.partition("\noptions:")[2]))


def test_attributes():
    facts = ("bar1_bytes", "power_limit_mw", "cores_clock_mhz", "memory_clock_mhz", "pcie_width")
    numbers = dict.fromkeys((*facts, "pcie_generation"), 1)
    fixed = {"name": "Model", "compute_capability": 8.0, "memory_bytes": 2**32}
    flags = dict.fromkeys(("display", "persistence"), True)
    gpu, given = replace(A, **fixed | flags, **numbers), {}
    inventory = Inventory(Driver("1", "1"), (gpu,))
    for config in ({}, {"placement": "best-linked"}, {"memory_gpu_ids": ["all"]}):
        (group,) = StateRig(gpu, **config).snapshot.pool.groups
        given |= attributes(group, inventory, ())
    given |= share_attributes(ShareGroup("spare", True, 4, (), {}), inventory)
    kinds = {str: "string", bool: "bool", int: "int", float: "float"}
    assert table("Attributes") == {
        key.replace("_0", "_N"): unit or kinds[type(value)] for key, (value, unit) in given.items()
    }


def test_stats():
    assert table("Stats") == {stat.name: stat.unit for stat in STATS} | {
        HELD_STAT: "#",
        SLOT_STAT: "",
        GIB_STAT: "GiB",
    }


def test_metrics():
    state = StateRig(A).state
    families = metrics.families(status_of(state.snapshot, state.measurements, 0))
    names = {family.name + ("_total" if family.type == "counter" else "") for family in families}
    assert table("Metrics").keys() == names


def test_public_python_names():
    listed = table("Python names")
    assert "nomad_gpu.sim.machine" in listed
    for module, names in listed.items():
        assert set(re.findall(r"`(\w+)`", names)) <= set(dir(import_module(module)))


def test_commands():
    assert table("Commands").keys() == COMMANDS.keys()


@pytest.mark.parametrize(
    ("command", "name", "heading"),
    [("run", "jobs", "Run a command"), ("install", "install", "What `install` changes")],
)
def test_options(command, name, heading, capsys):
    listed = set(re.findall(r"--[a-z-]+", " ".join(table(heading, name))))
    assert listed == options_of(command, capsys) - {"--help"}


def test_commands_within_sentences_exist(capsys):
    text = " ".join(prose(path) for path in PAGES)
    quoted = re.findall(r"`(?:sudo )?nomad-gpu ([a-z][\w-]*)([^`]*)`", text)
    assert quoted
    for command, rest in quoted:
        assert command in COMMANDS
        assert set(re.findall(r"--[a-z-]+", rest)) <= options_of(command, capsys), command + rest


def test_the_causes_of_why():
    assert table("Why a job waits", "jobs").keys() == set(get_args(WaitCause))


def test_the_findings_of_doctor():
    """This finds only the codes that are written in the call that makes the finding."""
    trees = [ast.parse(path.read_text()) for path in Path(doctor.__file__).parent.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.args]
    makers = ("failure", "warning", "from_error")
    firsts = [call.args[0] for call in calls if getattr(call.func, "id", "") in makers]
    certain = {first.value for first in firsts if isinstance(first, ast.Constant)}
    assert "no-isolation" in certain
    assert certain <= set(re.findall("`(.+?)`", section("codes", "Findings of doctor")))


def test_the_simulators_profiles():
    descriptions = {name: profile.load(name).description for name in profile.names()}
    assert table("Run any command", "simulator") == descriptions


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(path)):
        destination = path.parent / target if target else path
        assert destination.exists(), target
        assert not anchor or anchor in anchors(destination), f"{target}#{anchor}"


def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`((?:\w+/)+[\w.-]+|\w+\.py)`", page("architecture"))
    assert "pool/listings.py" in paths
    paths.remove("client/state.db")  # Nomad's
    places = (ROOT, ROOT / "plugin/nomad_gpu")
    assert [path for path in paths if not any((top / path).exists() for top in places)] == []
