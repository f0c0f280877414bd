import importlib.util
import shutil

import pytest

from coral_mcp import locations
from tests.support.backends import require
from tests.support.in_process import validate
from tests.support.runs import write_files

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="There is no C compiler.")
PROGRAM = '#include <stdio.h>\nint main(void) {{ int n; scanf("%d", &n); for (int i = 0; i < n; i++) {}; }}\n'


@pytest.mark.parametrize("sandbox", ["bubblewrap", "process"])
def test_the_seed_compiles_and_scores(sandbox):
    require(sandbox)
    attempt = validate("tsp", sandbox=sandbox)
    assert attempt["score"] == pytest.approx(1.3525, abs=0.02), attempt


@pytest.mark.parametrize(
    ("statement", "reason"),
    [('puts("0")', "exactly once"), ('puts("nan")', "something other"), ("return 3", "other than 0"), ("oops", "oops")],
)
def test_a_wrong_program_is_invalid(tmp_path, statement, reason):
    write_files(tmp_path, {"tsp.c": PROGRAM.format(statement)})
    attempt = validate("tsp", "--solution", tmp_path)
    assert attempt["status"] == "invalid"
    assert reason in attempt["feedback"]


def test_the_bound_is_the_spanning_tree_and_held_out_maps_differ():
    spec = importlib.util.spec_from_file_location("tsp", locations.bundled("evaluators") / "tsp" / "grade.py")
    grader = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(grader)
    assert grader.spanning_tree([(0, 0), (3, 4), (3, 0), (0, 4), (3, 14)]) == 20
    assert grader.draw("even_200", held_out=False) != grader.draw("even_200", held_out=True)
