"""Takes the chosen measures, one after another, with one server for each back end and one for the large run."""

import shutil

import click

from benchmarks.speed import grading, install, limit, pareto, reads
from benchmarks.speed.served import large_run, new_run
from benchmarks.speed.table import not_measured
from coral_mcp.concurrency import task_group
from coral_mcp.sandbox.backends import probe

SANDBOXES = ("bubblewrap", "process", "docker")
_PER_BACK_END = {"submit": grading.submit, "throughput": grading.throughput, "workspace": grading.workspace}
_ON_THE_LARGE_RUN = {
    "leaderboard": reads.leaderboard,
    "search": reads.search,
    "clients": reads.clients,
    "idle": reads.idle,
    "command": reads.command,
}
MEASURES = (*_PER_BACK_END, *_ON_THE_LARGE_RUN, "pareto", "install", "limit")


async def measure(folder, size, chosen, sandboxes):
    async with task_group():  # Or a failure would be lost in an exception group for each open client.
        return await _measure(folder, size, chosen, sandboxes)


async def _measure(folder, size, chosen, sandboxes):
    rows = []
    for sandbox in sandboxes:
        if names := [name for name in _PER_BACK_END if name in chosen]:
            rows += await _with_back_end(folder / sandbox, size, names, sandbox)
    if names := [name for name in (*_ON_THE_LARGE_RUN, "limit") if name in chosen]:
        rows += await _with_large_run(folder / "large", size, names, sandboxes)
    if "pareto" in chosen:
        _say("pareto")
        rows += await pareto.fronts(folder / "pareto", size)
    if "install" in chosen:
        _say("install")
        rows.append(install.install(folder))
    return sorted(rows, key=lambda row: MEASURES.index(row.name))


async def _with_back_end(folder, size, names, sandbox):
    if reason := await probe(sandbox):
        return [not_measured(*grading.heading(name, sandbox, size), reason) for name in names]
    rows = []
    with new_run(folder, sandbox) as run:
        for name in names:
            _say(f"{name}, {sandbox}")
            rows.append(await _PER_BACK_END[name](run, sandbox, size))
    shutil.rmtree(folder, ignore_errors=True)
    return rows


async def _with_large_run(folder, size, names, sandboxes):
    """It is graded by the first back end that works."""
    for sandbox in sandboxes:
        if not (reason := await probe(sandbox)):
            break
    else:
        return [not_measured(name, name, "", reason) for name in names]
    _say(f"a run of {size.attempts:,} attempts, {sandbox}")
    rows = []
    with large_run(folder, sandbox, size.attempts, size.notes, **reads.SETTINGS, **limit.SETTINGS) as run:
        for name in names:
            _say(name)
            rows += limit.limit(run, size) if name == "limit" else [await _ON_THE_LARGE_RUN[name](run, size)]
    return rows


def _say(what):
    click.echo(f"Measuring: {what}", err=True)
