"""Grades a task's seed in a run that is thrown away, and warns of what would spoil a real one."""

import tempfile
import time
from pathlib import Path
from typing import Any

from coral_mcp.analysis.status import attempt_for_operator
from coral_mcp.cluster.harness import Cluster
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.grading import measure
from coral_mcp.grading.protocol import AnyHarness
from coral_mcp.grading.queue import Queue
from coral_mcp.run import steadiness
from coral_mcp.run.bench import backend_for, cluster_for, graded, harness_for
from coral_mcp.run.create import create_run
from coral_mcp.run.source_files import SourceFiles, ignored_files_note
from coral_mcp.sandbox.protocol import Backend, Progress
from coral_mcp.store.store import Store
from coral_mcp.task.task import TaskSource


async def validate(
    source: TaskSource,
    solution: Path | None,
    sandbox: str,
    progress: Progress,
    runs: int | None = None,
    grade_on: str | None = None,
) -> dict[str, Any]:
    """The attempt's JSON, with the `sandbox` that graded it, the `scores` of all `runs`, and any `warnings`."""
    with tempfile.TemporaryDirectory(prefix="coral-validate-") as scratch:
        folder = await in_thread(create_run, source, Path(scratch, "run"), solution, temporary=True)
        with Store(folder) as store:
            task = store.tasks.first()
            async with backend_for(store, sandbox) as backend, cluster_for(store, backend, grade_on) as cluster:
                needs_seed = solution and (task.spec.grader.protected or measure.applies(task.spec))
                seed = await in_thread(_plain_seed, store, source, solution) if needs_seed else None
                harness = await harness_for(store, backend, task, progress, cluster, seed)
                if seed and measure.applies(task.spec):
                    await _measure_seed(store, harness, seed, progress)
                began = time.monotonic()
                harness = await grade_pending(store, backend, harness, cluster, seed)
                attempt = await graded(store, task.seed)
                scores = [attempt.score]
                if attempt.score is not None:
                    count = steadiness.further_runs(task.spec.grader, runs, time.monotonic() - began, progress)
                    scores += await steadiness.scores(harness, attempt.tree, count)
            warnings = [event.text for event in store.events.after(0) if event.kind == "warning"]
            warnings += filter(None, [await in_thread(ignored_files_note, store, task)])
            checks = {"sandbox": backend.name, "scores": scores, "warnings": warnings + steadiness.warnings(scores)}
            return attempt_for_operator(store, attempt) | checks


async def grade_pending(
    store: Store, backend: Backend, harness: AnyHarness, cluster: Cluster | None, seed: str | None = None
) -> AnyHarness:
    """Grade all that a run with no server owes. Returns the harness for the task's settings as they then are."""
    while True:
        await Queue(store, harness).drain()
        if (task := await in_thread(store.tasks.first)) == harness.task:
            return harness
        harness = await harness_for(store, backend, task, lambda line: None, cluster, seed)


async def _measure_seed(store: Store, harness: AnyHarness, seed: str, progress: Progress) -> None:
    """A solution is scored in the seed's quantity and unit, as an attempt would be."""
    progress("Grading the seed first, since its output fixes what is measured")
    async with harness.prepare() as sandboxes:
        outcome = await sandboxes.grade(seed, "search")
    if outcome.failure == "grader_error":
        note = await in_thread(ignored_files_note, store, harness.task, f"{outcome.output}\n{outcome.log}")
        raise CoralError(f"The grader failed on the seed:\n{outcome.log}\n{note}".rstrip())
    await in_thread(measure.keep, store, harness.task, outcome)


def _plain_seed(store: Store, source: TaskSource, solution: Path | None) -> str:
    """Protected paths come from here, so that a solution is graded as an attempt would be."""
    files = SourceFiles(source, (*source.hidden, store.folder.path), solution)
    return store.snapshots.add_tree(files.read(store.snapshots.add_blob, source.seed).files)
