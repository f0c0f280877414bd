"""How soon the overview of a very large run is usable, and what an open one costs grading.

Run it from the repository's root: python -m benchmarks.dashboard
"""

import statistics
import tempfile
import time
from pathlib import Path

import anyio
import click

from benchmarks.speed.served import large_run, submit_to_score
from benchmarks.speed.synthetic import AGENTS
from coral_mcp import Run
from tests.support.browser import chromium

LOADS = 5


async def load(browser, link):
    """With an empty cache, until the chart's points are painted."""
    page = await browser.new_page()
    began = time.perf_counter()
    await page.goto(link, wait_until="commit")
    await page.wait_for_function("() => document.querySelector('#progress-chart .point')")
    await page.evaluate("() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    return page, time.perf_counter() - began


async def latencies(member, seconds):
    """From `submit_attempt` to its grade, one attempt after another."""
    found, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        found.append(1000 * await submit_to_score(member))
    return found


async def measure(run, seconds):
    link = Run.open(run.store.folder.path).dashboard_url()
    async with chromium() as browser, run.join(AGENTS[0]) as member:
        await latencies(member, 1)
        times = []
        for _ in range(LOADS):
            page, took = await load(browser, link)
            times.append(took)
            await page.close()
        print("Overview usable after:", ", ".join(f"{each:.2f} s" for each in times))
        found, updates = {"closed": [], "open": []}, []
        for _ in range(2):
            found["closed"] += await latencies(member, seconds)
            page, _ = await load(browser, link)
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


@click.command(help=__doc__)
@click.option("--attempts", type=click.IntRange(1), default=100_000, show_default=True)
@click.option(
    "--seconds", type=click.IntRange(2), default=20, show_default=True, help="Of each of four periods of grading."
)
def main(attempts, seconds):
    with (
        tempfile.TemporaryDirectory() as folder,
        large_run(Path(folder), "process", attempts, notes=0, grader={"workers": 1}) as run,
    ):
        anyio.run(measure, run, seconds)


if __name__ == "__main__":
    main()
