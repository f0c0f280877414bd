"""Labels for the steps of a round or dream: what each stage is, and what a vote was for."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from coral_mcp import text
from coral_mcp.analysis.leaderboard import answer_rows
from coral_mcp.coevolution import figures, queries, summary
from coral_mcp.coevolution.figures import dream_costs
from coral_mcp.coevolution.queries import reward_for
from coral_mcp.coevolution.tables import Meeting, Step
from coral_mcp.errors import CoralError
from coral_mcp.store.store import Store
from coral_mcp.workspace import diff

_TITLES = {
    "choose": "Choose a structure",
    "solve": "Solve alone",
    "rebut": "Debate, round {round}",
    "vote": "Vote on the drafts",
    "decide": "The leader decides",
    "debate": "Debate the strategies",
    "verify": "Verify, try {round}",
}


def stage_titles(steps: Sequence[Step]) -> dict[int, str]:
    phases = {step.stage: step.phase for step in steps}
    return {
        stage: _TITLES.get(phase, phase.capitalize()).format(
            round=sum(earlier <= stage and name == phase for earlier, name in phases.items())
        )
        for stage, phase in phases.items()
    }


def ballot(steps: Sequence[Step], team: Sequence[str]) -> dict[str, Step]:
    """The draft that each letter of a vote stood for, in the order of `coevolution.structures`."""
    if not any(step.phase in ("vote", "decide") for step in steps):
        return {}
    latest = {step.agent: step for step in steps if step.phase in ("solve", "rebut") and step.tree}
    drafts = sorted((latest[name] for name in team if name in latest), key=lambda step: step.tree or "")
    return dict(zip(ascii_uppercase, drafts, strict=False))


def strategies(steps: Sequence[Step]) -> dict[str, str]:
    """The strategy that each number of a dream's debate stood for."""
    proposed = dict.fromkeys(item for step in steps if step.phase == "imagine" for item in step.items)
    return {str(number): item for number, item in enumerate(proposed, 1)}


# The pages of a co-evolving run: the pool, its meetings, and a stream's answers.


MAX_NICHES = 24
MAX_FAMILY = 200
MAX_DRAFT = 20_000
LATEST = 10

Context = dict[str, Any]


def coevolution(store: Store, run: Mapping[str, Any]) -> Context:
    if not (pool := run.get("competence")):
        raise CoralError("This run does not co-evolve. Start one that does with 'coral-mcp run --coevolve'.")
    family, rounds = pool["family"], queries.meetings(store, "round", LATEST)
    crowded = len(family) > MAX_FAMILY
    decisions: dict[str, list[Any]] = {}
    for each in pool["decisions"]:
        decisions.setdefault(each["member"], []).append(each)
    return {
        "pool": pool,
        "niches": summary.main_niches(pool, MAX_NICHES),
        "family": [each for each in family if not each["fate"]] if crowded else family,
        "crowded": crowded,
        "decisions": decisions,
        "rounds": rounds,
        "results": results(store, rounds),
    }


def results(store: Store, meetings: Sequence[Meeting]) -> dict[int, Context]:
    """By id, what each rewarded round is worth as its attempt stands now. Only a stream's reward follows a void."""
    found = {}
    for each in meetings:
        if each.attempt is not None and each.reward is not None:
            attempt = store.attempts.get(each.attempt)
            reward = reward_for(store, store.problems.get(each.problem), attempt) if each.problem else each.reward
            found[each.id] = {"void": attempt.status == "void", "reward": reward}
    return found


def meeting(store: Store, reference: str) -> Context:
    found = queries.meeting_named(store, reference)
    steps, seed = store.meetings.steps(found.id), store.tasks.get(found.task).seed
    return {
        "meeting": found,
        "steps": steps,
        "drafts": {step.id: _draft(store, step.parent or seed, step.tree) for step in steps if step.tree},
        "insights": [(each, queries.teachings(store, each.id)) for each in store.memory.insights(found.id)],
        "dreams": queries.dreams_after(store, found.id),
        "cost": dream_costs(store).get(found.id) if found.kind == "dream" else None,
        "results": results(store, [found]),
        "titles": stage_titles(steps),
        "ballot": ballot(steps, found.team),
        "strategies": strategies(steps),
    }


def _draft(store: Store, parent: int, tree: str) -> str:
    old, new = (diff.FileSet.stored(store.snapshots, each) for each in (store.attempts.get(parent).tree, tree))
    return text.cut(diff.unified(old, new), MAX_DRAFT)


def stream_overview(store: Store) -> Context:
    done, window = figures.answers(store), (store.settings.coevolution or {}).get("anchor_window", 32)
    return {
        "template": "stream",
        "now": store.meetings.current(),
        "rewards": figures.reward_history([each.reward for each in done], window),
        "window": window,
        "answers": answer_rows(store, done[::-1][:LATEST]),
    }
