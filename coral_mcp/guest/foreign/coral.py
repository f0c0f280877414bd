"""CORAL: a subclass of `TaskGrader`, whose `evaluate()` returns a number or a bundle."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from coral_mcp.guest.foreign.common import GradeFunction, GraderContext, Verdict, failed, import_file, scored

_LOG_FILES = 8
_LOG_BYTES = 4000


def load(context: GraderContext) -> GradeFunction:
    settings, logs = context.settings, context.scratch / "eval_logs"
    logs.mkdir()
    config = importlib.import_module("coral.config").GraderConfig(
        settings["entry"], settings["timeout"], settings["direction"], settings["options"]
    )
    grader = _grader_class(context)(config=config)
    grader.private_dir, grader.codebase_path = str(context.grader / "private"), str(context.code)
    task_class = importlib.import_module("coral.types").Task

    def grade(phase: str, options: dict[str, Any]) -> Verdict:
        metadata = {"budget_class": "tune" if phase == "trial" else "real"}
        grader.tasks = [task_class(settings["name"], settings["name"], settings["description"], metadata)]
        config.args = options
        os.chdir(context.code)
        verdict = _verdict(grader.evaluate(), grader.describe_tune() if grader.tune else "")
        return {**verdict, "output": _log_tails(logs)}

    return grade


def _grader_class(context: GraderContext) -> Any:
    for project in sorted(context.grader.glob("packages/*")):
        sys.path += [str(project / "src"), str(project)]
    if not context.settings["entry"]:
        sys.path.append(str(context.grader / "private/eval"))
        return import_file("task_grader", context.grader / "private/eval/grader.py").Grader
    module, _, name = context.settings["entry"].partition(":")
    return getattr(importlib.import_module(module), name or "Grader")


def _verdict(result: Any, preface: str) -> Verdict:
    if not hasattr(result, "aggregated"):
        return scored(result, preface, {})
    messages = [preface, result.feedback, *(score.explanation for score in result.scores.values())]
    feedback = "\n".join(dict.fromkeys(str(each) for each in messages if each))
    metrics = {name: score.value for name, score in result.scores.items() if name != "eval"} | (result.metadata or {})
    if result.aggregated is None:
        return failed(feedback) if result.is_public else {**failed(""), "log": feedback}
    if result.is_public:
        return scored(result.aggregated, feedback, metrics)
    return scored(result.aggregated, "", {}, {**metrics, "feedback": feedback})


def _log_tails(logs: Path) -> str:
    tails = []
    for file in [each for each in sorted(logs.rglob("*")) if each.is_file()][:_LOG_FILES]:
        with file.open("rb") as stream:
            stream.seek(max(file.stat().st_size - _LOG_BYTES, 0))
            tails.append(f"{file.relative_to(logs.parent)}:\n{stream.read(_LOG_BYTES).decode(errors='replace')}")
    return "\n".join(tails)
