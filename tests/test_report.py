"""report.html and confusion.csv."""

import shlex
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from photos import make_folder
from running import assert_same_weights, command, rows, run, summary
from test_table import flat, write  # noqa: F401

sklearn = pytest.importorskip("sklearn.metrics")


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(Path(folder, "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts += [text.strip()] * bool(text.strip())

    def after(self, text, count):
        return self.texts[len(self.texts) - self.texts[::-1].index(text) :][:count]


def test_a_report_of_two_ranks_agrees_with_the_predictions_and_names_stay_text(tiny):
    classes = ["<script>a", "=b&c", "猫 $x$"]
    make_folder(Path("data"), 12, 20, classes)
    command(*tiny, "data.root=data", "epochs=5", "nproc=2", "report=true", "run_dir=run")
    page = Page("run")
    assert "script" not in page.tags and all(url.startswith("data:image/") for url in page.links)

    scored = run(
        *tiny, "data.root=data", "mode=eval", "weights=run/last.pt", "report=true", run_dir="out"
    )
    found = rows(scored)
    target, predicted = ([row[key].lstrip("'") for row in found] for key in ("target", "predicted"))
    for folder in "run", scored:
        matrix = [list(row.values()) for row in rows(folder, "confusion.csv")]
        assert [row[0] for row in matrix] == ["<script>a", "'=b&c", "猫 $x$"]
        assert (
            np.array(matrix)[:, 1:].astype(int).tolist()
            == sklearn.confusion_matrix(target, predicted).tolist()
        )
        wrong = sorted(
            (row for row in found if row["target"] != row["predicted"]),
            key=lambda row: -float(row["confidence"]),
        )
        assert [text for text in Page(folder).texts if text.startswith("val/")] == [
            row["file"] for row in wrong
        ]
    for name, recall in zip(classes, sklearn.recall_score(target, predicted, average=None)):
        assert page.after(name, 3)[2] == f"{100 * recall:.1f}"
    assert f"Training {100 * summary('run')['of_ceiling']:.0f} %" in page.texts

    _, _, *keys = shlex.split(page.texts[-1])
    assert_same_weights("run", run(*keys, "nproc=1", run_dir="again"), 1e-5)


def test_many_classes_get_their_most_confused_pairs(tiny):
    make_folder(Path("data"), 30, 60, [f"c{k:02}" for k in range(30)])
    page = Page(run(*tiny, "data.root=data", "max_steps=1", "report=true"))
    matrix = {row.pop("true \\ predicted"): row for row in rows("run", "confusion.csv")}
    true, predicted, count = page.after("confusion.csv has all the counts.", 6)[3:]
    mistakes = [int(n) for a, row in matrix.items() for b, n in row.items() if a != b]
    assert int(count) == int(matrix[true][predicted]) == max(mistakes)


@pytest.mark.parametrize(
    ("task", "expected"),
    [("multilabel", "Average precision"), ("regression", "Predictions against targets")],
)
def test_other_tasks_get_their_own_pictures(task, expected, flat, tiny):  # noqa: F811
    keys = write(
        [["file", "a", "b"], *([line[0], k % 2, k % 3 // 2] for k, line in enumerate(flat))]
    )
    page = Page(run(*tiny, *keys, f"task={task}", "report=true"))
    assert expected in page.texts and "Confusion matrix" not in page.texts and "figure" in page.tags


def test_a_report_that_cannot_be_written_costs_no_result(tiny, capsys, monkeypatch):
    full_disk = Mock(side_effect=OSError("No space left on device"))
    monkeypatch.setattr("feedline.report.page.write_atomically", full_disk)
    assert summary(run(*tiny, "report=true"))["steps"] == 8
    assert "There is no report, but the results are whole" in capsys.readouterr().out
