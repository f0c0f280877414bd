"""Makes heartbeats due. Counts change in the same transaction as their cause, so none is lost or doubled."""

import math
import time
from dataclasses import replace

import anyio

from coral_mcp import pauses
from coral_mcp.concurrency import in_thread
from coral_mcp.grading.record import Grade
from coral_mcp.heartbeat import hand_over, warm_up
from coral_mcp.heartbeat.rules import Rule, agent_rules
from coral_mcp.store.agents import Agent
from coral_mcp.store.heartbeats import RUN, HeartbeatState
from coral_mcp.store.store import Store

SETTLE_SECONDS = 0.1
"""For each agent. A look reads the rules of all, so it waits for a burst of changes, and the replies that they owe."""


def after_grade(store: Store, grade: Grade) -> None:
    attempt = grade.attempt
    own = store.heartbeats.of(attempt.agent, attempt.task)
    spec = store.tasks.get(attempt.task).spec
    for rule in agent_rules(spec, store.settings.sharing, own).values():
        if rule.trigger == "idle":
            continue
        owner = RUN if rule.trigger == "run_attempts" else attempt.agent
        state = store.heartbeats.of(owner, attempt.task).get(rule.name, HeartbeatState())
        gained = rule.trigger == "plateau" and grade.gain is not None and grade.gain > rule.min_gain
        progress = 0 if gained else state.progress + 1
        if progress >= rule.every:
            store.notices.add(attempt.agent, "heartbeat", rule.name, rule.prompt, attempt.number)
            progress = 0
            if rule.name == "consolidate" and spec.hand_over.after_consolidate:
                hand_over.ask(store, attempt.agent)
        store.heartbeats.save(owner, attempt.task, rule.name, replace(state, progress=progress))
    restart_idle_time(store, store.agents.get(attempt.agent))


def restart_idle_time(store: Store, agent: Agent) -> None:
    with store.transaction():
        for rule, state in _idle_rules(store, agent):
            store.heartbeats.save(agent.name, agent.task, rule.name, replace(state, progress=time.time()))


async def watch_idle_time(store: Store) -> None:
    """Never returns. Sleeps until the next agent will have been idle for long enough."""
    with store.changes.watch("run", "agents", "heartbeats", "attempts") as watch:
        while True:
            next_due, agents = await in_thread(lambda: (_make_idle_due(store), len(store.agents.names())))
            with anyio.move_on_after(next_due - time.time()):
                await watch.changed()
                await anyio.sleep(SETTLE_SECONDS * agents)


def _make_idle_due(store: Store) -> float:
    next_due = math.inf
    if store.settings.state != "running":
        return next_due
    since = store.settings.running_since
    being_graded = {attempt.agent for attempt in store.attempts.pending()}
    for agent in store.agents.all():
        if agent.connected is None or agent.name in being_graded or agent.state in ("paused", "removed"):
            continue
        for rule, state in _idle_rules(store, agent):
            due = pauses.deadline(max(state.progress, agent.connected, since), rule.every)
            if due <= time.time():
                _remind(store, agent, rule)
                due = time.time() + rule.every
            next_due = min(next_due, due)
    return next_due


def _remind(store: Store, agent: Agent, rule: Rule) -> None:
    with store.transaction():
        # An agent that is away needs one reminder when it returns, not one for each spell.
        waits = any(each.kind == "heartbeat" and each.name == rule.name for each in store.notices.waiting(agent.name))
        if not (waits or warm_up.seconds_left(store, agent.name)):
            store.notices.add(agent.name, "heartbeat", rule.name, rule.prompt)
        state = store.heartbeats.of(agent.name, agent.task).get(rule.name, HeartbeatState())
        store.heartbeats.save(agent.name, agent.task, rule.name, replace(state, progress=time.time()))


def _idle_rules(store: Store, agent: Agent) -> list[tuple[Rule, HeartbeatState]]:
    states = store.heartbeats.of(agent.name, agent.task)
    rules = agent_rules(store.tasks.get(agent.task).spec, store.settings.sharing, states).values()
    return [(rule, states.get(rule.name, HeartbeatState())) for rule in rules if rule.trigger == "idle"]
