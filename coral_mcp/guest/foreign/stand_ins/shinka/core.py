"""Runs a program's function several times, and writes the two result files."""

from __future__ import annotations

import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


def run_shinka_eval(
    program_path: str,
    results_dir: str,
    experiment_fn_name: str,
    num_runs: int,
    get_experiment_kwargs: Callable[[int], dict[str, Any]] | None = None,
    aggregate_metrics_fn: Callable[[list[Any]], dict[str, Any]] | None = None,
    validate_fn: Callable[[Any], tuple[bool, str | None]] | None = None,
    *_plots_and_defaults: Any,
    **options: Any,
) -> tuple[dict[str, Any], bool, str | None]:
    """The runs are made one after another, and nothing is plotted."""
    if options.get("early_stop_method"):  # It changes the score, so it cannot be passed over.
        raise ModuleNotFoundError("No module named 'shinka.utils'")
    results, seconds, faults = [], [], []
    metrics: dict[str, Any]
    try:
        function = getattr(_load(program_path), experiment_fn_name)
        for index in range(num_runs):
            arguments = get_experiment_kwargs(index) if get_experiment_kwargs else {"seed": index + 1}
            start = time.perf_counter()
            results.append(function(**arguments))
            seconds.append(time.perf_counter() - start)
            valid, reason = validate_fn(results[-1]) if validate_fn else (True, None)
            faults += [] if valid else [reason or "The result is not valid."]
        metrics = aggregate_metrics_fn(results) if aggregate_metrics_fn else {"num_successful_runs": len(results)}
    except Exception as error:  # noqa: BLE001 - whatever the program raises is its result.
        traceback.print_exc()
        metrics, faults = {"combined_score": 0.0}, [f"{type(error).__name__}: {error}"]
    metrics.pop("extra_data", None)
    metrics["execution_time_mean"] = statistics.fmean(seconds or [0.0])
    metrics["execution_time_std"] = statistics.pstdev(seconds or [0.0])
    if validate_fn:
        metrics.update(num_valid_runs=max(len(results) - len(faults), 0), num_invalid_runs=len(faults))
        metrics["all_validation_errors"] = list(dict.fromkeys(faults))
    first = faults[0] if faults else None
    _write(Path(results_dir, "metrics.json"), metrics)
    _write(Path(results_dir, "correct.json"), {"correct": not faults, "error": first})
    return metrics, not faults, first


def _load(path: str) -> ModuleType:
    module = sys.modules["program"] = ModuleType("program")
    module.__file__ = path
    SourceFileLoader("program", path).exec_module(module)
    return module


def _write(file: Path, values: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(values, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each)))
