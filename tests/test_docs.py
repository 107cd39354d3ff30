"""The manual's links lead somewhere."""

import re

import pytest
from running import REPO

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_each_experiment_has_a_page_in_the_index():
    index = (REPO / "docs" / "cookbook" / "README.md").read_text()
    scripts = sorted(path.stem for path in (REPO / "cookbook").glob("[0-9]*.py"))
    assert scripts == re.findall(r"\]\((\d\w+)\.md\)", index)
