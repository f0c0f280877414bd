"""A member's private memory: adding lessons to it, and recalling those that bear on the work at hand."""

from collections.abc import Sequence
from dataclasses import replace

from coral_mcp import text
from coral_mcp.coevolution.formulas import similarity
from coral_mcp.coevolution.member_tables import Lesson
from coral_mcp.coevolution.pool import Pool, render
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.errors import Refused
from coral_mcp.store.agents import Agent

MAX_LENGTH = 600
MAX_PER_MEMBER = 1000
MAX_FRESH_SHOWN = 10


def checked_item(written: str, limit: int = MAX_LENGTH) -> str:
    """A lesson, insight, strategy or part that a member wrote, as one line."""
    if not 0 < len(written.strip()) <= limit:
        raise Refused(f"Write each item in 1 to {limit:,} characters.")
    return text.one_line(written, 6 * limit)  # Escaping makes a control character longer.


def write(pool: Pool, agent: str, niche: str | None, written: str) -> bool:
    """Add a lesson that no step asked for. Return whether it was merged into an earlier one."""
    with pool.store.transaction():
        if len(pool.lessons.of(agent)) >= MAX_PER_MEMBER:
            raise Refused(f"You have {MAX_PER_MEMBER:,} lessons, which is the limit. Write a note instead.")
        return remember(pool, Lesson(agent, niche, checked_item(written)))


def remember(pool: Pool, lesson: Lesson) -> bool:
    """Save a lesson, and return whether it was merged into a near-duplicate.

    A merge keeps the text of a verified insight, and otherwise the newer text.
    """
    same_niche = (each for each in pool.lessons.of(lesson.agent) if each.niche == lesson.niche)
    closest = max(same_niche, key=lambda each: similarity(each.text, lesson.text), default=None)
    if closest is None or similarity(closest.text, lesson.text) < pool.settings.duplicate_above:
        pool.lessons.save(replace(lesson, id=None))
        return False
    kept = closest if closest.insight and not lesson.insight else lesson
    times, fresh = closest.times + lesson.times, closest.fresh or lesson.fresh
    pool.lessons.save(replace(kept, id=closest.id, times=times, fresh=fresh))
    return True


def copy_all(pool: Pool, source: str, target: str) -> None:
    for lesson in pool.lessons.of(source):
        remember(pool, replace(lesson, agent=target))


def recall(lessons: Sequence[Lesson], settings: CoevolutionSettings, niche: str | None, subject: str) -> list[Lesson]:
    """Insights not yet shown, then the niche's lessons closest to `subject`, then the closest general ones."""

    def relevance(lesson: Lesson) -> tuple[float, bool, int, float]:
        return round(similarity(lesson.text, subject), 2), lesson.insight is not None, lesson.times, lesson.updated

    fresh = [each for each in lessons if each.fresh][-MAX_FRESH_SHOWN:]
    rest = sorted((each for each in lessons if each not in fresh), key=relevance, reverse=True)
    of_niche = [each for each in rest if each.niche is not None and niche in (None, each.niche)]
    general = [each for each in rest if each.niche is None]
    return fresh + of_niche[: settings.recall] + general[: settings.recall_general]


def memory_prompt(pool: Pool, agent: Agent, niche: str | None = None, subject: str = "") -> str:
    """The member's persona and recalled lessons, as it reads them. With no niche, lessons of every niche compete."""
    if not subject:
        latest = pool.store.attempts.get(pool.store.agents.workspace(agent).parent)
        subject = f"{pool.tags.niche_of(latest.number) or ''} {latest.title}"
    recalled = recall(pool.lessons.of(agent.name), pool.settings, niche, subject)
    return render("memory", speciality=pool.members.get(agent.name).speciality, lessons=recalled)
