"""Keeps a queue running with the task's current grader, in a server or for one command."""

from functools import partial

import anyio

from coral_mcp.cluster.harness import Cluster, ClusterHarness
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import CoralError
from coral_mcp.grading import jobs
from coral_mcp.grading.protocol import AnyHarness
from coral_mcp.grading.queue import Queue
from coral_mcp.run import bench, data_folders
from coral_mcp.run.inbox import Announcer
from coral_mcp.run.results import write_best
from coral_mcp.sandbox.gpu_pool import GpuPool
from coral_mcp.sandbox.protocol import Backend, Progress
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task

RETRY_SECONDS = 30
FOLLOW_SECONDS = 0.25


async def current_harness(
    store: Store, backend: Backend, task: str, progress: Progress, cluster: Cluster | None = None
) -> AnyHarness:
    current = await in_thread(store.tasks.get, task)
    await in_thread(data_folders.check_unchanged, store, current)
    harness = await bench.harness_for(store, backend, current, progress, cluster)
    await in_thread(_note_gaps, store, backend, harness)
    return harness


def _note_gaps(store: Store, backend: Backend, harness: AnyHarness) -> None:
    """A stream's are those of all its problems so far, and of the sandboxes that its agents work in."""
    known = store.settings.gaps
    earlier = [*known, *(gap.text for gap in backend.gaps)] if store.problems.count() else []
    if (gaps := list(dict.fromkeys([*earlier, *harness.gaps]))) != known:
        store.settings.gaps = gaps
    # These do not put a score in doubt. Earlier ones are kept, since attempts that were graded then still name them.
    limits = store.settings.limit_gaps
    if new := [gap.text for gap in backend.gaps if gap.promise == "limits" and gap.text not in limits]:
        store.settings.limit_gaps = [*limits, *new]


async def keep_grading(
    store: Store, backend: Backend, harness: AnyHarness, progress: Progress, cluster: Cluster | None = None
) -> None:
    """Never returns. When the grader or its settings change, gradings under way start again."""
    while True:
        slots = await in_thread(lambda: store.settings.grade_slots)
        slots = slots or (harness.slots if isinstance(harness, ClusterHarness) else None)
        spec, gpu_room = harness.task.spec, None
        if spec.limits.gpus and not cluster and isinstance(backend, GpuPool):
            gpu_room = partial(backend.gradings_at_once, spec.limits.gpus)
            slots = slots or spec.grader.workers or backend.total // spec.limits.gpus
        async with task_group() as tasks:
            tasks.start_soon(Queue(store, harness, Announcer(store), slots, gpu_room).run)
            await _until_revised(store, harness.task)
            tasks.cancel_scope.cancel()
        harness = await _once_possible(store, backend, harness.task.name, progress, cluster)


async def keep_grading_a_stream(
    store: Store, backend: Backend, progress: Progress, cluster: Cluster | None = None
) -> None:
    """Never returns. A problem has few gradings, so no sandbox is started ahead of need."""
    while True:
        (job, *_) = await store.changes.until(lambda: jobs.owed(store, None, 1), "attempts")
        task = job.attempt.task
        harness = await _once_possible(store, backend, task, progress, cluster)
        await Queue(store, harness).drain()


async def grade_what_is_owed(store: Store, sandbox: str | None, progress: Progress) -> None:
    """Wait for the run's server to do it, or with none running, do it here."""
    while store.folder.is_held() and not await in_thread(jobs.all_done, store):  # noqa: ASYNC110
        await anyio.sleep(FOLLOW_SECONDS)  # Another process's commits wake nobody here.
    if await in_thread(jobs.all_done, store):
        return
    with store.folder.held():
        try:
            task = await in_thread(store.tasks.first)
            sandbox = sandbox or await in_thread(lambda: store.settings.sandbox or "auto")
            async with (
                bench.backend_for(store, sandbox) as backend,
                bench.cluster_for(store, backend) as cluster,
                task_group() as tasks,
            ):
                harness = await current_harness(store, backend, task.name, progress, cluster)
                tasks.start_soon(keep_grading, store, backend, harness, progress, cluster)
                await store.changes.until(lambda: jobs.all_done(store), "attempts")
                tasks.cancel_scope.cancel()
        finally:
            write_best(store)


async def _until_revised(store: Store, task: Task) -> None:
    await store.changes.until(lambda: store.tasks.get(task.name) != task, "tasks")


async def _once_possible(
    store: Store, backend: Backend, task: str, progress: Progress, cluster: Cluster | None
) -> AnyHarness:
    while True:
        try:
            return await current_harness(store, backend, task, progress, cluster)
        except CoralError as error:
            await in_thread(store.events.add, "warning", f"Grading waits, since the grader cannot start. {error}")
            await anyio.sleep(RETRY_SECONDS)
