"""The manual's links lead somewhere, and the README's example works."""

import re
from pathlib import Path

import pytest
from running import REPO, run, summary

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


def test_the_readmes_fork_scores_an_image_and_its_mirror_image_alike(tiny, monkeypatch):
    readme = (REPO / "README.md").read_text()
    Path("mirrored.py").write_text(re.search(r"(?s)```python\n(.*?)```", readme)[1])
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
