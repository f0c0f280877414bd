"""A run from start to stop. Starting and resuming are the same thing: carry on from what the database says."""

import socket
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus

from coral_mcp import pauses
from coral_mcp.agents.billing import keep_providers
from coral_mcp.agents.choices import choices_of, revised
from coral_mcp.agents.duty import Duty, NoDuty
from coral_mcp.agents.population import Member, parse_agents
from coral_mcp.agents.preparation import Kit, prepare
from coral_mcp.agents.site import Site
from coral_mcp.agents.supervisor import supervise
from coral_mcp.cluster.harness import Cluster
from coral_mcp.coevolution import engine
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import CoralError
from coral_mcp.grading import jobs
from coral_mcp.heartbeat.presence import Presence
from coral_mcp.run import (
    address,
    bench,
    budget,
    doorbell,
    evolving,
    graders,
    machine,
    members,
    results,
    running_time,
    stdio_clients,
    terms,
)
from coral_mcp.run.brief import brief, recap
from coral_mcp.run.inbox import Inbox, put_back_unconfirmed, watch_idle_agents
from coral_mcp.run.options import Options
from coral_mcp.run.resuming import flags_undone_on_failure, startable
from coral_mcp.run.session import THREADS_PER_AGENT, AgentSession
from coral_mcp.run.source_files import ignored_files_note
from coral_mcp.run.steps import StepDuty
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.sandbox.protocol import Backend, Progress
from coral_mcp.store.outage import outlast
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task

NO_AGENT_LEFT = "no agent can go on"
CLOSING_SECONDS = 10


@dataclass(frozen=True)
class Run:
    """What a front needs of a live run."""

    store: Store
    workspaces: Workspaces
    presence: Presence
    listener: socket.socket
    banner: tuple[str, ...]
    """What the operator should know of the agents before leaving them alone."""
    threads: dict[str, anyio.CapacityLimiter] = field(default_factory=dict)

    def agent_with_token(self, token: str) -> AgentSession | None:
        agent = self.store.agents.with_token(token)
        if agent is None or agent.state == "removed":
            return None
        threads = self.threads.setdefault(agent.name, anyio.CapacityLimiter(THREADS_PER_AGENT))
        return AgentSession(self.store, self.workspaces, self.presence, threads, agent)


Front = Callable[[Run], AbstractAsyncContextManager[object]]
"""Serves the run for as long as its context is open."""
Crew = Callable[[Site, Mapping[str, Kit]], Coroutine[Any, Any, None]]
"""Runs the spawned agents until it is cancelled."""


async def hold(
    store: Store,
    options: Options,
    front: Front,
    progress: Progress,
    listening: Callable[[], None],
    crew: Crew = supervise,
) -> None:
    """Be the run's server until it ends. Cancelling this stops it cleanly, and leaves what is pending for later."""
    await _wait_for_last_server(store)
    with store.folder.held(), pauses.detecting(), flags_undone_on_failure(store):
        store.settings.settle_periods()
        store.spend.settle_abandoned()
        put_back_unconfirmed(store)
        store.settings.set(stop_requested=None, doorbell=None, grader_errors=0)
        store.settings.set_state("starting")
        reason, stopped = "the server failed", anyio.Event()
        with ExitStack() as sockets:
            async with task_group() as fronts:
                open_front = partial(fronts.start, _serve_until, stopped, front)
                try:
                    listener = sockets.enter_context(address.bind(store, options.host, options.port))
                    listening()
                    async with task_group() as tasks:
                        tasks.start_soon(outlast, doorbell.listen, store)
                        tasks.start_soon(outlast, _obey_stop, store, tasks.cancel_scope)
                        await _work(store, options, listener, open_front, progress, crew)
                        tasks.cancel_scope.cancel()
                    requested = store.settings.get("stop_requested")
                    reason = "stopped by the operator" if requested else store.settings.get("reason")
                except anyio.get_cancelled_exc_class():
                    reason = "interrupted"
                    raise
                finally:
                    stopped.set()  # The front wakes only after the next line, which does not yield.
                    _close(store, reason)


async def _wait_for_last_server(store: Store) -> None:
    """A server that has just recorded the stop holds the run until its front has closed."""

    def is_closing() -> bool:
        just_stopped = 0 <= time.time() - store.settings.get("stopped_at", 0) < CLOSING_SECONDS
        return just_stopped and store.settings.state == "stopped" and store.folder.is_held()

    while await in_thread(is_closing):  # noqa: ASYNC110 - Another process's exit wakes nobody here.
        await anyio.sleep(0.1)


async def _serve_until(stopped: anyio.Event, front: Front, run: Run, *, task_status: TaskStatus[None]) -> None:
    """The front outlasts the work, however that ends, so that it can show how the run ended."""
    with anyio.CancelScope(shield=True):
        async with front(run):
            task_status.started()
            await stopped.wait()


async def _obey_stop(store: Store, everything: anyio.CancelScope) -> None:
    await store.changes.until(lambda: store.settings.get("stop_requested"), "run")
    everything.cancel()


async def _work(
    store: Store,
    options: Options,
    listener: socket.socket,
    open_front: Callable[[Run], Awaitable[object]],
    progress: Progress,
    crew: Crew,
) -> None:
    task = await in_thread(store.tasks.first)
    wanted = (
        await in_thread(parse_agents, options.agents, store.folder)
        if options.agents
        else await in_thread(members.spawned_members, store)
    )
    # A resumed run keeps its back end: falling back to a weaker one would change its scores' standing unasked.
    sandbox = options.sandbox or await in_thread(store.settings.get, "sandbox", "auto")
    async with (
        bench.backend_for(store, sandbox) as backend,
        bench.cluster_for(store, backend, options.grade_on, options.grade_slots) as cluster,
        AsyncExitStack() as held,
        task_group() as tasks,
    ):
        await in_thread(_remember, store, options, wanted)
        if not options.agents:
            wanted = await startable(store, backend, wanted, progress)
        lines = await in_thread(terms.check_terms, store, wanted)
        gpus = await machine.plan_gpus(store, backend, len(wanted), grades_here=not cluster)
        prepared = await prepare(backend, task.spec, wanted, progress, await in_thread(choices_of, store), store.folder)
        await in_thread(keep_providers, store, prepared.kits.values())
        lines += await machine.check_sandbox(store, backend, prepared.kits, gpus, progress, grades_here=not cluster)
        lines += await machine.storage_notes(store)
        lines += await held.enter_async_context(machine.awake_for(prepared.kits))
        await _start_grading(store, backend, cluster, tasks, progress)
        await (in_thread(members.enlist, store, wanted) if options.agents else in_thread(members.revive, store))
        await in_thread(_open, store)
        tasks.start_soon(outlast, running_time.keep, store)
        lines += await in_thread(terms.cost_caveats, store, prepared.kits)
        run = Run(store, Workspaces(store), Presence(store.changes), listener, (*prepared.banner, *lines))
        await open_front(run)
        if options.until_clients_leave:
            tasks.start_soon(outlast, stdio_clients.finish_when_all_leave, store)
        await _live(run, backend, prepared.kits, crew)
        await outlast(_hold_out, store)
        tasks.cancel_scope.cancel()


async def _start_grading(
    store: Store, backend: Backend, cluster: Cluster | None, tasks: TaskGroup, progress: Progress
) -> None:
    """A broken grader should show before any agent is paid for."""
    if await in_thread(store.problems.count):
        checked = await in_thread(_tasks_to_check, store)
        for task in checked:
            await graders.current_harness(store, backend, task.name, progress, cluster)
        tasks.start_soon(outlast, graders.keep_grading_a_stream, store, backend, lambda line: None, cluster)
    else:
        checked = [await in_thread(store.tasks.first)]
        harness = await graders.current_harness(store, backend, checked[0].name, progress, cluster)
        tasks.start_soon(outlast, graders.keep_grading, store, backend, harness, progress, cluster)
    for task in checked:
        await _grade_seed(store, task, progress)


def _tasks_to_check(store: Store) -> list[Task]:
    """A stream's first, and the task folders that are still to come."""
    following = store.problems.following()
    names = [store.tasks.first().name, *store.problems.tasks_from(following.number)] if following else []
    return [store.tasks.get(name) for name in dict.fromkeys(names)]


async def _live(run: Run, backend: Backend, kits: Mapping[str, Kit], crew: Crew) -> None:
    store, context = run.store, await in_thread(evolving.context_of, run.store, run.workspaces, run.presence)
    async with task_group() as population:
        if context:
            population.start_soon(engine.evolve, context)
        if not (context and context.on_stream):
            population.start_soon(outlast, watch_idle_agents, store)
        duty = StepDuty(store, run.workspaces, context.on_stream) if context else NoDuty()
        population.start_soon(outlast, crew, _site(run, backend, duty), kits)
        population.start_soon(outlast, _finish_when_no_agent_is_left, store)
        await outlast(budget.until_over, store)
        population.cancel_scope.cancel()
    if context:
        await outlast(in_thread, engine.advance, context)  # The last grades still earn their rewards.


async def _hold_out(store: Store) -> None:
    """The agents have gone by now, so none can watch the held-out grading."""
    if await in_thread(lambda: store.tasks.first().spec.grader.final and not store.problems.count()):
        await in_thread(results.ask_for_finals, store)
        await store.changes.until(partial(jobs.all_done, store), "attempts")


def _remember(store: Store, options: Options, wanted: list[Member]) -> None:
    settings = store.settings
    with store.transaction():
        settings.set_budget(replace(settings.budget, **options.budget))
        settings.set(choices=revised(store, dict(options.choices)).model_dump())
        if options.agents:
            settings.set(spawning=True)
        settings.set(sharing=asdict(replace(settings.sharing, **options.sharing)))
        evolving.configure(store, options.coevolution)
        evolving.check_population(store, wanted)


async def _grade_seed(store: Store, task: Task, progress: Progress) -> None:
    number = task.seed
    if (await in_thread(store.attempts.get, number)).status in ("pending", "grader_error"):
        progress("Grading the seed")
        await in_thread(store.attempts.requeue, number)
    seed = await bench.graded(store, number)
    note = await in_thread(ignored_files_note, store, task) if seed.score is None else ""
    if seed.status == "grader_error":
        log = (await in_thread(store.attempts.details, number)).log
        advice = f"Fix it, and check with 'coral-mcp validate'.\n{note}".rstrip()
        raise CoralError(f"The grader failed on the seed of {task.name}:\n{log}\n{advice}")
    if note:
        progress(note)  # The log of events cuts long lines, and this one is for pasting.
        await in_thread(store.events.add, "warning", f"The seed of {task.name} has no score. {note}")


def _open(store: Store) -> None:
    with store.transaction():
        store.settings.begin_period()
        store.settings.set(running_since=time.time())
        store.settings.set_state("running")
        budget.finish_if_spent(store)


def _site(run: Run, backend: Backend, duty: Duty) -> Site:
    store, where = run.store, address.local_address(run.listener)
    return Site(
        store,
        backend,
        run.presence,
        partial(Inbox, store),
        run.workspaces.get,
        where,
        partial(brief, store),
        partial(recap, store),
        partial(terms.cost_caveats, store),
        duty,
    )


async def _finish_when_no_agent_is_left(store: Store) -> None:
    """A run that was opened with `serve` stays up for clients to come."""
    if await in_thread(store.settings.get, "spawning"):
        await store.changes.until(partial(_finish_if_deserted, store), "agents", "attempts")


def _finish_if_deserted(store: Store) -> bool:
    """An operator who has removed every agent is at hand, and may be about to add others."""
    with store.transaction():
        states = {agent.state for agent in store.agents.all()} - {"removed"}
        if not states or states - {"parked", "finished"} or store.attempts.pending():
            return False
        budget.finish_if_spent(store)
        budget.finish(store, NO_AGENT_LEFT)
        return True


def _close(store: Store, reason: str) -> None:
    with store.transaction():
        store.settings.end_period()
        store.settings.set_state("stopped", reason)
        store.settings.set(stopped_at=time.time())
    results.write_best(store)
