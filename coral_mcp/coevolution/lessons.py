"""A member's private memory: adding to it, and recalling what bears on the work at hand."""

from collections.abc import Sequence
from dataclasses import replace

from coral_mcp import text
from coral_mcp.coevolution import context
from coral_mcp.coevolution.formulas import similarity
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.coevolution.tables import Lesson
from coral_mcp.errors import Refused
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store

MAX_LESSON = 600
MAX_OWN = 1000
MAX_FRESH = 10


def checked(written: str, limit: int = MAX_LESSON) -> str:
    if not 0 < len(written.strip()) <= limit:
        raise Refused(f"Write each item in 1 to {limit:,} characters.")
    return text.one_line(written, 6 * limit)


def write(store: Store, rules: CoevolutionSettings, agent: Agent, niche: str | None, written: str) -> bool:
    """For a lesson that no step asked for. Returns whether it was merged into an earlier one."""
    with store.transaction():
        if len(store.memory.lessons(agent.name)) >= MAX_OWN:
            raise Refused(f"You have {MAX_OWN:,} lessons, which is the limit. Write a note instead.")
        return remember(store, rules, Lesson(agent.name, niche, checked(written)))


def remember(store: Store, rules: CoevolutionSettings, lesson: Lesson) -> bool:
    """Returns whether it was merged into a near-duplicate. Verified words stand, and otherwise the newer ones."""
    kin = (each for each in store.memory.lessons(lesson.agent) if each.niche == lesson.niche)
    twin = max(kin, key=lambda each: similarity(each.text, lesson.text), default=None)
    if twin is None or similarity(twin.text, lesson.text) < rules.duplicate_above:
        store.memory.save(replace(lesson, id=None))
        return False
    kept = twin if twin.insight and not lesson.insight else lesson
    store.memory.save(replace(kept, id=twin.id, times=twin.times + lesson.times, fresh=twin.fresh or lesson.fresh))
    return True


def hand_on(store: Store, rules: CoevolutionSettings, giver: str, taker: str) -> None:
    for lesson in store.memory.lessons(giver):
        remember(store, rules, replace(lesson, agent=taker))


def recall(lessons: Sequence[Lesson], rules: CoevolutionSettings, niche: str | None, subject: str) -> list[Lesson]:
    """Insights that it has not seen yet, then the closest of the niche, then the closest general ones."""

    def closest(among: list[Lesson], count: int) -> list[Lesson]:
        def worth(each: Lesson) -> tuple[float, bool, int, float]:
            return round(similarity(each.text, subject), 2), each.insight is not None, each.times, each.updated

        return sorted(among, key=worth, reverse=True)[:count]

    fresh = [each for each in lessons if each.fresh][-MAX_FRESH:]
    rest = [each for each in lessons if each not in fresh]
    of_niche = [each for each in rest if each.niche is not None and niche in (None, each.niche)]
    general = [each for each in rest if each.niche is None]
    return fresh + closest(of_niche, rules.recall) + closest(general, rules.recall_general)


def mind_of(store: Store, rules: CoevolutionSettings, agent: Agent, niche: str | None = None, subject: str = "") -> str:
    """Its persona and what it recalls, as it reads them. With no niche, lessons of any niche compete."""
    if not subject:
        latest = store.attempts.get(store.agents.workspace(agent).parent)
        subject = f"{store.pool.niche_of(latest.number) or ''} {latest.title}"
    recalled = recall(store.memory.lessons(agent.name), rules, niche, subject)
    return context.render("mind", speciality=store.pool.membership(agent.name).speciality, lessons=recalled)
