"""OpenEvolve: `evaluate(program_path)`, or a cascade of stages."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any

from coral_mcp.guest.foreign.common import GradeFunction, GraderContext, Verdict, failed, import_file, number, scored

Values = dict[str, Any]
_ERROR_KEYS = ("error", "error_message", "stderr", "traceback")
_ARTIFACT_CHARACTERS = 1500


def load(context: GraderContext) -> GradeFunction:
    module = import_file("evaluation_module", context.enter_task_folder())
    names = takewhile(lambda name: hasattr(module, name), (f"evaluate_stage{count}" for count in (1, 2, 3)))
    cascade = [getattr(module, name) for name in names] if context.settings["options"]["cascade"] else []
    stages = cascade or [module.evaluate]

    def grade(phase: str, options: Values) -> Verdict:
        metrics, artifacts = _run(stages, context.program_as("submitted_program"), options["thresholds"])
        return _verdict(metrics, artifacts, options["features"])

    return grade


def _run(stages: list[Callable[[str], Any]], program: str, thresholds: list[float]) -> tuple[Values, Values]:
    metrics, artifacts = _split(stages[0](program))
    for count, (stage, threshold) in enumerate(zip(stages[1:], thresholds), 2):  # noqa: B905 - not in Python 3.9.
        so_far = _score(metrics, ("error",))
        if so_far is None or not so_far >= threshold:
            break
        try:
            later_metrics, later_artifacts = _split(stage(program))
        except Exception:  # noqa: BLE001 - a crash in a later stage keeps the earlier score.
            traceback.print_exc()
            artifacts[f"stage {count}"] = "It failed, so the score is that of the stage before."
            break
        metrics.update(later_metrics)
        artifacts.update(later_artifacts)
    return metrics, artifacts


def _split(result: Any) -> tuple[Values, Values]:
    return dict(getattr(result, "metrics", result)), dict(getattr(result, "artifacts", None) or {})


def _score(metrics: Values, features: Collection[str]) -> float | None:
    if "combined_score" in metrics:
        return number(metrics["combined_score"])
    usable = {
        name: value for name, raw in metrics.items() if (value := number(raw)) is not None and not math.isnan(value)
    }
    counted = [value for name, value in usable.items() if name not in features] or list(usable.values())
    return sum(counted) / len(counted) if counted else None


def _verdict(metrics: Values, artifacts: Values, features: Collection[str]) -> Verdict:
    words = {name: value for name, value in metrics.items() if isinstance(value, str)}
    texts = {name: _text(value) for name, value in {**words, **artifacts}.items() if value is not None}
    feedback = "\n".join(f"{name}: {value}" for name, value in texts.items() if value)
    score = _score(metrics, features)
    # Evaluators report a failure as an error beside a score of 0, which would beat every valid negative score.
    has_error = any(texts.get(name) for name in _ERROR_KEYS)
    if (has_error and not score) or (words.get("error") and score is not None and score < 0):
        return failed(feedback)
    if not score and metrics.get("timeout") is True:
        return failed("The evaluation timed out.")
    return scored(score, feedback, {name: value for name, value in metrics.items() if name not in words})


def _text(value: object) -> str:
    whole = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return whole if len(whole) <= _ARTIFACT_CHARACTERS else f"[...]{whole[-_ARTIFACT_CHARACTERS:]}"
