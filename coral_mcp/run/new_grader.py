"""Fetches a fixed grader for a run, having seen it work."""

import tempfile
from dataclasses import replace
from pathlib import Path

from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.gateway.judge import judge_for
from coral_mcp.grading import measure
from coral_mcp.run import bench
from coral_mcp.run.create import create_run
from coral_mcp.run.validate import grade_pending
from coral_mcp.sandbox.protocol import Progress
from coral_mcp.store.store import Store
from coral_mcp.task.readers import read_task
from coral_mcp.task.task import TaskSource

TAKEN = ("grader", "objectives", "references")
"""Agents have worked to the rest of the task, so that stays as it was."""


async def checked_source(store: Store, reference: str | None, sandbox: str | None, progress: Progress) -> TaskSource:
    """Leaves the grader staged in the run, for `begin_regrade`."""
    if await in_thread(store.problems.count):
        raise CoralError(
            "A stream cannot be regraded, since its pool has learnt from the grades. Use 'coral-mcp void'."
        )
    task = await in_thread(store.tasks.first)
    source = await in_thread(read_task, reference or str(task.source))
    if source.spec.direction != task.direction:
        raise CoralError(f"{source.file} would {source.spec.direction} the score, unlike this run. Start a new run.")
    source = replace(source, spec=task.spec.model_copy(update={key: getattr(source.spec, key) for key in TAKEN}))
    if judge := source.spec.grader.judge:  # The trial below knows nothing of this run's cost budget.
        await in_thread(judge_for, store, judge)
    sandbox = sandbox or await in_thread(lambda: store.settings.sandbox or "auto")
    with tempfile.TemporaryDirectory(prefix="coral-regrade-") as scratch:
        folder = await in_thread(
            create_run,
            replace(source, spec=measure.carried_over(task.spec, source.spec)),
            Path(scratch, "run"),
            temporary=True,
        )
        with Store(folder) as trial:
            await _try_on_the_seed(trial, sandbox, await in_thread(lambda: store.settings.grade_on), progress)
            await in_thread(store.tasks.stage_grader, task, trial.tasks.first().grader)
            return replace(source, spec=measure.carried_over(trial.tasks.first().spec, source.spec))


async def _try_on_the_seed(trial: Store, sandbox: str, grade_on: str | None, progress: Progress) -> None:
    task = trial.tasks.first()
    progress("Trying the grader on the seed")
    async with bench.backend_for(trial, sandbox) as backend, bench.cluster_for(trial, backend, grade_on) as cluster:
        await grade_pending(trial, backend, await bench.harness_for(trial, backend, task, progress, cluster), cluster)
    if trial.attempts.get(task.seed).status == "grader_error":
        log = trial.attempts.details(task.seed).log
        raise CoralError(f"The grader failed on the seed, so nothing was changed:\n{log}\nFix it, and try again.")
