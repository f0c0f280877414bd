"""The measures that depend on the back end: one submission, many at once, and a large workspace."""

import random
import statistics
import time
from contextlib import AsyncExitStack

import anyio

from benchmarks.speed.floors import python_start
from benchmarks.speed.served import submit_to_acknowledgement, submit_to_score
from benchmarks.speed.synthetic import AGENTS
from benchmarks.speed.table import Row, ms
from tests.support.runs import write_files

RATE = 10.6
"""Attempts a second under bubblewrap: twice the 5.3 of CORAL, the reference."""
FILES_PER_FOLDER = 100


def heading(name, sandbox, size):
    """The name, measure and target of a row, which one that is not measured has too."""
    if name == "submit":
        return name, f"Submit to score, {sandbox}", f"{_starts_allowed(sandbox)} x a Python start"
    if name == "throughput":
        target = f"{RATE} a second" if sandbox == "bubblewrap" else ""
        return name, f"{len(AGENTS)} agents submitting back to back, {sandbox}", target
    measure = f"One file changed of {size.files:,} and {size.megabytes} MB, {sandbox}"
    return name, measure, ""


def _starts_allowed(sandbox):
    return 15 if sandbox == "docker" else 8


async def submit(run, sandbox, size):
    times = []
    async with run.join("alone") as member:
        await submit_to_score(member)
        for _ in range(size.submissions):
            await anyio.sleep(size.pause)
            times.append(await submit_to_score(member))
        await anyio.sleep(size.pause)  # The server is starting the next sandboxes, which would raise the floor.
        starts = [python_start() for _ in range(3 * size.submissions)]
    took, floor = statistics.median(times), statistics.median(starts)
    return Row(
        *heading("submit", sandbox, size),
        f"{ms(took)}, {took / floor:.1f} x",
        f"Python start {ms(floor)}",
        took <= _starts_allowed(sandbox) * floor,
        {"seconds": took, "slowest": max(times), "python_start": floor},
    )


async def throughput(run, sandbox, size):
    """The first two seconds are left out, since they use sandboxes that were started beforehand."""
    floor, ends = statistics.median(python_start() for _ in range(3 * size.submissions)), []

    async def keep_submitting(member, end):
        while time.perf_counter() < end:
            await submit_to_score(member)
            ends.append(time.perf_counter())

    async with AsyncExitStack() as stack:
        members = [await stack.enter_async_context(run.join(name)) for name in AGENTS]
        began, cpu = time.perf_counter() + 2 * size.pause, run.cpu_seconds()
        async with anyio.create_task_group() as tasks:
            for member in members:
                tasks.start_soon(keep_submitting, member, began + size.spell)
        cpu = (run.cpu_seconds() - cpu) / len(ends)
    rate = sum(began <= end < began + size.spell for end in ends) / size.spell
    return Row(
        *heading("throughput", sandbox, size),
        f"{rate:.1f} a second, with {ms(cpu)} of the server's CPU each",
        f"Python start {ms(floor)}",
        rate >= RATE if sandbox == "bubblewrap" else None,
        {"per_second": rate, "server_cpu": cpu, "python_start": floor},
    )


async def workspace(run, sandbox, size):
    async with run.join("tiny") as tiny, run.join("large") as large:
        _add_noise(large.workspace, size)
        tiny_score, tiny_ack, _ = await _one_file_changed(tiny, size)
        score, ack, first = await _one_file_changed(large, size)
    return Row(
        *heading("workspace", sandbox, size),
        f"{ms(score)} to the score; {ms(ack)} to the acknowledgement",
        f"tiny: {ms(tiny_score)}; {ms(tiny_ack)}",
        None,
        {"score": score, "acknowledged": ack, "first": first, "tiny_score": tiny_score, "tiny_acknowledged": tiny_ack},
    )


def _add_noise(folder, size):
    """Random bytes, which neither compress nor repeat."""
    chance, length = random.Random(0), size.megabytes * 10**6 // size.files
    for number in range(size.files):
        write_files(folder, {f"assets/{number // FILES_PER_FOLDER}/{number}.dat": chance.randbytes(length)})


async def _one_file_changed(member, size):
    """Medians to the score and to the acknowledgement, and the time of the first submission, in which all is new."""
    began = time.perf_counter()
    await member.score(f"-1.5  # {member.name}", wait_seconds=600)
    first, scores, acknowledgements = time.perf_counter() - began, [], []
    for _ in range(size.submissions // 2 + 1):
        await anyio.sleep(size.pause)
        scores.append(await submit_to_score(member))
    for _ in range(size.submissions // 3):
        await anyio.sleep(size.pause)
        acknowledged, attempt = await submit_to_acknowledgement(member)
        acknowledgements.append(acknowledged)
        assert (await member.data("read_attempt", attempt=attempt))["score"] is not None
    return statistics.median(scores), statistics.median(acknowledgements), first
