"""Makes the task for a problem with a hidden answer or hidden cases."""

import json
from pathlib import Path
from typing import Any

from coral_mcp import locations, text
from coral_mcp.guest.kit.answers import ACCEPTED_FILE, ANSWER_FILE, ANSWER_GRADER
from coral_mcp.task.direction import Direction
from coral_mcp.task.grader_options import CasesOptions
from coral_mcp.task.spec import GraderSpec, TaskSpec
from coral_mcp.task.streams.definitions import AnswerProblem, CasesProblem
from coral_mcp.task.task import TaskSource

MAX_EXAMPLES = 3
_CASES_FILE = "cases.json"


def task_of(name: str, kind: str, definition: str, file: Path, scratch: Path) -> TaskSource:
    """Writes a seed and a grader's folder into the empty folder `scratch`. `file` is the stream's."""
    seed, hidden = scratch.resolve() / "seed", scratch.resolve() / "grader"
    seed.mkdir()
    hidden.mkdir()
    folders: tuple[Path, ...] = (hidden,)
    if kind == "answer":
        description, grader = _for_answer(AnswerProblem(**json.loads(definition)), seed, hidden)
    else:
        description, grader = _for_cases(CasesProblem(**json.loads(definition)), seed, hidden)
        folders += (locations.bundled("evaluators") / "cases",)
    spec = TaskSpec(name=name, description=description, direction=Direction.MAXIMIZE, grader=grader)
    return TaskSource(spec, file, seed, folders)


def _for_answer(problem: AnswerProblem, seed: Path, hidden: Path) -> tuple[str, GraderSpec]:
    (seed / ANSWER_FILE).touch()
    (hidden / ACCEPTED_FILE).write_text(json.dumps(problem.accepted), encoding="utf-8")
    return problem.statement, GraderSpec(use=ANSWER_GRADER)


def _for_cases(problem: CasesProblem, seed: Path, hidden: Path) -> tuple[str, GraderSpec]:
    stub = f"def {problem.function}(*args):\n    raise NotImplementedError\n" if problem.function else ""
    (seed / "solution.py").write_text(problem.starter or stub, encoding="utf-8")
    (hidden / _CASES_FILE).write_text(json.dumps(problem.cases), encoding="utf-8")
    how = {"function": f"solution:{problem.function}"} if problem.function else {"command": ["python", "solution.py"]}
    options = CasesOptions.model_validate({"cases": _CASES_FILE, "compare": problem.compare, **how})
    grader = GraderSpec(use="cases", options=options.model_dump(mode="json"), timeout=problem.timeout)
    return f"{problem.statement}\n\n{_how_it_is_called(problem)}", grader


def _how_it_is_called(problem: CasesProblem) -> str:
    if problem.function:
        call = f"Write the function `{problem.function}` in `solution.py`. It is called with each case's arguments."
    else:
        call = "Write `solution.py`, a Python program that reads a case from standard input and prints its answer."
    rule = f"The score is the share of cases passed. Together they may take {text.duration(problem.timeout)}."
    examples = [_example(problem.function, case) for case in problem.cases if case["public"]][:MAX_EXAMPLES]
    return "\n".join([f"{call} {rule}", *(["", "Examples:", *examples] if examples else [])])


def _example(function: str, case: dict[str, Any]) -> str:
    if function:
        line = f"{function}({', '.join(map(repr, case['args']))}) returns {case['expected']!r}"
    else:
        line = f"the input {case['input']!r} gives {case['expected']!r}"
    return f"- {text.cut(line, 1000)}"
