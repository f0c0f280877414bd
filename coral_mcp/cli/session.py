"""Holds a run in this process: the banner, the live view, and the closing summary."""

import logging
import os
import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import click

from coral_mcp import text
from coral_mcp.agents.population import parse_agents
from coral_mcp.analysis.status import status
from coral_mcp.cli import output
from coral_mcp.cli.live import live_view
from coral_mcp.cli.signals import run_until_signalled
from coral_mcp.coevolution.settings import revised
from coral_mcp.concurrency import in_thread
from coral_mcp.dashboard.link import link
from coral_mcp.errors import CoralError
from coral_mcp.run import lifecycle
from coral_mcp.run.create import create_run
from coral_mcp.run.options import Options
from coral_mcp.run.shared_server import SharedServer
from coral_mcp.server.http import serve_http
from coral_mcp.server.stdio import Bridge
from coral_mcp.store.agents import check_name
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.settings import StopReason
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from coral_mcp.task.streams.load import Stream, load_stream
from coral_mcp.task.task import TaskSource


class _Log(logging.FileHandler):
    """A full disk is what it most often has to report, and must not become a second fault."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


def start(
    task: str,
    extras: tuple[str, ...],
    include: tuple[str, ...],
    run_dir: Path | None,
    options: Options,
    as_json: bool,
    earlier: Path | None,
) -> None:
    source = _load(task, extras, include, options)
    if options.agents is not None:
        parse_agents(options.agents)
    folder = create_run(source, run_dir, knowledge_from=earlier)
    try:
        carry_on(folder, options, as_json)
    except CoralError:
        with Store(folder) as store:
            never_began = not store.settings.running_since and not store.agents.all()
        if never_began:  # Or it would be the newest run, and hide the last real one.
            folder.discard()
        raise


def carry_on(folder: RunFolder, options: Options, as_json: bool) -> None:
    logging.basicConfig(handlers=[_Log(folder.server_log, delay=True)], format="%(asctime)s %(message)s")
    stream = sys.stderr if as_json else sys.stdout

    @asynccontextmanager
    async def front(run: lifecycle.Run) -> AsyncIterator[None]:
        async with serve_http(run):
            for line in await in_thread(_banner, run, not options.until_clients_leave):
                click.echo(text.printable(line), stream)
            async with live_view(run.store, stream, seen):
                yield

    with Store(folder) as store:
        seen = store.events.last_id() if store.settings.running_since else 0
        listening = _release_starter if options.until_clients_leave else lambda: None
        run_until_signalled(lambda: lifecycle.hold(store, options, front, output.aside, listening))
        _summary(store, as_json)


def bridge(
    task: str,
    extras: tuple[str, ...],
    include: tuple[str, ...],
    run_dir: Path | None,
    options: Options,
    flags: list[str],
    name: str | None,
    workspace: Path | None,
    earlier: Path | None,
) -> None:
    if name:
        check_name(name)
    server = SharedServer(_load(task, extras, include, options), run_dir, flags, earlier, options.coevolution)
    if server.warning:
        output.aside(f"Warning: {server.warning}")
    with Store(server.folder) as store:
        with suppress(KeyboardInterrupt):
            anyio.run(Bridge(server, store, name, workspace).serve)
        server.leave(store)


def _load(task: str, extras: tuple[str, ...], include: tuple[str, ...], options: Options) -> TaskSource | Stream:
    if options.coevolution is not None:
        revised(None, options.coevolution)
    if (stream := load_stream(task, extras)) is None:
        return load_task(task, extras, include)
    if include:
        raise CoralError(f"{stream.name} is a stream. Instead of --include, add 'include' to the task that needs it.")
    if options.coevolution is None:
        raise CoralError(f"{stream.name} is a stream of problems, which teams work through. Add --coevolve.")
    return stream


def _release_starter() -> None:
    """Tell the stdio bridge that started this server that it listens, and from then on write to the log."""
    os.write(1, b"listening\n")
    os.dup2(2, 1)


def _banner(run: lifecycle.Run, watched: bool) -> list[str]:
    found = status(run.store)
    seed = run.store.attempts.get(run.store.tasks.first().seed)
    problems = run.store.problems.count()
    about = f"a stream of {text.plural(problems, 'problem')}" if problems else found["direction"]
    lines = [f"Run      {found['run']}", f"Task     {found['task']} ({about})"]
    lines += [f"Server   {found['url']}", f"Sandbox  {found['sandbox']}", *(f"Not kept {gap}" for gap in found["gaps"])]
    lines += [f"Watch    {link(run.store)}"] if watched else []  # Otherwise this goes to a log, which gets no token.
    lines += [f"Agents   {line}" for line in run.banner]
    if seed.score is None and not problems:
        lines += [f"Warning  The seed has no score ({seed.status}). {text.one_line(seed.feedback, 300)}"]
    if not any(agent.spawned for agent in run.store.agents.all()):
        lines += [f"Admit a client with: coral-mcp invite {_shown(run.store.folder.path)} --name NAME"]
    return [*lines, ""]


def _summary(store: Store, as_json: bool) -> None:
    found, reason = status(store), store.settings.stop_reason
    if as_json:
        output.say_json(found | {"solution": str(store.folder.best) if found["best"] else None})
    else:
        output.say(f"\nThe run has stopped: {found['reason']}.")
        fields = [("Progress", output.progress_of(found)), output.result_field(found), *output.spend_fields(found)]
        fields += [("Solution", _shown(store.folder.best))] if found["best"] else []
        more = " with a higher limit" if reason and reason.is_limit else ""
        if reason != StopReason.STREAM_FINISHED:
            fields.append(("Carry on", f"coral-mcp resume {_shown(store.folder.path)}{more}"))
        output.say_fields(fields)
        _held_out(store, found["final"])
    parked = [agent for agent in found["agents"] if agent["state"] == "parked"]
    for agent in parked:
        output.aside(f"{agent['name']} is parked: {agent['reason']}")
    if parked and reason == StopReason.NO_AGENTS:
        raise click.exceptions.Exit(1)


def _held_out(store: Store, rows: list[dict[str, Any]]) -> None:
    if rows:
        output.say()
        output.say_held_out(rows)
    elif store.tasks.first().spec.grader.final and not store.problems.count():
        output.say(f"\nFor the held-out grading: coral-mcp final {_shown(store.folder.path)}")


def _shown(path: Path) -> str:
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
