"""Steering: each form calls one function of `run/`, and says what happened."""

from collections.abc import Callable, Mapping

from coral_mcp import text
from coral_mcp.agents.population import parse_agents
from coral_mcp.analysis.ancestry import ranked_descendants
from coral_mcp.analysis.status import run_state
from coral_mcp.errors import CoralError
from coral_mcp.run import control, corrections, members, roster
from coral_mcp.store.store import Store

MAX_LIST = 300

Form = Mapping[str, str]


def act(store: Store, name: str, form: Form) -> str:
    if name not in _ACTIONS:
        raise CoralError(f"There is no such action. {text.did_you_mean(name, _ACTIONS)}")
    return _ACTIONS[name](store, form)


def _say(store: Store, form: Form) -> str:
    return control.say(store, form.get("to", "all"), form.get("body", ""))


def _pause(store: Store, form: Form) -> str:
    return f"Paused {roster.pause(store, [form.get('agent', '')])[0].name}."


def _resume(store: Store, form: Form) -> str:
    return f"Resumed {roster.resume(store, [form.get('agent', '')])[0].name}.{_later(store)}"


def _add(store: Store, form: Form) -> str:
    added = members.add(store, parse_agents(form.get("agents", ""), store.folder))
    return f"Added {', '.join(agent.name for agent in added)}.{_later(store)}"


def _void(store: Store, form: Form) -> str:
    struck = corrections.void(
        store, [form.get("attempt", "")], form.get("reason", ""), descendants="descendants" in form
    )
    done = f"Struck out: {text.one_line(', '.join(each.id for each in struck), MAX_LIST) or 'nothing new'}."
    ranked = text.one_line(", ".join(ranked_descendants(store, struck)), MAX_LIST)
    return f"{done} Built on it, and still ranked: {ranked}." if ranked else done


def _unpause(store: Store, form: Form) -> str:
    return "The run goes on." if control.unpause(store) else "The run is not paused."


def _stop(store: Store, form: Form) -> str:
    return "The run is stopping." if control.request_stop(store) else "The run has already stopped."


def _later(store: Store) -> str:
    return " That takes effect once the run is resumed." if run_state(store)[0] == "stopped" else ""


_ACTIONS: dict[str, Callable[[Store, Form], str]] = {
    "say": _say,
    "pause": _pause,
    "resume": _resume,
    "add": _add,
    "void": _void,
    "unpause": _unpause,
    "stop": _stop,
}
