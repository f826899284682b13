"""What holds for the manual as a whole. tests/unit/test_docs.py checks its tables and links."""

import re
import subprocess
from importlib import import_module
from pathlib import Path

import pytest

from ci import manual
from tests.manual import pages
from tests.support.markdown import PAGES, anchors
from tests.support.prerequisites import need, need_command


def test_every_command_is_run_or_says_why_it_cannot_be():
    names = (path.stem for path in Path(__file__).parent.glob("test_*.py"))
    modules = [import_module(f"tests.manual.{name}") for name in names]
    tests = [test for module in modules for name, test in vars(module).items() if "test_" in name]
    run = {command for test in tests for command in getattr(test, "commands", ())}
    assert run
    assert [command for command in pages.commands() if command not in run] == []


def test_no_command_hides_in_another_kind_of_block():
    assert {block.language for block in pages.blocks()} <= {
        *("sh", "hcl", "nix", "python", "toml", "text")
    }
    shown = "".join(block.text for block in pages.blocks() if block.language == "text")
    assert not re.search(r"(?m)^([$#] |nomad)", shown)


def test_no_drain_has_a_deadline():
    """Nomad's default kills batch jobs after an hour. This covers the blocks that are not run."""
    drains = [d for page in PAGES for d in re.findall("drain -enable.*", page.read_text())]
    assert drains
    assert [drain for drain in drains if "-no-deadline" not in drain] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_generated_parts_are_current(page):
    assert manual.regenerate(page.read_text()) == page.read_text(), "run `make docs`"


def test_each_generated_part_is_on_one_page():
    text = "".join(page.read_text() for page in PAGES)
    assert sorted(re.findall(r"<!-- generated: (\S+) -->", text)) == sorted(manual.PARTS)


def test_every_pointer_to_the_manual_leads_somewhere(repository):
    pattern = r"(^|[^/[:alnum:]])docs/[[:alnum:]_-]+\.md(#[[:alnum:]_-]+)?"
    search = [need_command("git"), "grep", "--untracked", "--only-matching", "-E", pattern]
    found = subprocess.run(search, cwd=repository, capture_output=True, text=True, check=False)
    need(not found.returncode, "a git checkout")

    def resolves(line):
        name, _, fragment = line[line.rindex("docs/") :].partition("#")
        return (page := repository / name) in PAGES and fragment in ("", *anchors(page))

    assert [line for line in found.stdout.splitlines() if not resolves(line)] == []
