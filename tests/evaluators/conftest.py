import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def grader_of():
    """`grader_of(task)(answer)` grades what `solution:run` would have returned."""

    def load(task):
        grade = runpy.run_path(str(ROOT / "evaluators" / task / "grade.py"))["grade"]
        return lambda answer: grade(SimpleNamespace(call={"solution:run": answer}.__getitem__))

    return load


@pytest.fixture(scope="session")
def seed_of():
    """`seed_of(task)(**constants)` runs the seed with other values for its constants."""

    def load(task):
        code = compile((ROOT / "tasks" / task / "seed" / "solution.py").read_text(), "solution.py", "exec")

        def run(**constants):
            namespace = {}
            exec(code, namespace)
            assert constants.keys() <= namespace.keys()
            namespace.update(constants)
            return namespace["run"]()

        return run

    return load
