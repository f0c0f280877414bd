"""Where a run stands."""

from dataclasses import asdict
from typing import Any

from coral_mcp.analysis.rows import held_out, spend_by_brand, spend_of
from coral_mcp.coevolution import figures, queries
from coral_mcp.coevolution.figures import competence
from coral_mcp.store.agents import Agent
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.settings import State, StopReason
from coral_mcp.store.spend import SpendSubtotal
from coral_mcp.store.store import Store

_STATES_THAT_OUTLAST_THE_SERVER = ("outside", "paused", "parked", "finished", "removed")


def status(store: Store, *, whole: bool = True) -> dict[str, Any]:
    """The JSON of `coral-mcp status`. It holds no token.

    Unless `whole`, it has no `messages`, and `competence` has only `stream`.
    """
    found = _status(store, whole=whole)
    if not isinstance(settings := store.settings.coevolution, dict):
        return found
    if not whole:
        return found | {"competence": {"stream": figures.stream_progress(store, figures.answers(store))}}
    states = {agent["name"]: agent["state"] for agent in found["agents"]}
    return found | {"competence": competence(store, settings, states)}


def run_state(store: Store) -> tuple[State, str]:
    """The state and its reason. A killed server could not record that it stopped."""
    held, state = store.folder.is_held(), store.settings.state
    if not held and state != "stopped":
        return "stopped", StopReason.KILLED.text
    return state, store.settings.reason


def _status(store: Store, *, whole: bool) -> dict[str, Any]:
    task, settings = store.tasks.first(), store.settings
    state, reason = run_state(store)
    live = state != "stopped"
    stream_name = queries.stream_name(store)
    best, counts = None if stream_name else store.attempts.best(task.name), store.attempts.count_by_agent()
    spent = store.spend.subtotals(in_flight=not live)
    return {
        "run": str(store.folder.path),
        "task": stream_name or task.name,
        "direction": "maximize" if stream_name else task.direction.value,
        "state": state,
        "reason": reason,
        "url": settings.url,
        "sandbox": settings.sandbox,
        "gaps": settings.gaps,
        "budget": asdict(settings.budget),
        "elapsed": round(settings.elapsed(live=live), 1),
        "attempts": store.attempts.used(),
        "pending": len(store.attempts.pending()),
        "regrading": store.attempts.count_to_regrade(),
        "notes": store.notes.count(),
        "skills": store.skills.count(),
        "spend": spend_of(spent) | {"brands": spend_by_brand(spent), "caveats": settings.cost_caveats},
        "seed_score": None if stream_name else store.attempts.get(task.seed).score,
        "best": best.public() if best else None,
        "final": held_out(store),
        "agents": [_agent(store, agent, counts.get(agent.name, 0), spent, live) for agent in store.agents.all()],
        "refusals": [asdict(refusal) for refusal in store.refusals.all()],
        "messages": [asdict(message) for message in store.notices.messages_to("operator", -1 if whole else 0)],
    }


def attempt_for_operator(store: Store, attempt: Attempt) -> dict[str, Any]:
    """An attempt's JSON, with what agents never see."""
    times = {"seconds": attempt.seconds, "submitted": attempt.submitted, "graded": attempt.graded}
    final = store.scores.finals().get(attempt.number)
    checks = {
        "samples": [sample.score for sample in store.scores.samples(attempt.number, "search")],
        "final": asdict(final) if final else None,
        "history": store.scores.history(attempt.number),
    }
    return attempt.public() | {
        **({"task": attempt.task} if store.problems.count() else {}),
        "gaps": list(attempt.gaps),
        **times,
        **checks,
        **{key: value for key, value in asdict(store.attempts.details(attempt.number)).items() if key != "picture"},
    }


def _agent(store: Store, agent: Agent, attempts: int, spent: list[SpendSubtotal], live: bool) -> dict[str, Any]:
    best = None if store.problems.count() else store.attempts.best(agent.task, agent.name)
    current = live or agent.state in _STATES_THAT_OUTLAST_THE_SERVER
    return {
        "name": agent.name,
        "brand": agent.brand,
        "model": agent.model,
        "state": agent.state if current else "stopped",
        "reason": agent.reason if current else "",
        "connected": agent.connected is not None,
        "attempts": attempts,
        "best": best.score if best else None,
        "spend": spend_of(part for part in spent if part.agent == agent.name),
        "workspace": str(store.agents.workspace(agent).path),
    }
