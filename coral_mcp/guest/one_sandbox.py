"""Runs another system's grader, which runs the submitted code itself.

The grader is loaded before any submitted file arrives. The host trusts that first reply, and none after it.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from coral_mcp.guest.candidate import limit_behind, write_files
from coral_mcp.guest.foreign import load_grader
from coral_mcp.guest.foreign.common import GradeFunction, GraderContext, InvalidAttempt, Verdict
from coral_mcp.guest.frames import HostConnection


def main() -> None:
    host = HostConnection()
    sys.dont_write_bytecode = True
    host.send({"op": "ready"})
    context = GraderContext(Path.cwd(), Path(os.environ["CORAL_GRADER"]), json.loads(host.receive()[1]))
    context.code.mkdir()
    try:
        grade = load_grader(context)
    except BaseException:  # noqa: BLE001 - whatever a grader raises goes to the operator.
        host.send({"op": "error"}, traceback.format_exc().encode(errors="replace"))
        host.receive()
        return
    host.send({"op": "done"})
    while True:
        request, payload = host.receive()
        if request["op"] != "files":
            host.send({"op": "value"}, _verdict(grade, json.loads(payload), context).encode())
            continue
        try:
            write_files(str(context.code), request, payload)
        except (OSError, MemoryError) as error:
            host.send({"op": "error", "limit": limit_behind(error)}, str(error).encode(errors="replace"))
        else:
            host.send({"op": "done"})


def _verdict(grade: GradeFunction, request: dict[str, Any], context: GraderContext) -> str:
    importlib.invalidate_caches()
    try:
        return json.dumps(grade(request["phase"], request["options"]), default=_to_json, skipkeys=True)
    except InvalidAttempt as refusal:
        return json.dumps({"kind": "invalid", "feedback": str(refusal)})
    except BaseException as error:  # noqa: BLE001 - whatever either side raises is the attempt's result.
        return json.dumps({**_failure_verdict(error, f"{context.code}{os.sep}"), "log": traceback.format_exc()})


def _failure_verdict(error: BaseException, root: str) -> Verdict:
    """The agent gets its own frames only. The message could be the grader's, unless its code raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.startswith(root)]
    is_syntax_error = isinstance(error, SyntaxError) and str(error.filename).startswith(root)
    if type(error).__name__ in ("TimeoutError", "TimeoutExpired"):
        return {"kind": "timeout", "feedback": "Your code ran past a time limit that the grader sets."}
    if not own and not is_syntax_error:
        return {"kind": "raised"}
    raised_it = is_syntax_error or own[-1] is frames[-1]
    exception = traceback.format_exception_only(type(error), error) if raised_it else [type(error).__name__]
    lines = ["Your code failed:\n", *traceback.format_list(own[-10:]), *exception]
    on_import = is_syntax_error or own[0].name == "<module>"
    return {"kind": "crashed", "feedback": "".join(lines).replace(root, "").rstrip(), "after_input": not on_import}


def _to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
