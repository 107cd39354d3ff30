"""The manual's links lead somewhere, and the README's example works."""

import re
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from running import REPO, run, summary

PAGES = [*REPO.glob("*.md"), REPO / "examples/README.md", *sorted((REPO / "docs").rglob("*.md"))]


def rendered(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def anchors(page):
    pairs = pairwise(rendered(page))
    headings = (text.content for token, text in pairs if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_fences_are_closed_and_links_lead_somewhere(page):
    lines = page.read_text().splitlines()
    for token in rendered(page):
        if token.type == "fence":  # an open one runs to the page's end, or swallows the next
            assert lines[token.map[1] - 1].strip() == "```" and "```" not in token.content
        for part in token.children or ():
            assert part.type != "text" or "](" not in part.content, part.content
            if (link := part.attrs.get("href") or part.attrs.get("src")) and "://" not in link:
                path, _, anchor = link.partition("#")
                target = page.parent / path if path else page
                assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_each_experiment_has_a_page_in_the_index():
    index = (REPO / "docs" / "cookbook" / "README.md").read_text()
    scripts = sorted(path.stem for path in (REPO / "cookbook").glob("[0-9]*.py"))
    assert scripts == sorted(re.findall(r"\]\((\d\w+)\.md\)", index))


def test_the_readmes_loop_is_lines_of_train_py_in_their_order():
    loop = re.search(r"(?s)```python\n(.*?)```", (REPO / "README.md").read_text())[1]
    lines = map(str.strip, (REPO / "train.py").read_text().splitlines())
    assert all(line.strip() in lines for line in loop.splitlines())


def test_the_readmes_fork_scores_an_image_and_its_mirror_image_alike(tiny, monkeypatch):
    readme = (REPO / "README.md").read_text()
    Path("mirrored.py").write_text(re.findall(r"(?s)```python\n(.*?)```", readme)[1])
    monkeypatch.syspath_prepend(".")
    keys = *tiny, re.search(r"train.py (task\S+)`", readme)[1]
    run(*keys, "max_steps=2")
    scored = [
        summary(
            run(
                *keys, "mode=eval", "weights=run/last.pt", f"+augment.val.flip={k}", run_dir=f"e{k}"
            )
        )
        for k in (0, 1)
    ]
    assert scored[0]["val"]["loss"] == pytest.approx(scored[1]["val"]["loss"], abs=1e-6)
