import math

import pytest

from coral_mcp.guest.kit.metrics import METRICS

CLASSES = (list("aabbc"), list("abbba"))
NUMBERS = ([1, 2, 6], [2, 2, 3])
WORKED_OUT = {
    "accuracy": (*CLASSES, 3 / 5),
    "macro_f1": (*CLASSES, (2 / 4 + 4 / 5 + 0) / 3),
    "f1": ([True, True, True, False], [True, False, False, True], 2 / 5),
    "auc": ([False, False, True, True], [0.1, 0.4, 0.4, 0.8], 3.5 / 4),
    "log_loss": ([True, False, True], [0.5, 0.75, 0], (math.log(8) + 15 * math.log(10)) / 3),
    "mse": (*NUMBERS, 10 / 3),
    "rmse": (*NUMBERS, math.sqrt(10 / 3)),
    "mae": (*NUMBERS, 4 / 3),
    "r2": (*NUMBERS, 1 - 10 / 14),
}


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_gives_the_worked_out_value_and_favours_the_truth(name):
    metric, (labels, predictions, value) = METRICS[name], WORKED_OUT[name]
    assert metric.compute(labels, predictions) == pytest.approx(value)
    assert (metric.compute(labels, labels) > value) == metric.higher_is_better
