"""A round: a team picks a structure, works towards one graded attempt, and then evaluates its work."""

from coral_mcp import text
from coral_mcp.coevolution import dreams, outcomes
from coral_mcp.coevolution.formulas import similarity
from coral_mcp.coevolution.meeting import MeetingPhase, MeetingState
from coral_mcp.coevolution.meeting_tables import Meeting, Step
from coral_mcp.coevolution.member_tables import Tag
from coral_mcp.coevolution.membership import form_team
from coral_mcp.coevolution.pool import LivePool
from coral_mcp.coevolution.structures import STRUCTURES, disagreed
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.tasks import StoredTask

SEARCHED_ROUNDS = 500
"""The anchor is shown the most similar among this many latest rounds."""
MAX_SUBJECT = 1000


def begin(pool: LivePool, task: StoredTask, niche: str, subject: str, problem: int | None = None) -> bool:
    """Return False if no member is available."""
    if (team := form_team(pool, niche)) is None:
        return False
    about = {"task": task.name, "problem": problem, "niche": niche, "subject": text.one_line(subject, MAX_SUBJECT)}
    meeting = pool.meetings.add("round", team.names, team.figures, after=pool.outcomes.count(), **about)
    pool.store.events.add("round", f"Round r{meeting.id} on {task.name} ({niche}): {', '.join(team.names)}")
    return True


def advance(state: MeetingState) -> bool:
    """Move on a round that waits for no step and no grade. Return False if it cannot move now."""
    meeting = state.meeting
    if meeting.phase == "evaluate":
        _conclude(state)
    elif meeting.phase == "grade" and meeting.reward is not None:
        shown = {"attempt": state.attempt, "leader": next(iter(state.present), None)}
        state.enter(MeetingPhase("evaluate", {name: shown | {"me": name} for name in _participants(state)}))
    elif meeting.phase == "grade":  # A grader error says nothing about the team, so the draft is submitted again.
        return _submit(state, next(step for step in state.steps if step.id == meeting.draft))
    elif not meeting.structure:
        _pick_structure(state)
    elif isinstance(result := STRUCTURES[meeting.structure](state), MeetingPhase):
        state.enter(result)
    elif result:
        return _submit(state, result.step)
    elif seed := _seed_as_last_resort(state):
        state.pool.meetings.update(meeting, phase="grade", attempt=seed.number)
    else:
        state.end("Nobody gave a draft.")
    return True


def take_grade(state: MeetingState) -> None:
    """Reward the team, if its attempt has been graded."""
    pool, meeting, attempt = state.pool, state.meeting, state.attempt
    if attempt is None or meeting.reward is not None or attempt.status in ("pending", "grader_error"):
        return
    earlier = None if state.problem else outcomes.of_same_files(pool, attempt, meeting.started)
    reward = earlier.reward if earlier else _reward(state, attempt)
    pool.meetings.update(meeting, reward=reward)
    answered = {each.agent for each in state.steps if each.state == "answered"}
    earners = [name for name in meeting.team if name in answered] or meeting.team
    if earlier:
        outcomes.share(pool, earlier, earners)
    else:
        outcomes.record(pool, attempt, meeting.niche, earners, reward)
    state.store.events.add("round", f"Round r{meeting.id} ({meeting.structure}) earned {reward:.2f} with {attempt.id}")


def _reward(state: MeetingState, attempt: Attempt) -> float:
    if state.problem:
        return outcomes.problem_reward(state.pool, state.problem, attempt)
    # Otherwise a team could earn the full reward by submitting the existing record.
    is_new = attempt.submitted >= state.meeting.started
    return outcomes.ranked_reward(state.pool, attempt) if is_new else 0.0


def _seed_as_last_resort(state: MeetingState) -> Attempt | None:
    """The seed, if this is the second team on a problem and all its members are spawned agents that timed out."""
    pool, store, meeting = state.pool, state.store, state.meeting
    previous = pool.meetings.latest("round", 1, offset=1)
    if not (meeting.problem and previous and previous[0].problem == meeting.problem):
        return None
    timed_out = all(store.agents.get(name).spawned and pool.members.get(name).misses for name in meeting.team)
    seed = store.attempts.get(store.tasks.get(meeting.task).seed)
    return seed if timed_out and seed.status not in ("pending", "grader_error") else None


def _participants(state: MeetingState) -> list[str]:
    asked = {step.agent for step in state.steps}
    return [name for name in state.present if name in asked]


def _pick_structure(state: MeetingState) -> None:
    fixed = state.settings.structure
    if fixed is None and len(state.present) > 1 and not state.answers("choose"):
        shown = {"similar": _similar_rounds(state), "size": len(state.present)}
        state.enter(MeetingPhase("choose", {state.present[0]: shown}, tuple(STRUCTURES)))
        return
    chosen = next((step.choice for step in state.answers("choose")), fixed or "voting")
    state.pool.meetings.update(state.meeting, structure=chosen)


def _similar_rounds(state: MeetingState) -> list[Meeting]:
    current = state.meeting
    past = [each for each in state.pool.meetings.latest("round", SEARCHED_ROUNDS) if each.reward is not None]
    past.sort(key=lambda each: (each.niche == current.niche, similarity(each.subject, current.subject)), reverse=True)
    return past[: state.settings.similar_rounds]


def _submit(state: MeetingState, step: Step) -> bool:
    tags, meeting = state.pool.tags, state.meeting
    attempt = state.submit(step, f"Round r{meeting.id}, by {meeting.structure}: {step.text}", "grade")
    if attempt and not state.problem and tags.niche_of(attempt.number) is None:
        tags.add(Tag(attempt.number, meeting.niche, None), settled=True)
    return attempt is not None


def _conclude(state: MeetingState) -> None:
    meeting, team = state.meeting, _participants(state)
    state.end(text.one_line(next((step.text for step in state.answers("evaluate")), ""), 300))
    failed = (meeting.reward or 0) < state.settings.dream_below
    if state.settings.dreams and team and (failed or disagreed(state)):
        dreams.begin_after_round(state.pool, meeting, team, "failure" if failed else "disagreement")
