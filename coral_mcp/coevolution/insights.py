"""Has the grader test a dream's insights, and gives those that pass to the members who need them.

`retry` and `await_citations` return the next phase, or how the dream ends, or whether they changed anything.
"""

from coral_mcp import text
from coral_mcp.coevolution import attendance, formulas, lessons, membership
from coral_mcp.coevolution import context as wording
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.meeting import MeetingState, Phase
from coral_mcp.coevolution.queries import reward_for
from coral_mcp.coevolution.tables import Insight, Lesson
from coral_mcp.store.attempts import Attempt


def retry(dream: MeetingState) -> Phase | str | bool:
    """On a stream, one insight at a time."""
    if (insight := next(iter(_proposed(dream)), None)) is None:
        return _summary(dream)
    asked = [step for step in dream.steps if step.insight == insight.id]
    if step := next((each for each in asked if each.state == "answered"), None):
        title = f"Dream d{dream.meeting.id}, a retry with {insight.name}: {step.text}"
        return dream.submit(step, title, "verify") is not None
    if len(asked) < 2 and (name := _fresh_mind(dream)):
        return Phase("verify", {name: {"insight": insight}}, insight=insight.id)
    dream.store.memory.set_state(insight, "unverified", None)
    return True


def settle(dream: MeetingState) -> None:
    """Judge a retry whose grade has come in. This happens even in a run that is ending."""
    store, attempt, step = dream.store, dream.attempt, dream.store.meetings.step(dream.meeting.draft)
    if not (attempt and step and dream.problem) or attempt.status in ("pending", "grader_error"):
        return
    insight = store.memory.insight(step.insight)
    if insight is None or insight.state != "proposed":
        return
    reward = reward_for(store, dream.problem, attempt)
    # Full marks cannot be beaten, so after a quarrel over a solved problem it is enough to reach them.
    if reward > dream.meeting.figures["reward"] or reward == 1:
        verify(dream.context, insight, attempt)
    else:
        store.memory.set_state(insight, "unverified", attempt.number)


def await_citations(dream: MeetingState) -> Phase | str | bool:
    """On an open-ended task, members try the insights in their own attempts."""
    store, meeting, proposed = dream.store, dream.meeting, _proposed(dream)
    count = store.pool.outcome_count()
    if proposed and meeting.phase != "verify":
        for name in (each for each in dream.present if attendance.is_present(store.agents.get(each))):
            wording.notify(dream.context, name, "dream", wording.render("try_insights", insights=proposed))
        store.meetings.update(meeting, phase="verify", after=count)
        return True
    if proposed and count < meeting.after + dream.rules.verify_within:
        return False
    for insight in proposed:
        store.memory.set_state(insight, "unverified", None)
    return _summary(dream)


def verify(context: Context, insight: Insight, attempt: Attempt) -> None:
    store, rules = context.store, context.rules
    store.memory.set_state(insight, "verified", attempt.number)
    members = membership.read_members(context, insight.niche)
    median = formulas.median_on(members, insight.niche) if members else rules.start
    pupils = [
        each
        for each in members
        if rules.routing == "broadcast" or formulas.is_weak(each.competence[insight.niche], median, rules)
    ]
    scope = None if insight.general else insight.niche
    for pupil in pupils:
        lessons.remember(store, rules, Lesson(pupil.name, scope, insight.text, insight.id, fresh=context.on_stream))
        store.memory.add_teaching(insight, pupil.name, pupil.competence[insight.niche].value, median)
        if not context.on_stream:
            wording.notify(context, pupil.name, "insight", wording.render("insight", insight=insight))
    given = text.one_line(", ".join(each.name for each in pupils), 300) or "nobody, since none is weak there"
    store.events.add("dream", f"{attempt.id} verified {insight.name}, which goes to {given}")


def _fresh_mind(dream: MeetingState) -> str | None:
    """The weakest of those who have not seen the problem, or failing that, of those who have."""
    niche, there = dream.meeting.niche, membership.available(dream.context)
    retried = {step.agent for step in dream.steps if step.phase == "verify"}
    absent = {step.agent for step in dream.steps if step.state == "missed"}
    team = dream.store.meetings.get(dream.meeting.round or dream.meeting.id).team
    candidates = [each for each in membership.read_members(dream.context, niche) if each.name in there - absent]
    candidates.sort(key=lambda each: (each.name in team, each.name in retried, each.competence[niche].value))
    return candidates[0].name if candidates else None


def _proposed(dream: MeetingState) -> list[Insight]:
    return [each for each in dream.store.memory.insights(dream.meeting.id) if each.state == "proposed"]


def _summary(dream: MeetingState) -> str:
    found = dream.store.memory.insights(dream.meeting.id)
    verified = sum(each.state == "verified" for each in found)
    return f"Verified: {verified} of {text.plural(len(found), 'insight')}." if found else "It gave no insight."
