"""What an agent reads first."""

from dataclasses import asdict
from functools import cache
from pathlib import Path

import jinja2

from coral_mcp import text
from coral_mcp.coevolution import lessons, wording
from coral_mcp.coevolution.settings import Evolution, evolution_of
from coral_mcp.run import budget
from coral_mcp.run.sight import Sight
from coral_mcp.sandbox.needs import data_variable
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store
from coral_mcp.task.spec import TaskSpec

MAX_PEERS_NAMED = 20
MAX_PACKAGE_LIST = 1000


def brief(store: Store, agent: Agent) -> str:
    rules = evolution_of(store)
    if store.problems.count() and rules:
        return _on_a_stream(store, agent, rules)
    if rules is None:
        return _on_one_task(store, agent)
    more = wording.render("open_ended_brief", niches=store.pool.niches(), mind=lessons.mind_of(store, rules, agent))
    return f"{_on_one_task(store, agent).rstrip()}\n\n{more}"


def _on_a_stream(store: Store, agent: Agent, rules: Evolution) -> str:
    meeting, following, total = store.meetings.current(), store.problems.following(), store.problems.count()
    asked = meeting and any(step.agent == agent.name for step in store.meetings.steps(meeting.id))
    spec = store.tasks.get(agent.task).spec
    return wording.render(
        "stream_brief",
        workspace=store.agents.workspace(agent).path,
        agent=agent.name,
        spawned=agent.spawned,
        timeout=text.duration(rules.step_timeout),
        done=following.number - 1 if following else total,
        total=total,
        budget=budget.what_is_left(store),
        task=spec if asked else None,
        data=_data(spec),
    )


def _data(spec: TaskSpec) -> list[str]:
    return [f"{path} (${data_variable(name)})" for name, path in spec.data.items()]


def _on_one_task(store: Store, agent: Agent) -> str:
    task = store.tasks.get(agent.task)
    sight = Sight(store, agent)
    spec, seed, best = task.spec, store.attempts.get(task.seed), sight.best()
    peers = sight.peers()
    more = f" and {len(peers) - MAX_PEERS_NAMED} more" if len(peers) > MAX_PEERS_NAMED else ""
    return _template().render(
        workspace=store.agents.workspace(agent).path,
        agent=agent.name,
        task=spec,
        seed=f"has no score ({seed.status})" if seed.score is None else f"scores {text.score(seed.score)}",
        best=f'{text.score(best.score)}, {best.id} by {best.agent}, "{best.title}"' if best else "none",
        references="; ".join(f"{label} {text.score(score)}" for label, score in spec.references.items()),
        peers=", ".join(peers[:MAX_PEERS_NAMED]) + more or "none yet",
        knowledge=f"{text.plural(sight.note_count(), 'note')}, {text.plural(sight.skill_count(), 'skill')}",
        sharing=sight.sharing,
        shared=[name for name, on in asdict(sight.sharing).items() if on],
        data=_data(spec),
        budget=budget.what_is_left(store),
        environment=text.one_line(store.settings.environment, MAX_PACKAGE_LIST).rstrip("."),
        timeout=text.duration(spec.grader.timeout),
        memory=text.size(spec.limits.memory),
        spawned=agent.spawned,
        sameness="Your shell has the same packages." if agent.spawned else "Your own machine may have other packages.",
    )


@cache
def _template() -> jinja2.Template:
    source = Path(__file__).with_name("brief.md.j2").read_text(encoding="utf-8")
    return jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined).from_string(source)
