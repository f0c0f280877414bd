"""One run of the real server, on one seed's stream, with one setting of the switches."""

import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from benchmarks.coevolution import supervisor
from benchmarks.coevolution.world import World
from coral_mcp import Run, RunConfig
from coral_mcp.run import lifecycle
from coral_mcp.server.http import serve_http
from coral_mcp.store.store import Store

POOL = 20
FULL, FLOOR = "everything on", "random teams"
VARIANTS: Mapping[str, Mapping[str, object]] = {
    FULL: {},
    "no dreaming": {"dreams": False},
    "broadcast": {"routing": "broadcast"},
    FLOOR: {"teams": "random"},
    "always voting": {"structure": "voting"},
    "no lifecycle": {"lifecycle": False},
}
_BRAND = Path(__file__).with_name("simulated.yaml")
_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Trial:
    variant: str
    seed: int
    problems: int


@dataclass(frozen=True)
class Result:
    variant: str
    seed: int
    problems: int
    reward: float
    late_reward: float
    """Over the last third."""
    specialization: float | None
    """The mean over full windows, if there was one."""
    steps: float
    """For each problem."""
    pool: int
    counts: Mapping[str, int]
    """How often each mechanism acted."""
    seconds: float

    @property
    def trial(self) -> Trial:
        return Trial(self.variant, self.seed, self.problems)


def measure(trial: Trial) -> Result:
    world, started = World(trial.seed), time.monotonic()
    settings = {"seed": trial.seed, **VARIANTS[trial.variant]}
    config = RunConfig(sandbox="process", agents=f"{_BRAND}:{POOL}", coevolution=settings)
    place = _MEMORY if os.access(_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="coral-simulation-", dir=place) as scratch:
        world.write_stream(file := Path(scratch, "simulated.jsonl"), trial.problems)
        with Run.create(file, config, Path(scratch, "run")) as run:
            store, players = run._store, partial(supervisor.play, world)
            front = partial(serve_http, run)
            server = lifecycle.Server(
                store, run._workspaces, run._presence, config, front, lambda line: None, supervise=players
            )
            anyio.run(server.run)
            return _result(trial, run, store, time.monotonic() - started)


def _result(trial: Trial, run: Run, store: Store, seconds: float) -> Result:
    pool = run.views.status()["competence"]
    outcomes = store.db.tuples("SELECT number, reward, specialization FROM outcomes ORDER BY number")
    steps = dict(store.db.tuples("SELECT state, count(*) FROM steps GROUP BY state"))
    if len(outcomes) != trial.problems or steps.keys() != {"answered"}:
        raise RuntimeError(f"{trial} ended with {len(outcomes)} rewards, and these steps: {steps}")
    rewards = [reward for _, reward, _ in outcomes]
    indices = [index for number, _, index in outcomes if number >= pool["specialization"]["window"]]
    return Result(
        **vars(trial),
        reward=statistics.fmean(rewards),
        late_reward=statistics.fmean(rewards[2 * len(rewards) // 3 :]),
        specialization=statistics.fmean(indices) if indices else None,
        steps=steps["answered"] / trial.problems,
        pool=sum(each["state"] != "removed" for each in pool["members"]),
        counts=_counts(pool),
        seconds=seconds,
    )


def _counts(pool: Mapping[str, Any]) -> dict[str, int]:
    return {
        **{name: pool["dream_totals"][name] for name in ("dreams", "insights", "verified")},
        "taught": sum(each["insights"] for each in pool["taught"]),
        **Counter[str](each["operator"] for each in pool["decisions"]),
        **{structure: each["count"] for structure, each in pool["rounds"]["structures"].items()},
    }
