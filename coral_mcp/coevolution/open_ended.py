"""Co-evolution on one task: approaches are the niches, and every attempt is an outcome."""

from collections import Counter

from coral_mcp import text
from coral_mcp.coevolution import context as wording
from coral_mcp.coevolution import dreams, insights, lifecycle, outcomes, rounds
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.meeting import STEP_NOTICE
from coral_mcp.coevolution.tables import Tag
from coral_mcp.errors import Refused
from coral_mcp.store.attempts import Attempt, parse_number
from coral_mcp.store.store import Store
from coral_mcp.task.niches import MAX_NICHES, niche_name

UNTAGGED = "general"


def niche_for(store: Store, approach: str, parent: int) -> str:
    """An attempt with no approach keeps its parent's."""
    if not approach.strip():
        return store.pool.niche_of(parent) or UNTAGGED
    try:
        niche = niche_name(approach)
    except ValueError as error:
        raise Refused(f"'approach': {error}.") from None
    if niche not in (known := store.pool.niches()) and len(known) >= MAX_NICHES:
        raise Refused(f"The run has {MAX_NICHES} approaches, which is the limit. {text.did_you_mean(niche, known)}")
    return niche


def tag(store: Store, attempt: Attempt, approach: str, cited: str) -> None:
    """Call this in the transaction that adds the attempt."""
    insight = store.memory.insight(parse_number(cited, "i")) if cited.strip() else None
    if cited.strip() and insight is None:
        raise Refused(f"There is no insight '{text.one_line(cited, 40)}'. Ids look like i3. Leave it out if unsure.")
    niche = niche_for(store, approach, attempt.parent or 0)
    store.pool.add_tag(Tag(attempt.number, niche, insight.id if insight else None))


def settle(context: Context) -> None:
    """Take in the grades that have come. This happens even in a run that is ending."""
    store = context.store
    for each in store.pool.graded_tags():
        store.pool.settle_tag(each.attempt)
        attempt = store.attempts.get(each.attempt)
        if attempt.status == "grader_error" or outcomes.rewarded_in_a_round(context, attempt):
            continue
        outcomes.record(context, attempt, each.niche, [attempt.agent], outcomes.rank_of(context, attempt))
        insight = store.memory.insight(each.insight)
        if insight and insight.state != "verified" and _beats_its_parent(store, attempt):
            insights.verify(context, insight, attempt)
        _ask_for_a_lesson(context, attempt, each.niche)
        _remind(context, attempt)
        if store.settings.state == "running":
            lifecycle.review_if_due(context)


def call_a_meeting(context: Context) -> bool:
    """A dream on a plateau, and now and then a round. Returns whether one began."""
    store, rules = context.store, context.rules
    count, task, recent = store.pool.outcome_count(), store.tasks.first(), store.pool.outcomes(rules.plateau)
    last_round, last_dream = (next(iter(store.meetings.latest(kind, 1)), None) for kind in ("round", "dream"))
    round_due = 0 < rules.round_every <= count - (last_round.after if last_round else 0)
    rested = count >= rules.plateau + (last_dream.after + rules.verify_within if last_dream else 0)
    stuck = rules.dreams and rested and not any(store.attempts.get(each.attempt).record for each in recent)
    if not (round_due or stuck):
        return False
    ((niche, _),) = Counter(each.niche for each in recent).most_common(1)
    best = store.attempts.best(task.name) if store.settings.sharing.attempts else None
    subject = f"{niche}: {best.title}" if best else niche
    return (rounds.begin if round_due else dreams.begin_on_plateau)(context, task, niche, subject)


def _beats_its_parent(store: Store, attempt: Attempt) -> bool:
    """A parent with no score is no bar, so its nearest ancestor with one stands in."""
    parent = store.attempts.scored_ancestor(attempt)
    return attempt.merit is not None and (parent is None or parent.merit is None or attempt.merit > parent.merit)


def _remind(context: Context, attempt: Attempt) -> None:
    """One that submits while its team waits has overlooked the notice, which would cost them all the time-out."""
    store = context.store
    if (step := store.meetings.open_step(attempt.agent)) and step.created < attempt.submitted:
        store.notices.withdraw(attempt.agent, STEP_NOTICE)
        due = wording.render("step_due", step=step, meeting=store.meetings.get(step.meeting))
        wording.notify(context, attempt.agent, STEP_NOTICE, due)


def _ask_for_a_lesson(context: Context, attempt: Attempt, niche: str) -> None:
    store, every = context.store, context.rules.evaluate_every
    tasks = sum(each.tasks for each in store.pool.competence()[attempt.agent].values())
    if every and tasks % every == 0:
        store.notices.withdraw(attempt.agent, "lesson")
        wording.notify(context, attempt.agent, "lesson", wording.render("lesson_due", attempt=attempt, niche=niche))
