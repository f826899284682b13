"""The manual's code blocks, and the record of which test runs which of its commands."""

import functools
import re
import textwrap
from typing import NamedTuple

from tests.support.installs import REPOSITORY
from tests.support.markdown import PAGES, anchor

_HEADING_OR_BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]*)"
    r"|(?:^ *<!-- not run: (?P<excuse>[^\n]+) -->\n)?"
    r"^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
# These lines take long and need a package index, so one test runs them for all.
PIP = "-m venv|pip install"


class Block(NamedTuple):
    section: str  # such as "docs/install.md#upgrade"
    language: str
    text: str
    excuse: str | None  # why no test can run it


class Command(NamedTuple):
    section: str
    line: str


def blocks():
    for page in PAGES:
        for match in _HEADING_OR_BLOCK.finditer(page.read_text()):
            if match["heading"]:
                section = f"{page.relative_to(REPOSITORY)}#{anchor(match['heading'])}"
            else:
                text = textwrap.dedent(match["text"])
                yield Block(section, match["language"], text, match["excuse"])


def snippet(section, language="hcl"):
    """The text of the section's only block in that language."""
    (text,) = (b.text for b in blocks() if (b.section, b.language) == (section, language))
    return text


def commands():
    """Every line of shell that is not marked as one that cannot be run."""
    return [
        Command(block.section, line)
        for block in blocks()
        if block.language == "sh" and not block.excuse
        for line in block.text.splitlines()
    ]


def follows(*sections, pip=False):
    """Gives a test these sections' commands in its fixture `steps`, and fails it if it leaves any.

    It gets the lines that match PIP if `pip` is true, and otherwise all the others.
    """
    chosen = [
        command
        for section in sections
        for command in commands()
        if command.section == section and bool(re.search(PIP, command.line)) == pip
    ]

    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            assert {command.section for command in chosen} == set(sections)
            fixtures["steps"].extend(command.line for command in chosen)
            test(**fixtures)
            assert not fixtures["steps"], "the test did not run these commands"

        run.commands = chosen
        return run

    return decorate
