"""Draws the README's chart from the table under "Beside other trainers" in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

from feedline.benchmark.report import OURS, THEIRS

DOCS = Path(__file__).parents[1] / "docs"


def table() -> list[list[str]]:
    """Return the header and the rows of that table, as lists of cells."""
    section = (DOCS / "performance.md").read_text().partition("# Beside other trainers")[2]
    header, _, *rows = re.findall(r"(?m)(?:^\|.*\n)+", section)[0].splitlines()
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in (header, *rows)]


if __name__ == "__main__":
    (_, *titles), *rows = table()
    trainers, *columns = zip(*rows)
    colours = [OURS] + [THEIRS] * (len(trainers) - 1)
    figure, panels = plt.subplots(2, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    for panel, title, cells in zip(panels.flat, titles, columns, strict=True):
        lengths = [float(cell.replace(",", "")) for cell in cells]
        panel.bar_label(panel.barh(trainers, lengths, color=colours), cells, padding=3)
        panel.set_title(title, loc="left", fontsize=11)
        panel.set(xticks=[], xlim=(0, 1.2 * max(lengths)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.invert_yaxis()
    figure.savefig(DOCS / "trainers.png", dpi=110, metadata={"Software": None})
