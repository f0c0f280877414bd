"""Grades a task's seed once, in a run that is thrown away."""

import tempfile
from pathlib import Path
from typing import Any

from coral_mcp.analysis.status import attempt_for_operator
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.grading.queue import Queue
from coral_mcp.heartbeat.due import after_grade
from coral_mcp.run.bench import backend_for, graded, harness_for
from coral_mcp.run.create import create_run
from coral_mcp.sandbox.protocol import Progress
from coral_mcp.store.store import Store
from coral_mcp.task.load import TaskSource


async def validate(source: TaskSource, solution: Path | None, sandbox: str, progress: Progress) -> dict[str, Any]:
    """The attempt's JSON, with the `sandbox` that graded it and any `warnings`."""
    with tempfile.TemporaryDirectory(prefix="coral-validate-") as scratch:
        folder = await in_thread(create_run, source, Path(scratch, "run"), solution)
        with Store(folder) as store:
            task = store.tasks.first()
            async with backend_for(store, sandbox) as backend, task_group() as tasks:
                harness = await harness_for(store, backend, task, progress)
                tasks.start_soon(Queue(store, harness, after_grade).drain)
                attempt = await graded(store, task.seed)
            warnings = [event.text for event in store.events.after(0) if event.kind == "warning"]
            return attempt_for_operator(store, attempt) | {"sandbox": backend.name, "warnings": warnings}
