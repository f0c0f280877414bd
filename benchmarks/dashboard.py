"""How soon the overview of a very large run is usable, and what an open one costs grading.

Run it from the repository's root: python -m benchmarks.dashboard
"""

import itertools
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import anyio
import click

from coral_mcp.concurrency import in_thread
from coral_mcp.dashboard.link import link
from coral_mcp.run import control, members
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support.browser import chromium
from tests.support.live import connect, live_run
from tests.support.runs import COMMAND, environment, eventually

AGENTS = [f"agent-{number}" for number in range(1, 9)]
NIGHT = 8 * 3600
LOADS = 5
_values = itertools.count(2)


def fill(store, count):
    """Synthetic rows over a night, each with a model request. They share the seed's files."""
    seed, chance, began = store.attempts.get(0), random.Random(0), time.time() - NIGHT
    best, leader = seed.score, seed.number
    with store.transaction():
        store.db.execute("UPDATE attempts SET submitted = ?, graded = ?", began, began)
        store.db.execute("UPDATE periods SET started = ?", began)
        for number in range(1, count + 1):
            agent, when = chance.choice(AGENTS), began + NIGHT * number / count
            record = chance.random() < 0.5 / number**0.5
            score = best + (chance.random() / number**0.5 if record else -chance.expovariate(5))
            row = {"number": number, "task": seed.task, "agent": agent, "title": f"Idea {number}", "parent": leader}
            row |= {"tree": seed.tree, "commit": seed.commit, "status": "improved" if record else "regressed"}
            row |= {"score": score, "merit": score, "record": record, "counted": 1, "submitted": when, "graded": when}
            store.db.insert("attempts", row | {"feedback": "Feedback. " * 10, "metrics": json.dumps({"size": number})})
            zeros = dict.fromkeys(("cache_read", "cache_write", "reasoning", "estimated", "in_flight"), 0)
            request = {"created": when, "agent": agent, "brand": "outside", "model": "m", "source": "gateway"}
            store.db.insert("spend", request | zeros | {"input": 900, "output": 100, "cost": 0.001})
            best, leader = (score, number) if record else (best, leader)


async def load(browser, store):
    """With an empty cache, until the chart's points are painted."""
    page = await browser.new_page()
    began = time.perf_counter()
    await page.goto(link(store), wait_until="commit")
    await page.wait_for_function("() => document.querySelector('#progress-chart .point')")
    await page.evaluate("() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    return page, time.perf_counter() - began


async def latencies(member, seconds):
    """From `submit_attempt` to its grade, one attempt after another."""
    found, end = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        assert (await member.score(-next(_values)))["score"] is not None
        found.append(1000 * (time.perf_counter() - began))
    return found


async def measure(store, seconds):
    agent = store.agents.get(AGENTS[0])
    address = {"url": store.settings.get("url"), "workspace": store.agents.workspace(agent).path}
    async with chromium() as browser, connect(name=agent.name, token=agent.token, **address) as member:
        await latencies(member, 1)
        times = []
        for _ in range(LOADS):
            page, took = await load(browser, store)
            times.append(took)
            await page.close()
        print("Overview usable after:", ", ".join(f"{each:.2f} s" for each in times))
        found, updates = {"closed": [], "open": []}, []
        for _ in range(2):
            found["closed"] += await latencies(member, seconds)
            page, _ = await load(browser, store)
            page.on("response", lambda response: updates.append(response.url))
            found["open"] += await latencies(member, seconds)
            await page.close()
    for name, each in found.items():
        figures = statistics.median(each), statistics.mean(each), statistics.quantiles(each, n=20)[-1], max(each)
        print(
            f"Dashboard {name}: {len(each)} gradings;",
            "median {:.0f}, mean {:.0f}, p95 {:.0f}, max {:.0f} ms".format(*figures),
        )
    print("Updates of the open page:", len(updates))


async def benchmark(folder, attempts, seconds):
    async with live_run(folder) as live:
        for name in AGENTS:
            members.admit(live.store, name)
    with Store(RunFolder.find(folder / "run")) as store:
        fill(store, attempts)
        command = [*COMMAND, "resume", str(store.folder.path)]
        with await in_thread(subprocess.Popen, command, env=environment(), stdout=subprocess.DEVNULL):
            try:
                await in_thread(eventually, lambda: store.settings.state == "running")
                await measure(store, seconds)
            finally:
                control.stop(store)


@click.command(help=__doc__)
@click.option("--attempts", type=click.IntRange(1), default=100_000, show_default=True)
@click.option(
    "--seconds", type=click.IntRange(2), default=20, show_default=True, help="Of each of four spells of grading."
)
def main(attempts, seconds):
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(benchmark, Path(folder), attempts, seconds)


if __name__ == "__main__":
    main()
