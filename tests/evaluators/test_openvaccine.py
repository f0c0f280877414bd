import json
import math
import random
import runpy
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

from coral_mcp import CoralError, Run
from coral_mcp.grader import Invalid
from tests.support.in_process import invoke, invoke_json
from tests.support.live import live_run

GRADER = Path(__file__).parents[2] / "evaluators" / "openvaccine"
PREPARE = SimpleNamespace(**runpy.run_path(str(GRADER / "prepare.py")))
ROWS = [
    {"seq_length": 4, "seq_scored": 3, "reactivity": [1, 1, 1], "deg_Mg_pH10": [0, 0, 0], "deg_Mg_50C": [0, 0, 0]},
    {"seq_length": 2, "seq_scored": 1, "reactivity": [1], "deg_Mg_pH10": [4], "deg_Mg_50C": [0]},
]


@pytest.fixture
def score(monkeypatch):
    monkeypatch.syspath_prepend(GRADER)
    yield runpy.run_path(str(GRADER / "grade.py"))["score"]
    del sys.modules["prepare"]


def write_zip(file, rows):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("rows", json.dumps({key: dict(enumerate(row[key] for row in rows)) for key in rows[0]}))


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    """Labels that depend only on the letter at their position. Of the long sequences, every other one passes."""
    source, rows = random.Random(0), []
    for number in range(60):
        length, scored = (107, 68) if number < 40 else (130, 91)
        sequence = "".join(source.choices("ACGU", k=length))
        row = {"id": f"id{number}", "sequence": sequence, "structure": "." * length}
        row |= {"predicted_loop_type": "E" * length, "seq_length": length, "seq_scored": scored}
        for slope, name in enumerate(PREPARE.TARGETS + PREPARE.UNSCORED, 1):
            row[name] = [slope * "ACGU".index(letter) for letter in sequence[:scored]]
        rows.append(row)
    (folder := tmp_path / "my data").mkdir()
    padded = [row | {name: row[name] + [None] * 39 for name in PREPARE.TARGETS + PREPARE.UNSCORED} for row in rows]
    write_zip(folder / PREPARE.LABELS, padded)
    write_zip(folder / PREPARE.FILTERED, rows[40::2])
    monkeypatch.setenv("CORAL_MCP_DATASETS", str(folder))
    return SimpleNamespace(folder=folder, rows=rows, kept=rows[:40] + rows[40::2])


def test_the_score_pools_scored_positions_and_then_averages_the_targets(score):
    result = score(ROWS, [[[0, 0, 0]] * 3 + [[9, 9, 9]], np.zeros((1, 3), np.float32)])
    assert (result.value, result.metrics) == (1, {"reactivity": 1, "deg_Mg_pH10": 2, "deg_Mg_50C": 0})


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e200, 10**400, True, "1", None, [0], 1j])
def test_what_is_no_finite_number_is_invalid_even_where_it_is_not_scored(score, value):
    with pytest.raises(Invalid, match="A prediction holds NaN"):
        score(ROWS, [np.zeros((3, 3)), [[0, 0, 0], [0, value, 0]]])


@pytest.mark.parametrize(
    "answer",
    [None, 0.0, [], np.zeros((2, 2, 3)), np.zeros((2, 3)), [np.zeros((3, 5))] * 2, [np.full((3, 3), np.nan)] * 2],
)
def test_a_wrong_shape_or_an_array_of_nan_is_invalid(score, answer):
    with pytest.raises(Invalid):
        score(ROWS, answer)


@pytest.mark.parametrize("fault", ["no zip", "a NaN label", "too few"])
def test_unusable_data_is_refused_and_leaves_no_run(made_up, tmp_path, fault):
    made_up.rows[0]["reactivity"][0] = math.nan
    write_zip(made_up.folder / PREPARE.LABELS, made_up.rows[1:2] if fault == "too few" else made_up.rows)
    if fault == "no zip":
        (made_up.folder / PREPARE.LABELS).write_text("<html>")
    with pytest.raises(CoralError, match=r"(no zip|'id0'|too few).*CORAL_MCP_DATASETS"):
        Run.create("openvaccine", run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.anyio
async def test_the_seed_learns_and_each_split_stays_in_its_place(made_up, tmp_path):
    splits = {name: [] for name in ("train", "test", "final")}
    for row in made_up.kept:
        splits[PREPARE.split_of(row["sequence"])].append(row)
    zeros = f"""
        import numpy, os
        def predict(sequences):
            assert all(tuple(row) == {PREPARE.INPUTS} for row in sequences)
            assert os.listdir(os.environ["CORAL_DATA_TRAIN"]) == ["train.jsonl"]
            return [numpy.zeros((row["seq_scored"], 3)) for row in sequences]
    """
    async with live_run(tmp_path, task="openvaccine") as live:
        shutil.rmtree(made_up.folder)  # The run has its own copy.
        ann = await live.join("ann")
        attempt = await ann.submit(zeros)
        assert 0 < (await ann.data("read_attempt", attempt="a0"))["score"] < 0.1
        train = anyio.Path(tmp_path / "run/tasks/openvaccine/data/train/train.jsonl")
        assert str(train.parent) in await ann.text("read_task")
    invoke("final", tmp_path / "run")
    found = {"test": attempt["score"], "final": invoke_json("show", tmp_path / "run", "a1")["final"]["score"]}
    assert [json.loads(line) for line in (await train.read_text()).splitlines()] == splits["train"]
    for name, value in found.items():
        middle = np.concatenate([row["deg_Mg_pH10"] for row in splits[name]])
        assert value == pytest.approx(np.sqrt(np.mean(middle**2)))
