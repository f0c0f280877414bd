"""Ridge regression on what lies in a window around each position.

`python solution.py` scores it on a part of the training data that it was not fitted to.
"""

import json
import os
from pathlib import Path

import numpy as np

WINDOW = 5  # positions on each side
PENALTY = 10.0
TARGETS = ("reactivity", "deg_Mg_pH10", "deg_Mg_50C")
ALPHABETS = {"sequence": "ACGU", "structure": "(.)", "predicted_loop_type": "SMIBHEX"}


def predict(sequences):
    weights = fit(training_rows())
    return [features(row) @ weights for row in sequences]


def training_rows():
    with Path(os.environ["CORAL_DATA_TRAIN"], "train.jsonl").open() as lines:
        return [json.loads(line) for line in lines]


def features(row):
    """For each scored position: the one-hot letters of its window, and a constant."""
    reach, scored = max(WINDOW, 0), row["seq_scored"]
    letters = np.hstack([np.array(list(row[key]))[:, None] == list(each) for key, each in ALPHABETS.items()])
    padded = np.pad(letters, ((reach, reach), (0, 0)))
    return np.hstack([*(padded[start : start + scored] for start in range(2 * reach + 1)), np.ones((scored, 1))])


def labels(row):
    return np.array([row[target] for target in TARGETS]).T


def fit(rows):
    x, y = np.vstack([features(row) for row in rows]), np.vstack([labels(row) for row in rows])
    return np.linalg.solve(x.T @ x + max(PENALTY, 1e-6) * np.eye(x.shape[1]), x.T @ y)


def check():
    rows = training_rows()
    weights = fit([row for number, row in enumerate(rows) if number % 5])
    errors = np.vstack([features(row) @ weights - labels(row) for row in rows[::5]])
    print(f"Mean RMSE on a fifth of the training data: {np.sqrt((errors**2).mean(axis=0)).mean():.6f}")


if __name__ == "__main__":
    check()
