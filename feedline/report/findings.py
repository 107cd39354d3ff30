"""What the validation samples show: which classes the model confuses, and its worst mistakes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.plan import Job
from feedline.data.samples import image_of
from feedline.report import pictures
from feedline.run.summary import Outcome
from feedline.run.tables import write_csv
from feedline.tasks.metrics import average_precision, class_counts, label_counts

MATRIX_CLASSES, CSV_CLASSES, LISTED_CLASSES = 20, 2000, 2000  # at most
PAIRS, MISTAKES = 20, 24


@dataclass
class Findings:
    matrix: list[tuple[str, list[int]]] = field(default_factory=list)  # a row for each true class
    pairs: list[tuple[str, str, int]] = field(default_factory=list)  # true, predicted, how often
    classes: list[dict[str, Any]] = field(default_factory=list)
    charts: list[str] = field(default_factory=list)
    mistakes: list[dict[str, str]] = field(default_factory=list)


def of(outcome: Outcome) -> Findings:
    """Return the findings of any task that keeps the same rows as a built-in one."""
    finders = of_classification, of_multilabel, of_regression, of_segmentation
    for key, find in zip(("_confidence", "_present", "_amount", "_preview"), finders):
        if key in outcome.rows:
            return find(outcome)
    return Findings()


def of_classification(outcome: Outcome) -> Findings:
    """Write confusion.csv in the run folder, and return the confusions and the worst mistakes."""
    names, rows, found = outcome.dataset.classes, outcome.rows, Findings()
    target, predicted, size = rows["_target"], rows["_predicted"], len(names)
    pairs, counts = np.unique(np.column_stack([target, predicted]), axis=0, return_counts=True)
    path = Path(outcome.cfg.run_dir, "confusion.csv")
    if size <= CSV_CLASSES:
        matrix = np.zeros((size, size), int)
        matrix[tuple(pairs.T)] = counts
        lines = ([name, *row] for name, row in zip(names, matrix.tolist()))
        write_csv(path, [["true \\ predicted", *names], *lines])
    else:
        lines = ([names[a], names[b], n] for (a, b), n in zip(pairs.tolist(), counts.tolist()))
        write_csv(path, [["true", "predicted", "count"], *lines])
    if size <= MATRIX_CLASSES:
        found.matrix = list(zip(names, matrix.tolist()))
    else:
        worst = highest(counts * (pairs[:, 0] != pairs[:, 1]), PAIRS)
        found.pairs = [(names[pairs[k, 0]], names[pairs[k, 1]], counts[k]) for k in worst]
    found.classes = by_class(names, *class_counts(target, predicted, size))

    def caption(row: int) -> str:
        said = f"{names[predicted[row]]} ({rows['_confidence'][row]:.0%})"
        return f"Labelled {names[target[row]]}, predicted {said}"

    found.mistakes = gallery(outcome, highest(rows["_confidence"] * (target != predicted)), caption)
    return found


def of_multilabel(outcome: Outcome) -> Findings:
    outputs, present = outcome.rows["_outputs"], outcome.rows["_present"]
    names = outcome.dataset.classes or list(map(str, range(present.shape[1])))
    precisions = [average_precision(*p) if p[1].any() else None for p in zip(outputs.T, present.T)]
    tallies = label_counts(present, outputs)
    wrongness = np.where(present, -outputs, outputs)

    def caption(row: int) -> str:
        label = wrongness[row].argmax()
        chance = (1 + np.tanh(outputs[row, label] / 2)) / 2
        said = "Labelled" if present[row, label] else "Not labelled"
        return f"{said} {names[label]}, predicted {chance:.0%}"

    return Findings(
        classes=by_class(names, *tallies, precisions=precisions),
        mistakes=gallery(outcome, highest(wrongness.max(axis=1)), caption),
    )


def of_regression(outcome: Outcome) -> Findings:
    actual, estimate = outcome.rows["_amount"], outcome.rows["_estimate"]
    errors = np.abs(estimate - actual) / actual.std(axis=0).clip(1e-12)

    def caption(row: int) -> str:
        column = errors[row].argmax()
        which = f"Target {column} is" if actual.shape[1] > 1 else "Labelled"
        return f"{which} {actual[row, column]:.5g}, predicted {estimate[row, column]:.5g}"

    charts = [pictures.scatter(*pair, k) for k, pair in enumerate(zip(actual.T[:6], estimate.T))]
    return Findings(charts=charts, mistakes=gallery(outcome, highest(errors.max(axis=1)), caption))


def of_segmentation(outcome: Outcome) -> Findings:
    wrong = 1 - outcome.rows["_hits"].sum(axis=1) / outcome.rows["_actual"].sum(axis=1).clip(1)

    def caption(row: int) -> str:
        return f"Labelled, and predicted: {wrong[row]:.0%} of the pixels differ"

    return Findings(mistakes=gallery(outcome, np.argsort(-wrong)[:MISTAKES], caption))


def by_class(
    names: list[str], *tallies: np.ndarray, precisions: list[Any] | None = None
) -> list[dict[str, Any]]:
    """Tabulate each class's hits, samples and predictions, with the lowest recall first."""
    table = [
        {
            "name": name,
            "count": actual,
            "precision": 100 * hits / said if said else None,
            "recall": 100 * hits / actual if actual else None,
            **({"average": precisions[number]} if precisions else {}),
        }
        for number, (name, hits, actual, said) in enumerate(zip(names, *tallies))
        if actual or said
    ]
    table.sort(key=lambda row: np.inf if row["recall"] is None else row["recall"])
    return table[:LISTED_CLASSES]


def highest(values: np.ndarray, count: int = MISTAKES) -> list[int]:
    """Return the indices of the largest values above 0."""
    return [k for k in np.argsort(-values, kind="stable")[:count].tolist() if values[k] > 0]


def gallery(outcome: Outcome, rows: Any, caption: Callable[[int], str]) -> list[dict[str, str]]:
    """Return a picture, a caption and a path for the validation rows with these numbers."""
    dataset, found = outcome.dataset, []
    for row in rows:
        index = int(outcome.rows["_index"][row])
        path = dataset.sources["val"].name(index).removeprefix(f"{outcome.cfg.data.root}/")
        sample = dataset.read("val", index)
        if "_preview" in outcome.rows:
            if outcome.cfg.mode == "train":  # its validation saw the crop, and not the whole image
                (sample,) = dataset.crop_each(Job("val", 0, np.array([index])), [sample])
            preview = outcome.rows["_preview"][row]
            picture = pictures.overlay(sample["image"], sample["mask"], preview)
        else:
            picture = pictures.thumbnail(image_of(sample))
        found.append({"picture": picture, "caption": caption(row), "path": path})
    return found
