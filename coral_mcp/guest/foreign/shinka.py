"""ShinkaEvolve: a script that writes `metrics.json` and `correct.json`."""

from __future__ import annotations

import ast
import json
import runpy
import sys
from pathlib import Path
from typing import Any

from coral_mcp.guest.foreign.common import GradeFunction, GraderContext, Verdict, failed, scored


def load(context: GraderContext) -> GradeFunction:
    script, results = context.enter_task_folder(), context.scratch / "results"
    _try_imports(script)

    def grade(phase: str, options: dict[str, Any]) -> Verdict:
        results.mkdir()
        sys.argv = [str(script), "--program_path", context.program_as("main"), "--results_dir", str(results)]
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit:
            if not (results / "correct.json").is_file():
                raise
        return _verdict(_read(results / "metrics.json"), _read(results / "correct.json"))

    return grade


def _try_imports(script: Path) -> None:
    """Run the script's imports before any attempt arrives, so that a missing package is not blamed on the candidate."""
    tree = ast.parse(script.read_bytes(), str(script))
    imports: list[ast.stmt] = []
    for node in tree.body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            imports.append(node)
        elif imports:  # Later ones may depend on what this statement does.
            break
    exec(compile(ast.Module(imports, []), str(script), "exec"), {})


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _verdict(metrics: dict[str, Any], correct: dict[str, Any]) -> Verdict:
    text = metrics.pop("text_feedback", None) or ""
    feedback = "\n".join(map(str, text)) if isinstance(text, list) else str(text)
    if not correct.get("correct"):
        return failed(f"{correct.get('error') or ''}\n{feedback}".strip())
    score, public, private = (metrics.pop(name, None) for name in ("combined_score", "public", "private"))
    return scored(score, feedback, public, metrics | (private if isinstance(private, dict) else {"private": private}))
