"""Runs a task's `grade.py` once, and reports its verdict."""

from __future__ import annotations

import importlib
import json
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from coral_mcp.grader import MAX_PICTURE, CandidateError, GraderError, Invalid, Score
from coral_mcp.guest.link import Link
from coral_mcp.guest.submission import RemoteSubmission


def main() -> None:
    link = Link()
    folder = os.environ["CORAL_GRADER"]
    os.chdir(folder)
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    link.send({"op": "ready"})
    try:
        # Loaded before an attempt arrives, so that nobody waits for the grader's imports.
        grade = importlib.import_module("grade").grade
    except BaseException:  # noqa: BLE001 - whatever a grader raises goes to the operator.
        verdict = {"kind": "grader_error", "log": _traceback()}
        link.receive()
    else:
        verdict = _verdict(grade, RemoteSubmission(link, link.receive()[0]))
    link.send({"op": "verdict"}, json.dumps(verdict).encode())
    link.receive()


def _verdict(grade: Callable[[Any], Any], submission: RemoteSubmission) -> dict[str, Any]:
    try:
        return _scored(grade(submission))
    except Invalid as error:
        return {"kind": "invalid", "feedback": str(error)}
    except CandidateError as error:
        return {"kind": "crashed", "feedback": str(error)}
    except GraderError:
        return {"kind": "grader_error", "log": _traceback()}
    except BaseException:  # noqa: BLE001 - whatever a grader raises goes to the operator.
        return {"kind": "raised", "log": _traceback()}


def _scored(result: Any) -> dict[str, Any]:
    score = result if isinstance(result, Score) else Score(result)
    value = _plain(score.value)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return {"kind": "no_number", "log": f"grade() returned {repr(score.value)[:200]}, which is not a number."}
    return {
        "kind": "score",
        "value": float(value),
        "feedback": "" if score.feedback is None else str(score.feedback),
        "metrics": _plain(dict(score.metrics or {})),
        "private": _plain(score.private or {}),
        "picture": _picture(score.picture),
    }


def _picture(picture: Any) -> str | bool | None:
    """Just enough for the host to see what is wrong with it, so that no picture makes the verdict unsendable."""
    if isinstance(picture, str):
        return picture[: MAX_PICTURE + 1]
    return None if picture is None else False


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, numbers.Number) and hasattr(value, "__float__") and not isinstance(value, complex):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return _plain(value.tolist()) if hasattr(value, "tolist") and not isinstance(value, complex) else str(value)


def _traceback() -> str:
    import traceback

    return traceback.format_exc()
