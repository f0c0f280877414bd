"""After hidden input, nothing that the agent reads depends on how its code chose to fail."""

import json

import pytest

from tests.support.foreign import openevolve_task
from tests.support.live import live_run
from tests.support.reusable import reusable_run

pytestmark = pytest.mark.anyio

FAILURES = [
    "raise KeyError(x)",
    "pass\n\n\n\n\n    raise ValueError(x)",
    "import helper_12345",
    "raise MemoryError",
    "raise OSError(27, 'too large')",
    "os._exit(57)",
    "os._exit(137)",
    "os.abort()",
    "return 'x' * 2_000_000",
    "print('x' * 2_000_000)",
    "[os.write(n, bytes(100)) for n in (4, 5)]",
]


def told(result):
    return json.dumps([result[key] for key in ("status", "score", "feedback", "metrics")])


async def test_every_failure_reads_the_same_and_the_operator_sees_its_cause(tmp_path):
    grade = "def grade(submission):\n    return submission.call('solution:run', 57)\n"
    seed, limits = {"solution.py": "def run(x): return 1"}, {"output": "1MB", "result": "1MB"}
    async with live_run(tmp_path, grade=grade, seed=seed, limits=limits) as live:
        ann = await live.join("ann")
        results = [await ann.submit(f"import os\ndef run(x):\n    {body}\n") for body in FAILURES]
        logs = [live.shown(f"a{number}")["log"] for number in (2, 6, 9)]
    assert len(set(map(told, results))) == 1
    assert results[0]["status"] == "crashed"
    assert ("line 8" in logs[0], "code 57" in logs[1], "limits.result" in logs[2]) == (True, True, True)


async def test_the_cases_grader_does_not_say_how_hidden_cases_failed(tmp_path):
    cases = json.dumps([{"input": number, "expected": -1} for number in range(4)])
    options, seed = {"function": "solution:run", "cases": "cases.json"}, {"solution.py": "def run(x): return -1"}
    async with reusable_run(tmp_path, "cases", options, seed=seed, hidden={"cases.json": cases}) as live:
        ann = await live.join("ann")
        results = [await ann.submit(f"def run(x):\n    assert x >= {count}\n", parent="a0") for count in (0, 1, 3)]
        unloadable = await ann.submit("import nothing_here")
    assert len(set(map(told, results))) == 1
    assert "No module named 'nothing_here'" in unloadable["feedback"]


async def test_another_systems_grader_passes_on_no_line_exit_code_or_module(tmp_path):
    async with live_run(tmp_path, task=openevolve_task(tmp_path / "task")) as live:
        ann = await live.join("ann")

        async def submit(source):
            return await ann.submit(files=[{"path": "initial_program.py", "content": source}])

        bodies = ["raise KeyError(57)", "import helper_57", "os._exit(57)"]
        results = [await submit(f"import os\ndef run():\n    {body}\n") for body in bodies]
        unloadable = await submit("import nothing_here")
        assert "--with helper_57" in live.shown("a2")["log"]
    assert len(set(map(told, results))) == 1
    assert "--with nothing_here" in unloadable["feedback"]
