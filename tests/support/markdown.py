"""The manual's pages, and the anchors that links to them may have."""

import re

from tests.support.installs import REPOSITORY

PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted(REPOSITORY.glob("docs/*.md")),
]


def prose(page):
    """A page without its code blocks."""
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def anchors(page):
    return [anchor(heading) for heading in re.findall(r"(?m)^#+ (.*)", prose(page))]
