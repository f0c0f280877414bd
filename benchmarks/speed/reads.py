"""The measures that are taken on the large run."""

import random
import statistics
import time
from contextlib import AsyncExitStack

import anyio
import click
from mcp import MCPError

from benchmarks.speed.floors import call_seconds, empty_call, process_seconds, python_start
from benchmarks.speed.served import submit_to_score
from benchmarks.speed.synthetic import AGENTS
from benchmarks.speed.table import Row, ms
from benchmarks.speed.words import Words
from tests.support.runs import COMMAND, environment

VIEWS = ("best", "recent", "agents", "pareto")
QUERIES = ("rare", "common", "several")
SUBMISSION_EVERY = 20
# A second objective gives the `pareto` view its work.
SETTINGS = {
    "grade": """
        from coral_mcp.grader import Score

        def grade(submission):
            return Score(submission.call('solution:run'), metrics={'size': 1000})
    """,
    "objectives": {"size": "minimize"},
}


def some_read(chance, words, size):
    """A tool and its arguments."""
    return chance.choice(
        [
            ("read_leaderboard", {"view": chance.choice(VIEWS)}),
            ("search_knowledge", {"query": words.query(chance.choice(QUERIES))}),
            ("read_attempt", {"attempt": f"a{chance.randint(1, size.attempts)}"}),
            ("read_note", {"note": f"n{chance.randint(1, size.notes)}"}),
            ("read_task", {}),
        ]
    )


async def _beside_empty_calls(run, tool, kinds, count):
    """Medians for each kind of arguments, and for the empty calls that were made in between."""
    times, floors = {kind: [] for kind in kinds}, []
    async with empty_call() as empty, run.join(AGENTS[0]) as member:
        for _ in range(count):
            for kind, arguments in kinds.items():
                floors.append(await empty())
                times[kind].append(await call_seconds(member, tool, **arguments()))
    return {kind: statistics.median(each) for kind, each in times.items()}, statistics.median(floors)


def _slowest_kind(name, measure, allowed, medians, floor):
    listed = ", ".join(f"{kind} {ms(took)}" for kind, took in medians.items())
    ratio = max(medians.values()) / floor
    figure, values = f"{listed}; at most {ratio:.1f} x", medians | {"empty_call": floor}
    return Row(name, measure, f"{allowed} x an empty call", figure, f"empty call {ms(floor)}", ratio <= allowed, values)


async def leaderboard(run, size):
    kinds = {view: lambda view=view: {"view": view} for view in VIEWS}
    found = await _beside_empty_calls(run, "read_leaderboard", kinds, size.calls)
    return _slowest_kind("leaderboard", f"`read_leaderboard` at {size.attempts:,} attempts", 3, *found)


async def search(run, size):
    words = Words(1)
    kinds = {kind: lambda kind=kind: {"query": words.query(kind)} for kind in QUERIES} | {"no query": dict}
    found = await _beside_empty_calls(run, "search_knowledge", kinds, size.calls)
    return _slowest_kind(
        "search", f"`search_knowledge` at {size.notes:,} notes and {size.attempts:,} attempts", 10, *found
    )


async def clients(run, size):
    """A call is timed from when it was due, so that a slow one cannot hide those behind it."""
    chance, words, reads, errors = random.Random(2), Words(2), [], []

    async def call_each_second(member, index, began):
        for second in range(int(2.5 * size.spell)):
            due = began + second
            await anyio.sleep(max(due - time.perf_counter(), 0))
            try:
                if (index + second) % SUBMISSION_EVERY:
                    tool, arguments = some_read(chance, words, size)
                    await member.call(tool, **arguments)
                    reads.append(time.perf_counter() - due)
                else:
                    await submit_to_score(member)
            except (AssertionError, MCPError) as error:  # A refusal, a missing score, or a failed request.
                errors.append(error)
                click.echo(f"A call failed: {error!r}", err=True)

    async with AsyncExitStack() as stack:
        members = [await stack.enter_async_context(run.join(f"client-{index}")) for index in range(size.clients)]
        for member in members:  # A client lists the tools with its first call.
            await member.call("read_leaderboard", view="pareto")
        async with anyio.create_task_group() as tasks:
            for index, member in enumerate(members):
                tasks.start_soon(call_each_second, member, index, time.perf_counter() + chance.random())
    async with empty_call() as empty:
        floor = statistics.median([await empty() for _ in range(size.calls)])
    median, high = statistics.median(reads), statistics.quantiles(reads, n=20)[-1]
    return Row(
        "clients",
        f"{size.clients} clients, each a call a second, one in {SUBMISSION_EVERY} a submission",
        "no errors",
        f"{len(errors)} errors; 95% of {len(reads):,} reads under {ms(high)}, median {ms(median)}",
        f"empty call {ms(floor)}",
        not errors,
        {"errors": len(errors), "reads": len(reads), "median": median, "p95": high, "empty_call": floor},
    )


async def idle(run, size):
    """After the other reads, so that the memory includes what they left behind."""
    await anyio.sleep(3 * size.pause)
    cpu = run.cpu_seconds()
    await anyio.sleep(size.spell)
    share, megabytes = (run.cpu_seconds() - cpu) / size.spell, run.resident_bytes() / 10**6
    return Row(
        "idle",
        f"Idle server at {size.attempts:,} attempts",
        "under 1% of a core, and 250 MB",
        f"{share:.1%} of a core, and {megabytes:.0f} MB",
        met=share < 0.01 and megabytes < 250,
        values={"core": share, "megabytes": megabytes},
    )


async def command(run, size):
    words = [*COMMAND, "leaderboard", run.store.folder.path]
    pairs = [(process_seconds(words, env=environment()), python_start()) for _ in range(size.submissions)]
    took, floor = map(statistics.median, zip(*pairs, strict=True))
    return Row(
        "command",
        f"`coral-mcp leaderboard` at {size.attempts:,} attempts, whole process",
        "under 300 ms",
        ms(took),
        f"Python start {ms(floor)}",
        took < 0.3,
        {"seconds": took, "python_start": floor},
    )
