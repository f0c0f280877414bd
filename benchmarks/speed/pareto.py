"""The worst case of the `pareto` view: every attempt is on the front, and the process has not computed it before."""

import json
import random
import time

from benchmarks.speed.floors import call_seconds, process_seconds
from benchmarks.speed.served import new_run
from benchmarks.speed.table import Row, ms
from coral_mcp.analysis.results import Results
from coral_mcp.analysis.views import Views
from coral_mcp.dashboard import pages
from tests.support.runs import COMMAND, environment

OBJECTIVES = (2, 3, 6)
"""The score included."""


async def fronts(folder, size):
    return [await _front(folder / str(width), size.attempts // 10, width) for width in OBJECTIVES]


async def _front(folder, count, width):
    names = [f"metric_{index}" for index in range(1, width)]
    with new_run(folder, "process", objectives=dict.fromkeys(names, "maximize")) as run:
        async with run.join("ann") as member:
            await member.call("read_attempt", attempt="a0")  # Waits for the seed's grade.
            _fill(run.store, count, names)
            took = {"tool": await call_seconds(member, "read_leaderboard", view="pareto")}
        words = [*COMMAND, "leaderboard", run.store.folder.path, "--view", "pareto", "--limit", str(count)]
        took["command"] = process_seconds(words, env=environment())
        began = time.perf_counter()
        pages.render(Views(run.store, Results), "pareto", {})
        took["page"] = time.perf_counter() - began
        assert len(run.store.attempts.view("toy", "pareto", count + 1)) == count
    figure = ", ".join(f"{front} {ms(seconds)}" for front, seconds in took.items())
    measure = f"A Pareto front of {count:,} attempts with {width} objectives, from scratch"
    return Row("pareto", measure, "under 1 s", figure, met=max(took.values()) < 1, values=took)


def _fill(store, count, names):
    """Each attempt's objectives have the same sum, so none beats another. All beat the seed."""
    seed, chance = store.attempts.get(0), random.Random(0)
    with store.transaction():
        for number in range(1, count + 1):
            metrics = {name: chance.random() for name in names}
            score = 100 - sum(metrics.values())
            row = {"number": number, "task": seed.task, "agent": "ann", "title": "A trade-off", "parent": 0}
            row |= {"tree": seed.tree, "commit": seed.commit, "status": "regressed", "score": score, "merit": score}
            row |= {"counted": 1, "submitted": seed.graded, "graded": seed.graded, "metrics": json.dumps(metrics)}
            store.db.insert("attempts", row)
