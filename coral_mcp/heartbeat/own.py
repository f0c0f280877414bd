"""An agent's changes to its own heartbeats."""

from dataclasses import replace

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.heartbeat.rules import Rule, agent_rules, task_rules
from coral_mcp.store.agents import Agent
from coral_mcp.store.heartbeats import HeartbeatState
from coral_mcp.store.store import Store
from coral_mcp.task.spec import HEARTBEAT_NAME, MAX_PROMPT, TaskSpec

MAX_STRETCH = 10
"""An agent may slow one of the task's heartbeats this many times over, but never silence it."""
MIN_IDLE_SECONDS = 60


def set_heartbeat(store: Store, agent: Agent, name: str, every: int | None, prompt: str) -> list[Rule]:
    """Returns all of the agent's heartbeats. `every=0` removes its own, or undoes its changes to the task's."""
    spec = store.tasks.get(agent.task).spec
    if not HEARTBEAT_NAME.fullmatch(name):
        raise Refused("A heartbeat's name is up to 40 lower-case letters, digits, '-' and '_', starting with a letter.")
    if len(prompt) > MAX_PROMPT:
        raise Refused(f"The prompt is longer than the limit of {MAX_PROMPT:,} characters. Shorten it.")
    with store.transaction("heartbeats"):
        states = store.heartbeats.of(agent.name, agent.task)
        old = states.get(name, HeartbeatState())
        new = replace(old, every=every or old.every, prompt=prompt or old.prompt)
        rules = task_rules(spec, store.settings.sharing)
        rule = rules.get(name)
        if every == 0 and rule:
            store.heartbeats.save(agent.name, agent.task, name, HeartbeatState(old.progress))
        elif every == 0:
            store.heartbeats.remove(agent.name, agent.task, name)
        elif rule is None or new != old:
            _check_change(rule, new) if rule else _check_addition(spec, set(rules), name, new, set(states))
            store.heartbeats.save(agent.name, agent.task, name, new)
        return list(agent_rules(spec, store.settings.sharing, store.heartbeats.of(agent.name, agent.task)).values())


def describe(rule: Rule) -> str:
    if rule.trigger == "idle":
        return f"after {text.duration(rule.every)} without a submission"
    count = int(rule.every)
    return {
        "attempts": f"after every {count} of your attempts" if count > 1 else "after each of your attempts",
        "run_attempts": f"every {text.plural(count, 'attempt')} of the run",
        "plateau": f"after {count} of your attempts without a gain",
    }[rule.trigger]


def _check_change(rule: Rule, new: HeartbeatState) -> None:
    if rule.locked or rule.trigger == "run_attempts":
        raise Refused(f"The task does not let you change '{rule.name}'. You can add a heartbeat of your own.")
    least = min(MIN_IDLE_SECONDS, rule.every) if rule.trigger == "idle" else 1
    if new.every and not least <= new.every <= rule.every * MAX_STRETCH:
        unit = "seconds" if rule.trigger == "idle" else "attempts"
        raise Refused(f"For '{rule.name}', every must be from {least:g} to {rule.every * MAX_STRETCH:g} {unit}.")


def _check_addition(spec: TaskSpec, given: set[str], name: str, new: HeartbeatState, existing: set[str]) -> None:
    if not (new.every and new.prompt):
        raise Refused(f"'{name}' is new, so it needs every and prompt. The task's are: {', '.join(sorted(given))}.")
    if len((existing | {name}) - given) > spec.limits.own_heartbeats:
        limit = text.plural(spec.limits.own_heartbeats, "heartbeat")
        raise Refused(f"You may add {limit} (limits.own_heartbeats). Remove one with every=0.")
