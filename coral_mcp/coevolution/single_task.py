"""Co-evolution on one open-ended task: approaches are the niches, and every attempt is an outcome."""

from collections import Counter

from coral_mcp import text
from coral_mcp.coevolution import dreams, lifecycle, outcomes, rounds
from coral_mcp.coevolution.meeting import STEP_NOTICE
from coral_mcp.coevolution.member_tables import Tag
from coral_mcp.coevolution.pool import LivePool, Pool, render
from coral_mcp.errors import Refused
from coral_mcp.run.inbox import Inbox
from coral_mcp.run.scope import scope_of
from coral_mcp.store.attempts import Attempt, parse_number
from coral_mcp.task.streams.load import MAX_NICHES, niche_name

DEFAULT_NICHE = "general"
LESSON_NOTICE = "lesson"


def niche_for(pool: Pool, approach: str) -> str:
    try:
        niche = niche_name(approach)
    except ValueError as error:
        raise Refused(f"'approach': {error}.") from None
    if niche not in (known := pool.members.niches()) and len(known) >= MAX_NICHES:
        raise Refused(f"The run has {MAX_NICHES} approaches, which is the limit. {text.did_you_mean(niche, known)}")
    return niche


def tag(pool: Pool, attempt: Attempt, approach: str, cited: str) -> None:
    """Record a new attempt's approach, by default its parent's, and the insight that it cites."""
    insight = pool.insights.find(parse_number(cited, "i")) if cited.strip() else None
    if cited.strip() and insight is None:
        raise Refused(f"There is no insight '{text.one_line(cited, 40)}'. Ids look like i3. Leave it out if unsure.")
    niche = niche_for(pool, approach) if approach.strip() else pool.tags.niche_of(attempt.parent or 0)
    pool.tags.add(Tag(attempt.number, niche or DEFAULT_NICHE, insight.id if insight else None))


def take_grades(pool: LivePool) -> None:
    """Reward the author of each newly graded attempt."""
    for each in pool.tags.unsettled():
        pool.tags.settle(each.attempt)
        attempt = pool.store.attempts.get(each.attempt)
        if attempt.status == "grader_error" or outcomes.rewarded_in_a_round(pool, attempt):
            continue
        outcomes.record(pool, attempt, each.niche, [attempt.agent], outcomes.ranked_reward(pool, attempt))
        insight = pool.insights.find(each.insight)
        if insight and insight.state != "verified" and _beats_its_parent(pool, attempt):
            dreams.verify(pool, insight, attempt)
        _ask_for_a_lesson(pool, attempt, each.niche)
        _remind_of_step(pool, attempt)
        if pool.store.settings.state == "running":
            lifecycle.review_if_due(pool)


def begin_meeting(pool: LivePool) -> bool:
    """Begin a round every `round_every` attempts, or a dream on a plateau. Return whether one began."""
    store, settings = pool.store, pool.settings
    count, task, recent = pool.outcomes.count(), store.tasks.first(), pool.outcomes.latest(settings.plateau)
    last_round, last_dream = pool.meetings.last("round"), pool.meetings.last("dream")
    round_due = 0 < settings.round_every <= count - (last_round.after if last_round else 0)
    may_dream = count >= settings.plateau + (last_dream.after + settings.verify_within if last_dream else 0)
    dream_due = settings.dreams and may_dream and not any(store.attempts.get(each.attempt).record for each in recent)
    if not (round_due or dream_due):
        return False
    ((niche, _),) = Counter(each.niche for each in recent).most_common(1)
    best = store.attempts.best(task.name)
    if best and not all(scope_of(store, agent).sees(best) for agent in store.agents.all()):
        best = None  # The subject is shown to whoever joins the team.
    subject = f"{niche}: {best.title}" if best else niche
    return (rounds.begin if round_due else dreams.begin_on_plateau)(pool, task, niche, subject)


def _beats_its_parent(pool: Pool, attempt: Attempt) -> bool:
    """If the parent has no score, compare with the nearest ancestor that has one."""
    parent = pool.store.attempts.scored_ancestor(attempt)
    return attempt.merit is not None and (parent is None or parent.merit is None or attempt.merit > parent.merit)


def _remind_of_step(pool: LivePool, attempt: Attempt) -> None:
    """A member that submits while its team waits has overlooked the notice, which would cost them all a time-out."""
    if (step := pool.steps.open_for(attempt.agent)) and step.created < attempt.submitted:
        Inbox(pool.store, attempt.agent).withdraw_heartbeat(STEP_NOTICE)
        pool.notify(attempt.agent, STEP_NOTICE, render("step_due", step=step, meeting=pool.meetings.get(step.meeting)))


def _ask_for_a_lesson(pool: LivePool, attempt: Attempt, niche: str) -> None:
    every = pool.settings.evaluate_every
    tasks = sum(each.tasks for each in pool.members.competence()[attempt.agent].values())
    if every and tasks % every == 0:
        Inbox(pool.store, attempt.agent).withdraw_heartbeat(LESSON_NOTICE)
        pool.notify(attempt.agent, LESSON_NOTICE, render("lesson_due", attempt=attempt, niche=niche))
