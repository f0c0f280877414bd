"""Standard metrics. Each takes the labels and the predictions, in the same order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any, Literal

Values = Sequence[Any]
_CLIP = 1e-15


@dataclass(frozen=True)
class Metric:
    compute: Callable[[Values, Values], float]
    higher_is_better: bool
    takes: Literal["class", "number", "probability"]
    """What a prediction is."""
    binary: bool = False
    """If true, `compute` gets each class as a boolean: whether it is the positive one."""


def accuracy(labels: Values, predictions: Values) -> float:
    return fmean(label == guess for label, guess in _pairs(labels, predictions))


def f1(labels: Values, predictions: Values) -> float:
    return _f1_by_class(labels, predictions).get(True, 0.0)


def macro_f1(labels: Values, predictions: Values) -> float:
    return fmean(_f1_by_class(labels, predictions).values())


def auc(labels: Values, predictions: Values) -> float:
    """The chance that a positive ranks above a negative. A tie counts half."""
    wins, negatives = 0.0, 0
    for _, tied in groupby(sorted(_pairs(predictions, labels)), key=lambda pair: pair[0]):
        counts = Counter(label for _, label in tied)
        wins += counts[True] * (negatives + counts[False] / 2)
        negatives += counts[False]
    return wins / (negatives * (len(labels) - negatives))


def log_loss(labels: Values, predictions: Values) -> float:
    chances = (chance if label else 1 - chance for label, chance in _pairs(labels, predictions))
    return -fmean(math.log(min(max(chance, _CLIP), 1 - _CLIP)) for chance in chances)


def mse(labels: Values, predictions: Values) -> float:
    return fmean((label - guess) ** 2 for label, guess in _pairs(labels, predictions))


def rmse(labels: Values, predictions: Values) -> float:
    return math.sqrt(mse(labels, predictions))


def mae(labels: Values, predictions: Values) -> float:
    return fmean(abs(label - guess) for label, guess in _pairs(labels, predictions))


def r2(labels: Values, predictions: Values) -> float:
    return 1 - mse(labels, predictions) / mse(labels, [fmean(labels)] * len(labels))


def _f1_by_class(labels: Values, predictions: Values) -> dict[Any, float]:
    hits = Counter(label for label, guess in _pairs(labels, predictions) if label == guess)
    return {name: 2 * hits[name] / count for name, count in Counter([*labels, *predictions]).items()}


def _pairs(first: Values, second: Values) -> list[tuple[Any, Any]]:
    return [(each, second[index]) for index, each in enumerate(first)]


METRICS = {
    "accuracy": Metric(accuracy, True, "class"),
    "f1": Metric(f1, True, "class", binary=True),
    "macro_f1": Metric(macro_f1, True, "class"),
    "auc": Metric(auc, True, "number", binary=True),
    "log_loss": Metric(log_loss, False, "probability", binary=True),
    "rmse": Metric(rmse, False, "number"),
    "mse": Metric(mse, False, "number"),
    "mae": Metric(mae, False, "number"),
    "r2": Metric(r2, True, "number"),
}
