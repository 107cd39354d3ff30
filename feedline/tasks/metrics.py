"""Scores that need the whole validation set at once. They are scikit-learn's, in percent."""

from functools import partial

import numpy as np

Counts = tuple[np.ndarray, np.ndarray, np.ndarray]  # for each class: hits, actual, predicted


def class_counts(target: np.ndarray, predicted: np.ndarray, classes: int) -> Counts:
    """Count, for each class, the hits, the actual samples and the predictions."""
    count = partial(np.bincount, minlength=classes)
    return count(target[target == predicted]), count(target), count(predicted)


def label_counts(present: np.ndarray, outputs: np.ndarray) -> Counts:
    """Count, for each label, the hits, the actual samples and the predictions."""
    said = outputs > 0
    return (present & said).sum(axis=0), present.sum(axis=0), said.sum(axis=0)


def macro_f1(hits: np.ndarray, actual: np.ndarray, predicted: np.ndarray) -> float:
    """Average F1 over the classes, leaving out any that neither occurs nor is predicted."""
    seen = actual + predicted > 0
    return 100 * float(np.mean(2 * hits[seen] / (actual + predicted)[seen])) if seen.any() else 0.0


def balanced_accuracy(hits: np.ndarray, actual: np.ndarray) -> float:
    return 100 * float(np.mean(hits[actual > 0] / actual[actual > 0]))


def at_each_threshold(scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the true and the false positives, as the threshold falls past each distinct score."""
    _, step = np.unique(-scores, return_inverse=True)
    return np.bincount(step, positive).cumsum(), np.bincount(step, ~positive).cumsum()


def auroc(scores: np.ndarray, positive: np.ndarray) -> float:
    true, false = (np.append(0, counts) for counts in at_each_threshold(scores, positive))
    return 100 * float(np.trapezoid(true / true[-1], false / false[-1]))


def average_precision(scores: np.ndarray, positive: np.ndarray) -> float:
    true, false = at_each_threshold(scores, positive)
    return 100 * float(np.sum(np.diff(true, prepend=0) / true[-1] * true / (true + false)))
