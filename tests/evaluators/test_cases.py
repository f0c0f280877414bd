import json
import math
import runpy
from datetime import date
from decimal import Decimal

import pytest

from coral_mcp import load_task, locations
from tests.support.reusable import all_it_can_read, reusable_run, submit_files

same = runpy.run_path(str(locations.bundled("evaluators") / "cases" / "grade.py"))["same"]
CASES = {
    "cases/a.in": "70001\n",
    "cases/a.out": "140002\n",
    "cases/public/z.in": "21\n",
    "cases/public/z.out": "42\n",
}


@pytest.mark.parametrize(
    ("compare", "answer", "expected", "passes"),
    [
        ("tokens", "1  2\r\n", "1\n2", True),
        ("tokens", "1 2 3", "1 2", False),
        ("tokens", "1.0", "1", False),
        ("exact", "a b\r\n", "a b", True),
        ("exact", "a  b", "a b", False),
        ("float", "x 1.0000001", "x 1", True),
        ("float", "1.01", "1", False),
        ("float", "nan", "1", False),
        ("float", [math.nan], [1.0], False),
        ("float", 10**400, 1.0, False),
        ("float", {"a": [0.1 + 0.2]}, {"a": [0.3]}, True),
        ("tokens", True, 1, False),
        ("tokens", [], [1], False),
        ("exact", {"on": date(2020, 1, 2)}, {"on": "2020-01-02"}, True),
        ("exact", [Decimal("0.10"), Decimal("0.10")], ["0.10", 0.1], True),
        ("exact", {1, (2, "b"), 3}, [3, [2, "b"], 1], True),
        ("exact", {1, 2}, [2, 3], False),
    ],
)
def test_answers_are_compared_as_the_task_says(compare, answer, expected, passes):
    assert same(answer, expected, {"compare": compare, "tolerance": 1e-6, "function": None}) is passes


@pytest.mark.anyio
async def test_a_command_sees_build_errors_and_public_cases_but_no_hidden_one(tmp_path):
    options = {"build": "sh -n main.sh", "command": "sh main.sh", "case_timeout": "1s"}
    seed = {"main.sh": "read n; echo $((n * 2))"}
    async with reusable_run(tmp_path, "cases", options, seed=seed, hidden=CASES) as live:
        ann = await live.join("ann")
        assert live.run.attempt("a0").score == 1
        unbuilt = await submit_files(ann, {"main.sh": "if then"})
        telling = await submit_files(ann, {"main.sh": "cat >> kept; cat kept; cat kept >&2; exit 1"})
        slow = await submit_files(ann, {"main.sh": "read n; [ $n = 21 ] || sleep 60; echo 42"})
        seen = await all_it_can_read(ann, telling)
    assert (unbuilt["status"], "yntax error" in unbuilt["feedback"]) == ("crashed", True)
    assert (telling["score"], 'Expected: "42' in telling["feedback"]) == (0, True)
    assert "70001" not in seen
    assert "140002" not in seen
    assert (slow["score"], "Passed 0 of 1 hidden cases." in slow["feedback"]) == (0.5, True)


@pytest.mark.anyio
async def test_a_function_is_timed_only_if_every_case_passes(tmp_path):
    cases = [{"args": ["s3cret", "!"], "expected": "s3cret!"}, {"args": ["a", "b"], "expected": "ab", "public": True}]
    options = {"function": "solution:join", "cases": "cases.json", "score": "time"}
    seed = {"solution.py": "import time\ndef join(a, b):\n    time.sleep(0.05)\n    return a + b"}
    hidden = {"cases.json": json.dumps(cases)}
    async with reusable_run(tmp_path, "cases", options, seed=seed, hidden=hidden, direction="min") as live:
        ann = await live.join("ann")
        assert load_task(live.task).spec.grader.timed
        assert live.run.attempt("a0").score >= 0.1
        result = await ann.submit("def join(a, b):\n    print(a)\n    raise KeyError('at ' + a)")
        assert "s3cret" not in await all_it_can_read(ann, result)
    assert (result["status"], "KeyError: 'at a'" in result["feedback"]) == ("invalid", True)
