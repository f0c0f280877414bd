"""What the adapters share."""

from __future__ import annotations

import numbers
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

Verdict = dict[str, Any]
GradeFunction = Callable[[str, dict[str, Any]], Verdict]
"""Grades the attempt, given the phase and the options."""


class InvalidAttempt(Exception):
    """The attempt cannot be graded. The agent reads the message."""


@dataclass(frozen=True)
class GraderContext:
    """The folders of the sandbox that grader and candidate share, and the task's settings."""

    scratch: Path
    grader: Path
    """Read-only."""
    settings: dict[str, Any]

    @property
    def code(self) -> Path:
        return self.scratch / "attempt"

    def enter_task_folder(self) -> Path:
        """Enter a writable folder of links to the grader's files, as evaluators write there. Return the evaluator."""
        folder = self.scratch / "task"
        folder.mkdir()
        for each in self.grader.iterdir():
            (folder / each.name).symlink_to(each)
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        return folder / str(self.settings["entry"])

    def program_as(self, stem: str) -> str:
        """Copy the submitted program to a new name, so that importing it cannot find the initial program instead."""
        program = self.code / self.settings["program"]
        if not program.is_file():
            raise InvalidAttempt(f"The attempt has no file '{program.name}'. The task needs it.")
        copy = program.with_stem(stem)
        copy.unlink(missing_ok=True)
        shutil.copy(program, copy)
        sys.path.append(str(self.code))
        add_for_children(self.code)
        return str(copy)


def add_for_children(folder: Path) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(folder))))


def import_file(name: str, file: Path) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    SourceFileLoader(name, str(file)).exec_module(module)
    return module


def number(value: object) -> float | None:
    value = value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None


def scored(value: object, feedback: str, metrics: object, private: object = None) -> Verdict:
    if (score := number(value)) is None:
        return {"kind": "no_number", "log": f"The grader's score is {repr(value)[:200]}, which is not a number."}
    return {"kind": "score", "value": score, "feedback": feedback, "metrics": metrics, "private": private}


def failed(reason: str) -> Verdict:
    """These graders report every failure alike, so the kind has to be guessed from their message."""
    kind = "invalid"
    if re.search(r"\btimed out\b|\bTimeout(Error|Expired)\b|^(error: )?timeout$", reason, re.I | re.M):
        kind = "timeout"
    elif re.search(r"Traceback \(most recent|\b[A-Z]\w+Error:", reason):
        kind = "crashed"
    return {"kind": kind, "feedback": reason or "The grader refused the attempt, and gave no reason."}
