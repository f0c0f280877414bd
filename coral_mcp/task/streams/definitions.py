"""Problems with a hidden answer or hidden cases.

`define_answer` and `define_cases` check one, and return the JSON that a run stores. When the problem's turn comes,
`task_of` makes a task from that JSON.
"""

import json
import keyword
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from coral_mcp import locations, text
from coral_mcp.guest.kit.answers import ACCEPTED_FILE, ANSWER_FILE, ANSWER_GRADER, MAX_HIDDEN_ANSWER, canonical
from coral_mcp.guest.kit.cases import case_of
from coral_mcp.guest.kit.files import heading
from coral_mcp.task.direction import Direction
from coral_mcp.task.graders import CasesOptions
from coral_mcp.task.quantities import seconds
from coral_mcp.task.spec import GraderSpec, TaskSpec
from coral_mcp.task.streams.entries import Keys, missing_key_error, text_of, value_of
from coral_mcp.task.task import Task

MAX_STATEMENT = 20_000
MAX_ACCEPTED = 100
MAX_CASES = 1000
MAX_DEPTH = 20
MAX_TIMEOUT = 3600
MAX_EXAMPLES = 3
_CASES_FILE = "cases.json"
_COMPARISONS = ("exact", "tokens", "float")
_MISREAD_LATEX = re.compile(r"[\b\f][a-z]|\t(?:imes|ext\{|heta|frac)|\right[^a-z]")
"""A LaTeX command typed with one backslash, which JSON reads as a control character."""


@dataclass(frozen=True)
class AnswerProblem:
    statement: str
    accepted: list[str]


@dataclass(frozen=True)
class CasesProblem:
    statement: str
    cases: list[dict[str, Any]]
    """As the grader `cases` reads them."""
    function: str
    """Empty for a program that reads standard input."""
    starter: str
    compare: str
    timeout: float


def statement_of(keys: Keys) -> str:
    return _check_backslashes(text_of(keys, "problem", MAX_STATEMENT)).strip()


def define_answer(keys: Keys, statement: str) -> str:
    written = value_of(keys, "answer")
    listed = written if isinstance(written, list) else [written]
    if not 0 < len(listed) <= MAX_ACCEPTED:
        raise ValueError(f"a list of accepted answers must hold 1 to {MAX_ACCEPTED}. Correct 'answer'.")
    return json.dumps(asdict(AnswerProblem(statement, [_answer(each) for each in listed])))


def define_cases(keys: Keys, statement: str) -> str:
    written = value_of(keys, "cases")
    if not (isinstance(written, list) and written and all(isinstance(each, dict) for each in written)):
        raise ValueError("""'cases' must be a list of cases. Write [{"input": ..., "expected": ...}].""")
    if len(written) > MAX_CASES:
        raise ValueError(f"there are more cases than the limit of {MAX_CASES:,}. Keep fewer.")
    listed = [{heading(key): value for key, value in each.items()} for each in written]
    function = _function(keys) or ("solve" if any("args" in each for each in listed) else "")
    cases = [_case(f"case {number}", each, bool(function)) for number, each in enumerate(listed, 1)]
    if all(each["public"] for each in cases):
        raise ValueError("every case is public, so a solution could just list them. Add a hidden one.")
    compare = text_of(keys, "compare", 100).strip().lower() or ("exact" if function else "tokens")
    if compare not in _COMPARISONS:
        raise ValueError(f"'compare' cannot be '{compare}'. {text.did_you_mean(compare, _COMPARISONS)}")
    starter = text_of(keys, "starter", MAX_STATEMENT)
    return json.dumps(asdict(CasesProblem(statement, cases, function, starter, compare, _timeout(keys))))


def _answer(written: object) -> str:
    if not isinstance(written, str | int | float) or (isinstance(written, float) and not math.isfinite(written)):
        raise ValueError("an answer must be text or a finite number. Put it in double quotes.")
    answer = _check_backslashes(text.storable(str(written)))
    if len(answer) > MAX_HIDDEN_ANSWER or "\n#### " in answer:
        advice = f"Keep its result, within {MAX_HIDDEN_ANSWER:,} characters."
        raise ValueError(f"'answer' looks like a worked solution. {advice}")
    if not canonical(answer):
        raise ValueError("'answer' is empty. Fill it in, or remove the line.")
    return answer


def _check_backslashes(written: str) -> str:
    if found := _MISREAD_LATEX.search(written):
        raise ValueError(f"JSON reads {json.dumps(found[0])} as a control character. Write each backslash twice.")
    return written


def _function(keys: Keys) -> str:
    name = text_of(keys, "function", 200).strip().removeprefix("solution:")
    if name and (not name.isidentifier() or keyword.iskeyword(name)):
        raise ValueError(f"'{name}' cannot name a Python function. Write the name alone, such as solve.")
    return name


def _case(where: str, keys: dict[str, Any], for_function: bool) -> dict[str, Any]:
    if "expected" not in keys:
        if "output" not in keys:
            raise ValueError(f"{where}: {missing_key_error(keys, 'expected')}")
        keys = keys | {"expected": keys["output"]}
    if not for_function and isinstance(keys.get("input"), list | dict):
        raise ValueError(f"{where}: a program's 'input' is text. To call a function instead, add 'function'.")
    _check_json(where, [keys.get(key) for key in ("input", "args", "expected")], 0)
    case = case_of(where, keys | {"name": where}, for_function, is_json=True)
    given = {"args": case.args} if for_function else {"input": case.args[0]}
    return {"name": case.name, **given, "expected": case.expected, "public": case.public}


def _check_json(where: str, value: object, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{where} holds NaN or infinity, which JSON does not allow. Remove the case.")
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _check_json(where, each, depth + 1)


def _timeout(keys: Keys) -> float:
    try:
        timeout = seconds(keys.get("timeout", 60))
    except ValueError as error:
        raise ValueError(f"timeout: {error}.") from None
    if not 0 < timeout <= MAX_TIMEOUT:
        raise ValueError(f"'timeout' must be above 0 and at most {MAX_TIMEOUT} seconds. Correct it.")
    return timeout


def task_of(name: str, kind: str, definition: str, file: Path, scratch: Path) -> Task:
    """Write a seed and a grader's folder into the empty folder `scratch`. `file` is the stream's."""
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
    return Task(spec, file, seed, folders)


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
    return f"{problem.statement}\n\n{_instructions(problem)}", grader


def _instructions(problem: CasesProblem) -> str:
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
