"""Runs a task's `grade.py` once, and reports its verdict."""

from __future__ import annotations

import importlib
import json
import numbers
import os
import sys
from collections.abc import Callable, Mapping

from coral_mcp.guest import submission
from coral_mcp.guest.candidate import add_to_path
from coral_mcp.guest.frames import HostConnection
from coral_mcp.guest.submission import api

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LOADED_LATE = {
    *("ast", "copy", "dataclasses", "dis", "inspect", "linecache", "opcode"),
    *("textwrap", "token", "tokenize", "traceback", "typing", "weakref"),
}
"""What the grader API and `_traceback` import."""


def main() -> None:
    host = HostConnection()
    folder = os.environ["CORAL_GRADER"]
    os.chdir(folder)
    add_to_path(folder, reserved=_LOADED_LATE)
    sys.dont_write_bytecode = True
    host.send({"op": "ready"})
    try:
        # Loaded before an attempt arrives, so that nobody waits for the grader's imports.
        grade = importlib.import_module("grade").grade
    except BaseException:  # noqa: BLE001 - whatever a grader raises goes to the operator.
        verdict = {"kind": "grader_error", "log": _traceback()}
        host.receive()
    else:
        submission.current = submission.RemoteSubmission(host, host.receive()[0])
        verdict = _verdict(grade)
    host.send({"op": "verdict"}, json.dumps(verdict).encode())
    host.receive()  # Wait for the host to end the sandbox.


def _verdict(grade: Callable[[Any], Any]) -> dict[str, Any]:
    try:
        return _scored(grade(submission.current))
    except api().Invalid as error:
        return {"kind": "invalid", "feedback": str(error)}
    except api().CandidateError as error:
        return {"kind": "crashed", "feedback": str(error)}
    except api().GraderError as error:  # When it is raised `from None`, its message is the whole explanation.
        from_none = error.__suppress_context__ and error.__cause__ is None
        return {"kind": "grader_error", "log": str(error) if from_none else _traceback()}
    except BaseException:  # noqa: BLE001 - whatever a grader raises goes to the operator.
        return {"kind": "raised", "log": _traceback()}


def _scored(result: Any) -> dict[str, Any]:
    if type(result) in (int, float):
        return {"kind": "score", "value": float(result)}
    score = result if isinstance(result, api().Score) else api().Score(result)
    value = _to_json(score.value)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return {"kind": "no_number", "log": f"grade() returned {repr(score.value)[:200]}, which is not a number."}
    return {
        "kind": "score",
        "value": float(value),
        "feedback": "" if score.feedback is None else str(score.feedback),
        "metrics": _to_json(dict(score.metrics or {})),
        "private": _to_json(score.private or {}),
        "picture": _picture(score.picture),
        "interval": _to_json(score.interval),
    }


def _picture(picture: Any) -> str | bool | None:
    """Cut or replace a bad picture, so that the verdict can still be sent and the host can say what is wrong."""
    if isinstance(picture, str):
        return picture[: api().MAX_PICTURE + 1]
    return None if picture is None else False


def _to_json(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_json(item) for item in value]
    if isinstance(value, numbers.Number) and hasattr(value, "__float__") and not isinstance(value, complex):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return _to_json(value.tolist()) if hasattr(value, "tolist") and not isinstance(value, complex) else str(value)


def _traceback() -> str:
    import traceback

    return traceback.format_exc()
