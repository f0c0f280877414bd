"""A round: a team picks a structure, works to one graded attempt, and looks back on it."""

from coral_mcp import text
from coral_mcp.coevolution import dreams, membership, outcomes
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.formulas import similarity
from coral_mcp.coevolution.meeting import MeetingState, Phase
from coral_mcp.coevolution.queries import reward_for
from coral_mcp.coevolution.structures import STRUCTURES, disagreed
from coral_mcp.coevolution.tables import Meeting, Step, Tag
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.tasks import StoredTask

BANK = 500
"""The latest rounds, among which the anchor is shown the most similar."""
MAX_SUBJECT = 1000


def begin(context: Context, task: StoredTask, niche: str, subject: str, problem: int | None = None) -> bool:
    """Returns False if nobody is there to ask."""
    store = context.store
    if (team := membership.form_team(context, niche)) is None:
        return False
    about = {"task": task.name, "problem": problem, "niche": niche, "subject": text.one_line(subject, MAX_SUBJECT)}
    meeting = store.meetings.add("round", team.names, team.figures, after=store.pool.outcome_count(), **about)
    store.events.add("round", f"Round r{meeting.id} on {task.name} ({niche}): {', '.join(team.names)}")
    return True


def move_on(sitting: MeetingState) -> bool:
    """For a round that waits for no step and no grade. Returns False if it cannot move now."""
    meeting = sitting.meeting
    if meeting.phase == "evaluate":
        _conclude(sitting)
    elif meeting.phase == "grade" and meeting.reward is not None:
        seen = {"attempt": sitting.attempt, "leader": next(iter(sitting.present), None)}
        sitting.enter(Phase("evaluate", {name: seen | {"me": name} for name in _took_part(sitting)}))
    elif meeting.phase == "grade":  # A grader error, which is no verdict on the team.
        return _submit(sitting, next(step for step in sitting.steps if step.id == meeting.draft))
    elif not meeting.structure:
        _pick_structure(sitting)
    elif isinstance(following := STRUCTURES[meeting.structure](sitting), Phase):
        sitting.enter(following)
    elif following:
        return _submit(sitting, following.step)
    elif seed := _given_up(sitting):
        sitting.store.meetings.update(meeting, phase="grade", attempt=seed.number)
    else:
        sitting.end(remark="Nobody gave a draft.")
    return True


def _given_up(sitting: MeetingState) -> Attempt | None:
    """The seed is handed in for a problem that has outlasted two teams, unless this one was merely absent."""
    store, meeting = sitting.store, sitting.meeting
    before = store.meetings.latest("round", 2)[1:]
    if not (meeting.problem and before and before[0].problem == meeting.problem):
        return None
    too_slow = all(store.agents.get(name).spawned and store.pool.membership(name).misses for name in meeting.team)
    seed = store.attempts.get(store.tasks.get(meeting.task).seed)
    return seed if too_slow and seed.status not in ("pending", "grader_error") else None


def settle(sitting: MeetingState) -> None:
    """Give the reward for a grade that has come in. This happens even in a run that is ending."""
    store, meeting, attempt = sitting.store, sitting.meeting, sitting.attempt
    if attempt is None or meeting.reward is not None or attempt.status in ("pending", "grader_error"):
        return
    earlier = None if sitting.problem else outcomes.of_same_files(sitting.context, attempt, meeting.started)
    reward = earlier.reward if earlier else _reward(sitting, attempt)
    store.meetings.update(meeting, reward=reward)
    answered = {each.agent for each in sitting.steps if each.state == "answered"}
    earners = [name for name in meeting.team if name in answered] or meeting.team
    if earlier:
        outcomes.share(sitting.context, earlier, earners)
    else:
        outcomes.record(sitting.context, attempt, meeting.niche, earners, reward)
    store.events.add("round", f"Round r{meeting.id} ({meeting.structure}) earned {reward:.2f} with {attempt.id}")


def _reward(sitting: MeetingState, attempt: Attempt) -> float:
    if sitting.problem:
        return reward_for(sitting.store, sitting.problem, attempt)
    is_new = attempt.submitted >= sitting.meeting.started  # Or handing in the record would earn full marks.
    return outcomes.rank_of(sitting.context, attempt) if is_new else 0.0


def _took_part(sitting: MeetingState) -> list[str]:
    asked = {step.agent for step in sitting.steps}
    return [name for name in sitting.present if name in asked]


def _pick_structure(sitting: MeetingState) -> None:
    fixed = sitting.rules.structure
    if fixed is None and len(sitting.present) > 1 and not sitting.answers("choose"):
        shown = {"similar": _similar(sitting), "size": len(sitting.present)}
        sitting.enter(Phase("choose", {sitting.present[0]: shown}, tuple(STRUCTURES)))
        return
    chosen = next((step.choice for step in sitting.answers("choose")), fixed or "voting")
    sitting.store.meetings.update(sitting.meeting, structure=chosen)


def _similar(sitting: MeetingState) -> list[Meeting]:
    now = sitting.meeting
    bank = [each for each in sitting.store.meetings.latest("round", BANK) if each.reward is not None]
    bank.sort(key=lambda each: (each.niche == now.niche, similarity(each.subject, now.subject)), reverse=True)
    return bank[: sitting.rules.similar_rounds]


def _submit(sitting: MeetingState, step: Step) -> bool:
    store, meeting = sitting.store, sitting.meeting
    attempt = sitting.submit(step, f"Round r{meeting.id}, by {meeting.structure}: {step.text}", "grade")
    if attempt and not sitting.problem and store.pool.niche_of(attempt.number) is None:
        store.pool.add_tag(Tag(attempt.number, meeting.niche, None), settled=True)
    return attempt is not None


def _conclude(sitting: MeetingState) -> None:
    meeting, team = sitting.meeting, _took_part(sitting)
    sitting.end(remark=text.one_line(next((step.text for step in sitting.answers("evaluate")), ""), 300))
    failed = (meeting.reward or 0) < sitting.rules.dream_below
    if sitting.rules.dreams and team and (failed or disagreed(sitting)):
        dreams.begin_after(sitting.context, meeting, team, "failure" if failed else "disagreement")
