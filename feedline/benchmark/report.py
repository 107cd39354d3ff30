"""Writes the benchmark's results as a table, bench.json and a chart."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from feedline.benchmark.race import RIVALS
from feedline.files import write_atomically

COLUMNS = {  # heading: the row's key, and its format
    "images/s": ("images_per_s", ",.0f"),
    "spread": ("spread", ".0%"),
    "of ceiling": ("of_ceiling", ".0%"),
    "data wait": ("data_wait", ".0%"),
    "alone": ("alone_images_per_s", ",.0f"),
    "first batch s": ("first_batch_s", ".1f"),
    "cores": ("cpu_cores", ".1f"),
}
OURS, THEIRS = "#1f6fb2", "#a3a9b0"  # the colours of the bars


def spread(speeds: list[float]) -> float:
    """Return the range of the repeats, as a share of their mean."""
    return (max(speeds) - min(speeds)) * len(speeds) / sum(speeds)


def save(results: dict[str, Any], folder: Path) -> None:
    """Add each row's spread and share of the ceiling to `results`, and write bench.json."""
    for row in results["rows"].values():
        if "error" not in row:
            row["of_ceiling"] = row["images_per_s"] / results["ceiling"]
            row["spread"] = spread(row["repeats"])
    write_atomically(folder / "bench.json", json.dumps(results, indent=2).encode())


def table(results: dict[str, Any]) -> str:
    """Return the results as text, with a row for the ceiling and for each loader."""
    ceiling = {"images_per_s": results["ceiling"], "spread": spread(results["ceiling_repeats"])}
    rows = {"ceiling": ceiling} | results["rows"]
    width = max(map(len, rows))
    lines = ["  ".join([" " * width, *(f"{heading:>7}" for heading in COLUMNS)])]
    for name, row in rows.items():
        cells = [
            ("-" if row.get(key) is None else format(row[key], form)).rjust(max(len(heading), 7))
            for heading, (key, form) in COLUMNS.items()
        ]
        if "error" in row:
            cells = ["failed: " + row["error"].splitlines()[0]]
        elif "chose" in row:
            cells.append(f"chose {row['chose']}")
        lines.append("  ".join([name.ljust(width), *cells]))
    return "\n".join(lines)


def save_chart(results: dict[str, Any], path: Path) -> None:
    rows = {name: row for name, row in results["rows"].items() if "error" not in row}
    figure = Figure(figsize=(8, 1.4 + 0.32 * len(rows)), dpi=120, layout="constrained")
    axes, ceiling = figure.subplots(), results["ceiling"]
    for y, (name, row) in enumerate(rows.items()):
        theirs = name.split()[0] in RIVALS
        axes.barh(y, row["images_per_s"], color=THEIRS if theirs else OURS)
        axes.plot([min(row["repeats"]), max(row["repeats"])], [y, y], color="black")
        label = f"  {row['images_per_s']:,.0f} ({row['of_ceiling']:.0%})"
        near = row["of_ceiling"] > 0.8  # keep the label clear of the ceiling's line
        axes.text(max(*row["repeats"], ceiling * near), y, label, va="center", fontsize=9)
    axes.axvline(ceiling, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(rows)), list(rows), parse_math=False)
    axes.set_xlim(0, 1.22 * max([ceiling, *(max(row["repeats"]) for row in rows.values())]))
    axes.set_xlabel(f"images/s in training. Dashed: the ceiling, {ceiling:,.0f}, with no loading")
    axes.set_title(results["title"].replace(". ", "\n"), fontsize=10, parse_math=False)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
