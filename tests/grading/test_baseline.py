"""`submission.baseline`, `timed_call` and `restart`."""

import pytest

from tests.support.live import live_run

pytestmark = pytest.mark.anyio

COMPARING = """
from coral_mcp.grader import Score

BUILD = "mkdir -p out/empty; pwd >out/place; seq 200000 >out/big; ln -s big out/link; chmod 500 out/big"
DESCRIBE = "test $(cat out/place) = $(pwd) && cksum out/link && stat -c '%n %a %y' out out/* && cat ~/setting"

def grade(submission):
    metrics = {}
    for name, side in (("seed", submission.baseline), ("candidate", submission)):
        side.run(["sh", "-c", f"{BUILD}; echo on >~/setting"])
        built = side.run(["sh", "-c", DESCRIBE]).stdout
        side.checkpoint()
        value, seconds = side.timed_call("solution:run", 20)
        side.restart()
        same = side.run(["sh", "-c", DESCRIBE]).stdout == built and built.endswith("on\\n")
        metrics[name] = [value, seconds > 0.05, side.read("solution.py").split()[-1], same]
    return Score(1, metrics=metrics)
"""
SOLUTION = "import time\ndef run(x):\n    time.sleep(0.05)\n    return x + {}\n"


async def test_each_side_runs_its_own_files_and_keeps_its_build_through_a_restart(tmp_path, backend_name):
    seed = {"solution.py": SOLUTION.format(1)}
    async with live_run(tmp_path, sandbox=backend_name, grade=COMPARING, seed=seed) as live:
        result = await (await live.join("ann")).submit(SOLUTION.format(2))
    assert result["metrics"] == {"seed": [21, True, "1", True], "candidate": [22, True, "2", True]}
