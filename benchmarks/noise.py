"""Counts the false records among no-op edits, and the true 10% gains that are found, on a busy machine.

Run it from the repository's root: python -m benchmarks.noise FOLDER

Each result is added to FOLDER/results.jsonl as it comes. The same command again carries on.
"""

import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import anyio
import click

from benchmarks.speed.table import hardware
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.sandbox import BACKENDS
from tests.support.live import live_run
from tests.support.runs import write_files

NO_OP, GAIN = "no-op", "gain"
NO_OPS_PER_GAIN = 10

TASK = """
name: checksum
description: Make checksum faster.
direction: maximize
grader:
  use: speedup
  timeout: 5m
  options: {function: "solution:checksum"}
"""
INPUTS = """
def make(seed):
    return [seed, 100_000]
"""
# A tenth of the seed's rounds are thrown away, so an edit that drops them gives the same answer in 10% less time.
SOLUTION = """
# {comment}
def mix(value, rounds):
    for _ in range(rounds):
        value = (value * 48271 + 11) % 2147483647
    return value


def checksum(value, rounds):
    mix(value, {wasted})
    return mix(value, rounds * 9 // 10)
"""
BURSTS = """
import os, random, time
parent = os.getppid()
while os.getppid() == parent:
    until = time.monotonic() + random.expovariate(1)
    while time.monotonic() < until:
        pass
    time.sleep(random.expovariate(2))
"""


def source(kind):
    return SOLUTION.format(comment=secrets.token_hex(), wasted=0 if kind == GAIN else "rounds // 10")


def read(results):
    return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def edits_left(done, no_ops):
    """The kinds are interleaved, so that a part of the results is a fair sample."""
    plan = [*[NO_OP] * NO_OPS_PER_GAIN, GAIN] * (no_ops // NO_OPS_PER_GAIN)
    counts = Counter(row["kind"] for row in done)
    for kind in plan:
        counts[kind] -= 1
        if counts[kind] < 0:
            yield kind


async def submit_edits(edits, results, sandbox):
    with tempfile.TemporaryDirectory(prefix="run-", dir=results.parent) as name:
        task = Path(name, "task")
        write_files(task, {"task.yaml": TASK, "grader/inputs.py": INPUTS, "seed/solution.py": source(NO_OP)})
        async with live_run(Path(name), task=task, sandbox=sandbox) as live:
            agent = await live.join("editor")
            for kind in edits:
                began = time.monotonic()
                attempt = await agent.submit(source(kind))
                while attempt["status"] == "pending":
                    attempt = await agent.data("read_attempt", attempt=attempt["id"])
                row = {key: attempt.get(key) for key in ("status", "record", "score", "smallest_gain")}
                row |= {"kind": kind, "seconds": time.monotonic() - began, "load": os.getloadavg()[0]}
                with results.open("a") as file:
                    print(json.dumps(row | {"pairs": live.shown(attempt["id"])["pairs"]}), file=file)
                if kind == GAIN:  # The next gain must again be one of 10% over the best.
                    await in_thread(live.run.void, attempt["id"])


async def measure(edits, results, sandbox, runs):
    async with task_group() as tasks:
        for _ in range(runs):
            tasks.start_soon(submit_edits, edits, results, sandbox)


def table(rows):
    lines = [
        "| Edit | Attempts | Records | Target | Measured again | Pairs each | Mean time | Longest |",
        "|---" * 8 + "|",
    ]
    for kind, target in ((NO_OP, "at most 3 in 300"), (GAIN, "at least 9 in 10")):
        if found := [row for row in rows if row["kind"] == kind]:
            pairs, seconds = [len(row["pairs"]) for row in found if row["pairs"]], [row["seconds"] for row in found]
            cells = [kind, len(found), sum(row["record"] for row in found), target, len(pairs)]
            cells += [
                f"{statistics.fmean(pairs or [0]):.1f}",
                f"{statistics.fmean(seconds):.0f} s",
                f"{max(seconds):.0f} s",
            ]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    loads = [row["load"] for row in rows] or [0]
    load = f"{statistics.fmean(loads):.1f}, from {min(loads):.1f} to {max(loads):.1f}"
    return "\n".join([*lines, "", f"The load average was {load}."])


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--no-ops", default=300, show_default=True, help="No-op edits. A true gain follows every tenth.")
@click.option("--runs", default=1, show_default=True, help="Runs that share the edits, and add to each other's load.")
@click.option("--busy", default=os.cpu_count(), help="Processes that compute in random bursts. Default: one a core.")
@click.option("--sandbox", default="bubblewrap", show_default=True, type=click.Choice(list(BACKENDS)))
@click.option("--report", is_flag=True, help="Only print the results so far.")
def main(folder, no_ops, runs, busy, sandbox, report):
    results = folder / "results.jsonl"
    if not report:
        folder.mkdir(parents=True, exist_ok=True)
        click.echo(hardware())
        with ExitStack() as processes:
            for _ in range(busy):
                processes.callback(processes.enter_context(subprocess.Popen([sys.executable, "-c", BURSTS])).kill)
            anyio.run(measure, edits_left(read(results), no_ops), results, sandbox, runs)
    click.echo(table(read(results)))


if __name__ == "__main__":
    main()
