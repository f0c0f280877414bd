"""Sets a run up for grading, and grades its seed."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio

from coral_mcp.cluster.address import HERE
from coral_mcp.cluster.harness import Cluster, ClusterHarness
from coral_mcp.cluster.link import Link, Unreachable
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError, SandboxError
from coral_mcp.gateway.judge import judge_for
from coral_mcp.grading.answers import AnswerHarness
from coral_mcp.grading.assembly import assemble
from coral_mcp.grading.protocol import AnyHarness
from coral_mcp.guest.kit.answers import ANSWER_GRADER
from coral_mcp.run.copies import separate_from_original
from coral_mcp.run.source_files import ignored_files_note
from coral_mcp.sandbox.gpu_pool import GpuPool
from coral_mcp.sandbox.protocol import Backend, Progress
from coral_mcp.sandbox.select import open_backend
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task


@asynccontextmanager
async def backend_for(store: Store, name: str) -> AsyncIterator[GpuPool]:
    await in_thread(separate_from_original, store)
    hidden, owner = await in_thread(lambda: (_hidden(store), store.settings.id))
    backend = GpuPool(await open_backend(name, owner, hidden))

    def remember() -> None:
        store.settings.sandbox = backend.name

    try:
        await in_thread(remember)
        yield backend
    except SandboxError as error:
        task = await in_thread(store.tasks.first)
        if task.spec.dockerfile and (note := await in_thread(ignored_files_note, store, task, str(error))):
            raise SandboxError(f"{error}\n{note}") from None
        raise
    finally:
        with anyio.CancelScope(shield=True):
            await backend.close()


def _hidden(store: Store) -> tuple[Path, ...]:
    stream = store.settings.stream
    paths = (*store.tasks.hidden(), *([Path(stream["file"])] if stream else []))
    return (store.folder.path, *(path for path in paths if not stream or path.exists()))


@asynccontextmanager
async def cluster_for(
    store: Store, backend: Backend, address: str | None = None, slots: int | None = None
) -> AsyncIterator[Cluster | None]:
    """By default the run's own, if it has one. A new choice is remembered once the cluster has answered."""
    known = await in_thread(lambda: store.settings.grade_on)
    address = address or known
    async with AsyncExitStack() as stack:
        cluster = None
        if address != HERE:
            link = Link(address, store.folder.server_log)
            stack.push_async_callback(link.close)
            try:
                await link.nodes()
            except Unreachable as error:
                raise CoralError(f"{error} Start it, or give another --grade-on ('here' uses no cluster).") from None
            cluster = await in_thread(lambda: Cluster(store, link, backend.name, _hidden(store)))
        if slots or address != known:  # The slots that suited one place may swamp another.
            await in_thread(_remember_cluster, store, address, slots)
        yield cluster


def _remember_cluster(store: Store, address: str, slots: int | None) -> None:
    with store.transaction():
        store.settings.grade_on, store.settings.grade_slots = address, slots


def _remember_environment(store: Store, summary: str) -> None:
    store.settings.environment = summary


async def harness_for(
    store: Store,
    backend: Backend,
    task: Task,
    progress: Progress,
    cluster: Cluster | None = None,
    seed: str | None = None,
) -> AnyHarness:
    """Protected paths come from the tree `seed`, by default the task's own."""
    if task.spec.grader.use == ANSWER_GRADER:
        return AnswerHarness(task, store.snapshots)
    judge = await in_thread(judge_for, store, task.spec.grader.judge) if task.spec.grader.judge else None
    if judge:
        progress(judge.banner)
    seed = seed or (await in_thread(store.attempts.get, task.seed)).tree
    ask = judge.ask if judge else None
    if cluster:
        remote = ClusterHarness(cluster, task, seed, ask)
        await remote.check(progress)
        await in_thread(_remember_environment, store, remote.environment)
        return remote
    if task.spec.limits.gpus and isinstance(backend, GpuPool):
        await backend.reserve_for_grading(task.spec.limits.gpus)
    harness = await assemble(backend, task, store.snapshots, seed, progress, ask)
    await in_thread(_remember_environment, store, harness.environment.summary)
    return harness


async def graded(store: Store, number: int) -> Attempt:
    """Wait for an attempt's grade."""

    def look() -> Attempt | None:
        attempt = store.attempts.get(number)
        return None if attempt.status == "pending" else attempt

    return await store.changes.until(look, f"grade:{number}")
