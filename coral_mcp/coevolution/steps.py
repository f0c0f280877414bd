"""A member's side of a meeting: reading its step, and answering it."""

import re
from dataclasses import dataclass, replace

from coral_mcp import text
from coral_mcp.coevolution import context, lessons
from coral_mcp.coevolution.meeting import STEP_NOTICE, answer_in
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.coevolution.tables import Lesson, Step
from coral_mcp.errors import Refused
from coral_mcp.store.agents import Agent
from coral_mcp.store.attempts import parse_number
from coral_mcp.store.store import Store

MAX_TEXT = 6000
MAX_ITEMS = 5
MAX_PART = 3000
DRAFTING = ("solve", "rebut", "generate", "revise", "part", "combine", "verify")
"""The phases whose answers come with files."""
_MAY_BE_SILENT = ("choose", "vote", "decide", "split", "evaluate", "imagine", "crystallize")
_NEED_ITEMS = ("split", "imagine")
_TELLING_ANSWER = 3
"""Characters. A shorter answer can turn up in an insight by chance."""


@dataclass(frozen=True)
class Answer:
    text: str = ""
    choice: str = ""
    items: tuple[str, ...] = ()
    general: tuple[str, ...] = ()
    tree: str | None = None
    parent: int | None = None


def current(store: Store, agent: Agent) -> str:
    """Its open step as it reads it, or nothing."""
    if (step := store.meetings.open_step(agent.name)) is None:
        return ""
    if any(each.name == STEP_NOTICE for each in store.notices.waiting(agent.name)):
        store.notices.withdraw(agent.name, STEP_NOTICE)
    return context.render("step", step=step)


def report_back(store: Store, agent: Agent) -> None:
    """A member that was passed over for its silence is asked again once it looks for work."""
    if not (agent.spawned and store.problems.count()) and store.pool.membership(agent.name).misses:
        store.pool.update(agent.name, misses=0)


def own_step(store: Store, agent: Agent, reference: str) -> Step:
    step = store.meetings.step(parse_number(reference, "t"))
    if step is None or step.agent != agent.name:
        raise Refused(f"You have no step '{text.one_line(reference, 40)}'. read_step gives the one that waits for you.")
    if step.state == "missed":
        raise Refused(f"The time for {step.name} ran out, and the others went on. read_step gives your next one.")
    return step


def answer(store: Store, rules: CoevolutionSettings, agent: Agent, reference: str, given: Answer) -> None:
    """A step that was answered stays as it is, so a retried call is harmless."""
    with store.transaction():
        if (step := own_step(store, agent, reference)).state == "answered":
            return
        given = _checked(step, given)
        meeting = store.meetings.get(step.meeting)
        if step.phase == "evaluate":
            for niche, written in ((meeting.niche, given.items), (None, given.general)):
                for each in written:
                    lessons.remember(store, rules, Lesson(agent.name, niche, each))
        if step.phase == "crystallize":
            _check_insights(store, rules, meeting.round, (*given.items, *given.general))
            for general, written in ((False, given.items), (True, given.general)):
                for each in written:
                    store.memory.add_insight(meeting.id, agent.name, meeting.niche, general, each)
        store.meetings.close_step(step, "answered", **vars(given))
        store.notices.withdraw(agent.name, STEP_NOTICE)
        store.memory.mark_shown(agent.name)
        store.pool.update(agent.name, misses=0, excused_until=0)


def _checked(step: Step, given: Answer) -> Answer:
    words = given.text.strip()
    if len(words) > MAX_TEXT:
        raise Refused(f"'text' takes up to {MAX_TEXT:,} characters. Shorten it.")
    if not words and step.phase not in _MAY_BE_SILENT:
        raise Refused("This step needs 'text'. read_step says what to put in it.")
    if step.phase == "debate":
        return Answer(words, items=tuple(dict.fromkeys(_choice(step, each, "items") for each in given.items)))
    if max(len(given.items), len(given.general)) > MAX_ITEMS:
        raise Refused(f"'items' and 'general' take up to {MAX_ITEMS} each. Keep the best.")
    if not given.items and step.phase in _NEED_ITEMS:
        raise Refused("This step needs at least one of 'items'. read_step says what they are.")
    limit = MAX_PART if step.phase == "split" else lessons.MAX_LESSON
    items, general = (tuple(lessons.checked(each, limit) for each in some) for some in (given.items, given.general))
    choice = _choice(step, given.choice, "choice") if step.choices else ""
    return replace(given, text=words, choice=choice, items=items, general=general)


def _choice(step: Step, written: str, argument: str) -> str:
    plain = re.sub(r"[\s_]+", "-", written[:100].strip(" .\n").lower()).removeprefix("draft-")
    if found := next((each for each in step.choices if each.lower() == plain), None):
        return found
    raise Refused(f"For '{argument}', choose from: {', '.join(step.choices)}.")


def _check_insights(store: Store, rules: CoevolutionSettings, round_: int | None, insights: tuple[str, ...]) -> None:
    if len(insights) > rules.insights:
        raise Refused(f"Give at most {text.plural(rules.insights, 'insight')} in all, since each has to be tested.")
    # Only what members wrote is looked for. Comparing with the hidden answer would give it away.
    drafted = {answer_in(store, step.tree) for step in store.meetings.steps(round_ or 0) if step.tree}
    for each in (each for each in drafted if len(each) >= _TELLING_ANSWER and re.search(r"\d", each)):
        if any(re.search(rf"(?<!\w){re.escape(each)}(?!\w)", insight) for insight in insights):
            raise Refused(f"An insight quotes the answer {text.one_line(each, 60)}. State the method without it.")
