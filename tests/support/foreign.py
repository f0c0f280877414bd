"""Small tasks in other systems' formats. In each, the score is what the program's `run()` returns."""

from tests.support.runs import solution, write_files

CORAL_YAML = """\
task: {name: toy, description: Return a large number., tips: Think big.}
grader:
  timeout: 30
  args: {n: 1}
"""
CORAL_GRADER = """\
from coral.grader import TaskGrader

class Grader(TaskGrader):
    def evaluate(self):
        script = "import json, program; print('noise'); print(json.dumps({'value': program.run()}))"
        try:
            value = self.run_script_json(script)["value"]
        except RuntimeError as error:
            return self.fail(str(error))
        if value is None:
            return self.fail("Nothing came back.")
        (self.eval_logs_dir / "log.txt").write_text("for the agent")
        bonus = 100 if self.tune else 0
        return self.score(value * self.args["n"] + bonus, "Fine.", metadata={"answer": len(self.read_eval("answer"))})
"""
EVALUATOR = """\
import runpy
from openevolve.evaluation_result import EvaluationResult

def evaluate(path):
    print("the grader's own secret")
    value = runpy.run_path(path)["run"]()
    return value if isinstance(value, dict) else EvaluationResult({"combined_score": value + 0}, {"hint": b"more"})
"""
SHINKA_SCRIPT = """\
import argparse
from shinka.core import run_shinka_eval

def summary(results):
    rest = {"public": {"runs": 2}, "private": {"held_out": 7731}, "text_feedback": "Hi"}
    return {"combined_score": sum(results) / 2, **rest}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--program_path")
    parser.add_argument("--results_dir")
    given = parser.parse_args()
    run_shinka_eval(
        given.program_path, given.results_dir, "run", 2, lambda index: {}, summary, lambda n: (n < 10, "Too large.")
    )
"""


def coral_task(folder, files=None):
    own = {"task.yaml": CORAL_YAML, "eval/grader.py": CORAL_GRADER, "eval/answer": "42", "seed/program.py": solution(1)}
    return write_files(folder, own | (files or {}))


def packaged_coral_task(folder, files=None):
    own = {
        "task.yaml": CORAL_YAML + "  entrypoint: toy.grader:Grader\n  setup: [uv pip install -e ./grader]\n",
        "grader/pyproject.toml": '[project]\ndependencies = ["coral"]\n',
        "grader/src/toy/grader.py": CORAL_GRADER,
        "eval/answer": "42",
        "seed/program.py": solution(1),
    }
    return write_files(folder, own | (files or {}))


def openevolve_task(folder, files=None):
    return write_files(folder, {"initial_program.py": solution(1), "evaluator.py": EVALUATOR} | (files or {}))


def shinka_task(folder, files=None):
    return write_files(folder, {"initial.py": solution(1), "evaluate.py": SHINKA_SCRIPT} | (files or {}))
