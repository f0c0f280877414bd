"""Gives the candidate each case's input, and compares its answer here, where the expected ones are."""

from __future__ import annotations

import json
import math
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from coral_mcp.grader import CandidateError, Invalid, Score
from coral_mcp.guest.kit import commands
from coral_mcp.guest.kit.cases import Case, read_cases
from coral_mcp.guest.kit.files import plain_number

SHOWN_FAILURES = 3
SLACK_SECONDS = 2
"""A candidate can disable the timer in its sandbox, so the time measured outside counts too, with this allowance."""


@dataclass(frozen=True)
class CaseResult:
    case: Case
    fault: str | None
    detail: str
    seconds: float


def grade(submission):
    options = submission.options
    cases = read_cases(Path(options["cases"]), for_function=bool(options["function"]), decimal=options["decimal"])
    run_case = call_function if options["function"] else run_command
    commands.build(submission)
    # Public cases go first. Afterwards, a candidate could answer one with a hidden input that it had kept.
    with submission.public():
        public = [run_case(submission, case) for case in cases if case.public]
    hidden = [run_case(submission, case) for case in cases if not case.public]
    results = public + hidden
    failed = [result for result in results if result.fault]
    feedback = report(public, hidden, called=bool(options["function"]))
    metrics = {"passed": len(results) - len(failed), "cases": len(results)}
    if options["score"] == "passed":
        private = {"failed": {result.case.name: result.fault for result in failed[:1000]}}
        return Score(metrics["passed"] / len(results), feedback, metrics, private)
    if failed:
        print("Failed:", ", ".join(f"{each.case.name} ({each.fault})" for each in failed))  # For the operator's log.
        raise Invalid(f"Every case must pass before time counts. {feedback}")
    return Score(sum(result.seconds for result in results), feedback, metrics)


def run_command(submission, case):
    options, limit = submission.options, submission.options["case_timeout"]
    ran = submission.run(commands.argv(options["command"]), stdin=case.args[0], timeout=limit)
    if ran.timed_out or (limit and ran.seconds > limit + SLACK_SECONDS):
        return CaseResult(case, "too slow", f"The limit is {limit:g}s.", ran.seconds)
    if ran.exit_code:
        return CaseResult(case, "crashed", f"Exit code {ran.exit_code}.\n{commands.printed(ran, 600)}", ran.seconds)
    return compare(case, ran.stdout, options, ran.seconds)


def call_function(submission, case):
    started = time.perf_counter()
    try:
        answer = submission.call(submission.options["function"], *case.args)
    except CandidateError as error:
        return CaseResult(case, "crashed", "" if error.withheld else commands.clip(str(error), 600), 0)
    return compare(case, answer, submission.options, time.perf_counter() - started)


def compare(case, answer, options, seconds):
    if same(answer, case.expected, options):
        return CaseResult(case, None, "", seconds)
    return CaseResult(case, "wrong", f"Got: {shown(answer)}" if case.public else "", seconds)


def same(answer, expected, options):
    answer = as_written(answer, expected)
    if isinstance(expected, str):
        return isinstance(answer, str) and same_text(answer, expected, options)
    if isinstance(expected, list):
        fits = isinstance(answer, list) and len(answer) == len(expected)
        return fits and all(same(answer[index], each, options) for index, each in enumerate(expected))
    if isinstance(expected, dict):
        keyed = {str(key): value for key, value in answer.items()} if isinstance(answer, dict) else None
        fits = keyed is not None and keyed.keys() == expected.keys()
        return fits and all(same(keyed[key], each, options) for key, each in expected.items())
    if type(expected) in (int, float) and type(answer) in (int, float):
        return answer == expected or (options["compare"] == "float" and close(answer, expected, options))
    return answer is expected


def as_written(answer, expected):
    """The answer as a file of cases would hold it, if JSON lacks its type."""
    if hasattr(answer, "tolist"):
        return answer.tolist()
    if hasattr(answer, "isoformat"):
        return answer.isoformat()
    if isinstance(answer, (set, frozenset)) and isinstance(expected, list):
        members = [as_written(each, None) for each in answer]
        return sorted(members, key=lambda each: expected.index(each) if each in expected else -1)
    if isinstance(answer, tuple):
        return [as_written(each, None) for each in answer]
    if type(answer).__name__ == "Decimal" and type(expected) in (int, float) and answer.is_finite():
        return float(answer)
    return str(answer) if type(answer).__name__ in ("Decimal", "UUID", "PosixPath", "PurePosixPath") else answer


def same_text(answer, expected, options):
    if options["function"] and options["compare"] == "exact":
        return answer == expected
    if options["compare"] == "exact":
        return answer.replace("\r\n", "\n").rstrip("\n") == expected.rstrip("\n")
    given, wanted = answer.split(), expected.split()
    if options["compare"] == "tokens" or len(given) != len(wanted):
        return given == wanted
    pairs = ((given[index], each) for index, each in enumerate(wanted))
    return all(one == other or close(plain_number(one), plain_number(other), options) for one, other in pairs)


def close(answer, expected, options):
    try:
        return math.isclose(answer, expected, rel_tol=options["tolerance"], abs_tol=options["tolerance"])
    except (TypeError, OverflowError):
        return False


def report(public, hidden, called):
    lines = [summary_line(results, kind) for results, kind in ((public, "public"), (hidden, "hidden")) if results]
    for result in [each for each in public if each.fault][:SHOWN_FAILURES]:
        case = result.case
        given = ", ".join(map(shown, case.args))
        lines += ["", f"{case.name}: {result.fault}.", f"Input: {given}", f"Expected: {shown(case.expected)}"]
        lines.append(result.detail)
    # The host removes hidden input from a call's error, but not from a command's output.
    if called and (crash := next((each for each in hidden if each.fault == "crashed" and each.detail), None)):
        lines += ["", f"On a hidden case: {crash.detail}"]
    return "\n".join(lines)


def summary_line(results, kind):
    """The candidate chooses how it fails, and could encode an input in that. So hidden cases are only counted."""
    faults = Counter(result.fault for result in results if result.fault)
    why = ", ".join(f"{count} {fault}" for fault, count in sorted(faults.items())) if kind == "public" else ""
    return f"Passed {len(results) - sum(faults.values())} of {len(results)} {kind} cases{f' ({why})' if why else ''}."


def shown(value):
    return commands.clip(json.dumps(value, ensure_ascii=False, default=repr, skipkeys=True), 240)
