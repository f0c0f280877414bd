"""What a dream's members are shown of the tries that led to it."""

from collections import Counter
from collections.abc import Sequence

from coral_mcp import text
from coral_mcp.coevolution import insights, membership
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.formulas import similarity
from coral_mcp.coevolution.meeting import MeetingState, Phase, draft_of
from coral_mcp.coevolution.tables import Meeting
from coral_mcp.store.tasks import StoredTask

LISTED = 5
_LOOKED_BACK = 200


def own_try(dream: MeetingState, name: str) -> dict[str, object]:
    if (round_ := _round(dream)) is None:
        mine = dream.store.attempts.view(dream.meeting.task, "recent", LISTED, of=name)
        return {"round": None, "attempts": [each for each in mine if each.agent == name]}
    drafts = [each for each in round_.drafts(*_phases(round_)) if each.agent == name]
    said = [each for each in round_.steps if each.agent == name and each.text and not each.tree]
    return {"round": round_.meeting, "attempt": round_.attempt, "drafts": drafts, "said": said}


def both_sides(dream: MeetingState, name: str) -> dict[str, object]:
    store, round_, task = dream.store, _round(dream), dream.meeting.task
    sides: dict[str, object] = {"round": None, "drafts": [], "success": None, "leaders": [], "others": []}
    if round_:
        first = round_.drafts("solve", "generate")
        chosen = [each for each in round_.drafts(*_phases(round_)) if each.step.id == round_.meeting.draft]
        sides |= {"round": round_.meeting, "drafts": [*first, *(each for each in chosen if each not in first)]}
    if dream.problem:
        return sides | {"success": _earlier_success(dream)}
    whose = None if store.settings.sharing.attempts else name
    recent = store.attempts.view(task, "recent", 4 * LISTED, of=whose)
    others = [each for each in recent if each.status not in ("improved", "pending")][:LISTED]
    return sides | {"leaders": store.attempts.view(task, "best", 3, of=whose), "others": others}


def _earlier_success(dream: MeetingState) -> dict[str, object] | None:
    """The most similar problem of the niche that a team solved."""
    store, now = dream.store, dream.meeting
    solved = (
        each
        for each in store.meetings.latest("round", _LOOKED_BACK)
        if each.niche == now.niche and each.id != now.round and (each.reward or 0) >= dream.rules.dream_below
    )
    best = max(solved, key=lambda each: similarity(each.subject, now.subject), default=None)
    if best is None or best.problem is None or (step := store.meetings.step(best.draft)) is None:
        return None
    return {"subject": best.subject, "draft": draft_of(store, step, store.problems.get(best.problem).kind == "answer")}


def _round(dream: MeetingState) -> MeetingState | None:
    number = dream.meeting.round
    return None if number is None else MeetingState(dream.context, dream.store.meetings.get(number))


def _phases(sitting: MeetingState) -> set[str]:
    return {step.phase for step in sitting.steps}


# Collaborative dreaming: reflect, contrast, imagine, debate, crystallize, and then the grader's verdict.


def begin_after(context: Context, round_: Meeting, team: Sequence[str], cause: str) -> None:
    about = {"task": round_.task, "problem": round_.problem, "niche": round_.niche, "subject": round_.subject}
    _begin(context, team, {"reward": round_.reward}, cause, round=round_.id, **about)


def begin_on_plateau(context: Context, task: StoredTask, niche: str, subject: str) -> bool:
    """Returns False if nobody is there to ask."""
    if team := membership.form_team(context, niche):
        _begin(context, team.names, dict(team.figures), "plateau", task=task.name, niche=niche, subject=subject)
    return team is not None


def _begin(context: Context, team: Sequence[str], figures: dict[str, object], cause: str, **about: object) -> None:
    store = context.store
    dream = store.meetings.add("dream", team, figures, cause=cause, after=store.pool.outcome_count(), **about)
    store.events.add("dream", f"Dream d{dream.id} on a {cause} ({dream.niche}): {', '.join(team)}")


def move_on(sitting: MeetingState) -> bool:
    """For a dream that waits for no step and no grade. Returns False if it cannot move now."""
    following: Phase | str | bool
    if not sitting.answers("crystallize"):
        following = _next_phase(sitting) if sitting.present else "Nobody was left to answer."
    elif sitting.problem:
        following = insights.retry(sitting)
    else:
        following = insights.await_citations(sitting)
    if isinstance(following, Phase):
        sitting.enter(following)
    elif isinstance(following, str):
        sitting.end(remark=following)
        sitting.store.events.add("dream", f"Dream d{sitting.meeting.id} is over. {following}")
    return following is not False


def _next_phase(sitting: MeetingState) -> Phase | str:
    """Or how the dream ends."""
    present = sitting.present
    if not sitting.held("reflect"):
        return Phase("reflect", {name: own_try(sitting, name) for name in present})
    if not sitting.held("contrast"):
        said = {"said": sitting.answers("reflect")}
        return Phase("contrast", {name: said | both_sides(sitting, name) for name in present})
    if not sitting.held("imagine"):
        return Phase("imagine", {name: {"said": sitting.answers("contrast")} for name in present})
    proposed = dict.fromkeys(item for step in sitting.answers("imagine") for item in step.items)
    strategies = {str(number): item for number, item in enumerate(proposed, 1)}
    if not sitting.held("debate"):
        return Phase("debate", {name: {"strategies": strategies} for name in present}, tuple(strategies))
    ballots = sitting.answers("debate")
    votes = Counter(number for step in ballots for number in step.items)
    if not (kept := [item for number, item in strategies.items() if 2 * votes[number] >= len(ballots)]):
        return f"None of {text.plural(len(strategies), 'candidate')} survived the debate."
    return Phase("crystallize", {present[0]: {"kept": kept, "said": ballots, "most": sitting.rules.insights}})
