"""The dashboard's forms. Each calls one method of `Run`, and returns a sentence that says what happened."""

from collections.abc import Callable, Mapping

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.run.run import Run

MAX_LIST_LENGTH = 300

Form = Mapping[str, str]


def perform(run: Run, name: str, form: Form) -> str:
    if name not in _ACTIONS:
        raise CoralError(f"There is no such action. {text.did_you_mean(name, _ACTIONS)}")
    return _ACTIONS[name](run, form)


def _say(run: Run, form: Form) -> str:
    return run.say(form.get("body", ""), form.get("to", "all"))


def _pause(run: Run, form: Form) -> str:
    [agent] = run.pause_agents(form.get("agent", ""))
    return f"Paused {agent.name}."


def _resume(run: Run, form: Form) -> str:
    [agent] = run.resume_agents(form.get("agent", ""))
    return f"Resumed {agent.name}.{_note_if_stopped(run)}"


def _add(run: Run, form: Form) -> str:
    added = run.add_agents(form.get("agents", ""))
    return f"Added {', '.join(agent.name for agent in added)}.{_note_if_stopped(run)}"


def _void(run: Run, form: Form) -> str:
    voided = run.void(form.get("attempt", ""), reason=form.get("reason", ""), descendants="descendants" in form)
    done = f"Struck out: {text.one_line(', '.join(each.id for each in voided), MAX_LIST_LENGTH) or 'nothing new'}."
    ranked = text.one_line(", ".join(run.views.ranked_descendants(voided)), MAX_LIST_LENGTH)
    return f"{done} Built on it, and still ranked: {ranked}." if ranked else done


def _unpause(run: Run, form: Form) -> str:
    return "The run has resumed." if run.unpause() else "The run is not paused."


def _stop(run: Run, form: Form) -> str:
    return "The run is stopping." if run.stop(wait=False) else "The run has already stopped."


def _note_if_stopped(run: Run) -> str:
    return " That takes effect once the run is resumed." if run.views.state() == "stopped" else ""


_ACTIONS: dict[str, Callable[[Run, Form], str]] = {
    "say": _say,
    "pause": _pause,
    "resume": _resume,
    "add": _add,
    "void": _void,
    "unpause": _unpause,
    "stop": _stop,
}
