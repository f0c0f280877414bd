"""Scripted members of a co-evolving pool, as real MCP clients."""

import json
import re
import sqlite3
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace

import anyio
from mcp.shared.exceptions import ConnectionClosedError

from coral_mcp.concurrency import task_group
from tests.support.live import live_run

INSIGHT = "Carry the remainder through every stage."
_HEAD = re.compile(r"# Step (t\d+): (\w+)")


@dataclass(frozen=True)
class Asked:
    agent: str
    step: str
    phase: str
    prompt: str

    @classmethod
    def read(cls, agent, text):
        return cls(agent, *found.groups(), text) if (found := _HEAD.search(text)) else None


def write_stream(folder, count=1, niches=("sums",)):
    """The answer to each problem is 4242."""
    lines = [
        {"id": f"q{number}", "niche": niches[number % len(niches)], "problem": f"Riddle {number}?", "answer": "4242"}
        for number in range(count)
    ]
    (path := folder / "riddles.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


def usual(asked):
    """A member that is right only when it has the insight before it."""
    draft = {"text": f"work of {asked.agent}", "answer": "4242" if INSIGHT in asked.prompt else "7"}
    return {
        "choose": {"choice": "voting"},
        "vote": {"choice": "A"},
        "decide": {"choice": "A"},
        "criticise": {"choice": "accept", "text": f"verdict of {asked.agent}"},
        "split": {"items": ["the first half", "the second half"]},
        "evaluate": {"text": "It went as it went."},
        "reflect": {"text": f"diagnosis of {asked.agent}"},
        "contrast": {"text": f"contrast of {asked.agent}"},
        "imagine": {"items": [f"strategy of {asked.agent}"]},
        "debate": {"text": f"argument of {asked.agent}", "items": ["1"]},
        "crystallize": {"items": [INSIGHT]},
    }.get(asked.phase, draft)


@dataclass
class Tables:
    """Reads co-evolution's documented tables, as a user's script would. A row's columns are attributes."""

    run_dir: object

    def rows(self, sql, *values):
        with closing(sqlite3.connect(f"file:{self.run_dir}/run.db?mode=ro", uri=True)) as db:
            db.row_factory = sqlite3.Row
            return [SimpleNamespace(**row) for row in db.execute(sql, values)]

    def meetings(self, where="1", *values):
        """Oldest first."""
        found = self.rows(f"SELECT * FROM meetings WHERE {where} ORDER BY id", *values)
        for each in found:
            each.team = json.loads(each.team)
        return found

    def rounds(self):
        return self.meetings("kind = 'round'")

    def dreams(self):
        return self.meetings("kind = 'dream'")

    def meeting(self, number):
        return self.meetings("id = ?", number)[0]

    def open_meeting(self):
        return next(iter(self.meetings("ended IS NULL")), None)

    def steps(self, meeting):
        return self.rows("SELECT * FROM steps WHERE meeting = ? ORDER BY id", meeting.id)

    def open_step(self, agent):
        return next(iter(self.rows("SELECT * FROM steps WHERE agent = ? AND state = 'open'", agent)), None)

    def outcomes(self):
        return self.rows("SELECT * FROM outcomes ORDER BY number")

    def lessons(self, agent):
        return self.rows("SELECT * FROM lessons WHERE agent = ? ORDER BY id", agent)

    def insights(self):
        return self.rows("SELECT * FROM insights ORDER BY id")

    def decisions(self):
        return self.rows("SELECT * FROM decisions ORDER BY id")

    def competence(self, niche):
        """Each member's value and number of tasks."""
        found = self.rows("SELECT * FROM competence WHERE niche = ?", niche)
        return {each.agent: (each.value, each.tasks) for each in found}

    def rewards(self, agent):
        sql = "SELECT reward FROM rewards JOIN outcomes ON number = outcome WHERE agent = ? ORDER BY outcome"
        return [each.reward for each in self.rows(sql, agent)]

    def misses(self, agent):
        return sum(each.misses for each in self.rows("SELECT misses FROM members WHERE agent = ?", agent))


@dataclass
class PoolRun(Tables):
    live: object
    script: object
    """From an `Asked` to what differs from the usual answer, or to None for silence."""
    members: dict = field(default_factory=dict)
    asked: list = field(default_factory=list)

    @property
    def run(self):
        return self.live.run

    async def until_outcomes(self, count):
        await self.until(lambda: len(self.outcomes()) == count)

    def of(self, phase):
        return [each for each in self.asked if each.phase == phase]

    async def until(self, look):
        with anyio.fail_after(60):
            return await self._wait(look, "meetings", "pool", "run", "attempts", "agents")

    async def _wait(self, look, *topics):
        with self.run.views.watch(*topics) as watch:
            while not (found := look()):
                await watch.changed()
        return found

    async def play(self, until):
        """All answer their steps until `until` holds."""
        async with task_group() as tasks:
            for member in self.members.values():
                tasks.start_soon(self._play, member)
            await self.until(until)
            tasks.cancel_scope.cancel()

    async def play_to_the_end(self):
        await self.play(lambda: self.run.views.state() in ("finishing", "stopped"))

    async def _play(self, member):
        seen = 0

        def new_step():
            return (step := self.open_step(member.name)) and step.id > seen and step

        while True:
            seen = (await self._wait(new_step, f"steps:{member.name}")).id
            # A call that is cut off would spoil the client for later ones. A run that ends does cut it off.
            with anyio.CancelScope(shield=True), suppress(ConnectionClosedError):
                if asked := Asked.read(member.name, await member.text("read_step", wait_seconds=0)):
                    self.asked.append(asked)
                    if (changes := self.script(asked)) is not None:
                        await member.call("answer_step", step=asked.step, **usual(asked) | changes)


@asynccontextmanager
async def pool_run(folder, names="abc", script=lambda asked: {}, *, rules=None, **run):
    """Outside clients with one-letter names. `task` may be a stream."""
    rules = {"quorum": len(names)} | (rules or {})
    async with live_run(folder, options={"coevolution": rules} | run.pop("options", {}), **run) as live:
        pool = PoolRun(live.run.path, live, script)
        for name in names:
            pool.members[name] = await live.join(name)
            await pool.members[name].call("read_task")
        yield pool
