import math
import runpy

import pytest

from coral_mcp import locations
from tests.support.reusable import reusable_run, submit_files

GRADER = runpy.run_path(str(locations.bundled("evaluators") / "command" / "grade.py"))


@pytest.mark.parametrize(
    ("output", "pattern", "number"),
    [
        ("step 1\nloss: -2.5e-3\n", None, -0.0025),
        ("took 12ms", None, 12),
        ("cycles: 1,234,567.", None, 1234567),
        ("0.9 by f1 and top-5", None, 0.9),
        ("epoch 3 loss inf", None, math.inf),
        ("more information", None, None),
        ("acc=.5 n=7\nacc=.75 n=8", r"acc=(\S+)", 0.75),
        ("n=8", r"acc=(\S+)", None),
    ],
)
def test_the_number_is_found_as_programs_print_it(output, pattern, number):
    assert GRADER["matching"](output, pattern) == number


def test_a_key_is_found_in_whole_json_or_its_last_line():
    assert GRADER["under_key"]('{\n "test": {"f1": 1}\n}', "test.f1") == 1
    assert GRADER["under_key"]('{"a": 1}\n{"a": 2}\n{"b": 3}\n7\ndone', "a") == 2
    assert GRADER["under_key"]('{"a": true}', "a") is None


@pytest.mark.anyio
async def test_the_score_is_labelled_self_reported_and_failures_show_the_output(tmp_path):
    options = {"build": "cp main.sh built.sh", "command": ["sh", "built.sh"], "metrics": {"size": r"size (\d+)"}}
    async with reusable_run(tmp_path, "command", options, seed={"main.sh": "echo 1"}) as live:
        ann = await live.join("ann")
        good = await submit_files(ann, {"main.sh": r"printf 'size 4, score \033[32m7.5\033[0m'"})
        failed = await submit_files(ann, {"main.sh": "echo 99; echo broken >&2; exit 2"})
        diverged = await submit_files(ann, {"main.sh": "echo epoch 99 loss nan"})
        for gaps in (live.store.settings.get("gaps"), live.store.attempts.get(1).gaps):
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
