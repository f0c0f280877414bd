import json
import sqlite3
from contextlib import closing

import pytest
import yaml

from coral_mcp import Run
from tests.support.in_process import invoke, invoke_json, validate
from tests.support.reusable import reusable_run, reusable_task, submit_files
from tests.support.runs import write_files


def stored_settings(run):
    with closing(sqlite3.connect(run / "run.db")) as db:
        return json.loads(db.execute("SELECT spec FROM tasks").fetchone()[0])


@pytest.mark.anyio
async def test_the_score_is_labelled_self_reported_and_failures_show_the_output(tmp_path):
    options = {"build": "cp main.sh built.sh", "command": ["sh", "built.sh"], "metrics": {"size": r"size (\d+)"}}
    async with reusable_run(tmp_path, "command", options, seed={"main.sh": "echo 1"}) as live:
        ann = await live.join("ann")
        good = await submit_files(ann, {"main.sh": r"printf 'size 4, score \033[32m7.5\033[0m'"})
        failed = await submit_files(ann, {"main.sh": "echo 99; echo broken >&2; exit 2"})
        diverged = await submit_files(ann, {"main.sh": "echo epoch 99 loss nan"})
        for gaps in (invoke_json("status", live.run.path)["gaps"], live.run.attempt("a1").gaps):
            assert any("self-reported" in gap for gap in gaps)
    assert (good["score"], good["metrics"]) == (7.5, {"size": 4})
    assert (failed["status"], "broken" in failed["feedback"]) == ("crashed", True)
    assert diverged["status"] == "invalid"


@pytest.mark.anyio
async def test_protected_paths_are_graded_as_the_seed_has_them(tmp_path):
    seed = {"bench/run.sh": "ls bench | wc -l | cat - value | paste -sd ''", "value": "1"}
    async with reusable_run(tmp_path, "command", {"command": "sh bench/run.sh"}, seed=seed, protected="bench") as live:
        result = await submit_files(await live.join("ann"), {"bench/run.sh": "echo 99", "bench/new": "", "value": "5"})
    assert result["score"] == 15
    assert "restored bench/run.sh; removed bench/new" in result["feedback"]


@pytest.mark.parametrize("command", [["validate"], ["run", "--agents", "tuner"], ["serve"]])
def test_a_seed_with_several_quantities_is_refused_before_any_agent_starts(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    seed = {"out": "val_bpb: 0.99\ntraining_seconds: 300.1\ndepth: 8\n"}
    task = reusable_task(tmp_path, "command", {"command": "cat out"}, seed=seed, direction="minimize")
    done = invoke(*command, task, "--sandbox", "process", check=False)
    said = done.output
    offers = [yaml.safe_load(line) for line in said.splitlines() if line.strip().startswith("pattern:")]
    assert (done.exit_code, len(offers), "Traceback" in said) == (1, 3, False), said
    assert not list(tmp_path.glob("coral-runs/**/logs/tuner*"))
    if command == ["validate"]:
        reusable_task(tmp_path, "command", {"command": "cat out"} | offers[0], seed=seed, direction="minimize")
        assert validate(task)["score"] == 0.99


@pytest.mark.anyio
async def test_the_seeds_unit_holds_for_attempts_trials_a_regrade_and_the_held_out_grading(tmp_path):
    settings = {"seed": {"out": "time: 950 usec"}, "direction": "minimize", "trial": {}, "final": {"top": 1}}
    async with reusable_run(tmp_path, "command", {"command": "cat out"}, **settings) as live:
        ann = await live.join("ann")
        outputs = ["time: 1.2 msec\ndepth: 8", "time: 1m12.5s", "time: 0.5 ms", "time: 3 MB", "time: 1 us\ntime: nan"]
        results = [await submit_files(ann, {"out": each}) for each in outputs]
        write_files(ann.workspace, {"out": "time: 2 ms"})
        assert (await ann.submit(trial=True))["score"] == 2000
        assert stored_settings(live.run.path)["grader"]["timed"]
    scores = [1200, 72_500_000, 500, None, None]
    assert [each["score"] for each in results] == scores
    assert [each["status"] for each in results[3:]] == ["invalid", "invalid"]

    # The seed's folder has moved on to another unit, and the options are new. The run's unit stays.
    settings["seed"] = {"out": "time: 0.5 ms"}
    reusable_task(tmp_path, "command", {"command": "cat out", "pattern": "time: ([0-9.]+)"}, **settings)
    invoke("regrade", tmp_path / "run")
    invoke("final", tmp_path / "run")
    with Run.open(tmp_path / "run") as run:
        assert [run.attempt(f"a{number}").score for number in range(6)] == [950, *scores]
    assert invoke_json("show", tmp_path / "run", "a3")["final"]["score"] == 500


def test_a_solution_is_validated_in_the_seeds_unit(tmp_path):
    seed = {"out": "950 usec per loop"}
    task = reusable_task(tmp_path, "command", {"command": "cat out"}, seed=seed, direction="minimize", repeats=2)
    solution = write_files(tmp_path / "solution", {"out": "1.2 msec per loop"})
    assert validate(task, "--solution", solution)["score"] == 1200


def test_the_time_keyword_is_read_from_standard_error_and_a_wrong_direction_is_warned_of(tmp_path):
    task = reusable_task(tmp_path, "command", {"command": "time sleep 0.05"}, repeats=2)
    result = invoke_json("validate", task, "--sandbox", "process")
    assert (result["score"] >= 0.05, result["repeats"]) == (True, 2)
    assert "direction: minimize" in result["warnings"][0]


@pytest.mark.anyio
async def test_if_the_seed_has_no_score_the_first_attempt_with_one_fixes_the_unit(tmp_path):
    async with reusable_run(tmp_path, "command", {"command": "cat out"}, direction="minimize") as live:
        ann = await live.join("ann")
        results = [await submit_files(ann, {"out": each}) for each in ("took 2 s\nrows: 9", "took 2 s", "took 500 ms")]
    assert [each["score"] or each["status"] for each in results] == ["invalid", 2, 0.5]
