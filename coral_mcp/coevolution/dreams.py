"""Collaborative dreaming: reflect, contrast, imagine, debate, crystallize, and then the grader's verdict."""

from collections import Counter
from collections.abc import Sequence

from coral_mcp import text
from coral_mcp.coevolution import census, evidence, insights
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.sitting import Phase, Sitting
from coral_mcp.store.meetings import Meeting
from coral_mcp.store.tasks import StoredTask


def begin_after(context: Context, round_: Meeting, team: Sequence[str], cause: str) -> None:
    about = {"task": round_.task, "problem": round_.problem, "niche": round_.niche, "subject": round_.subject}
    _begin(context, team, {"reward": round_.reward}, cause, round=round_.id, **about)


def begin_on_plateau(context: Context, task: StoredTask, niche: str, subject: str) -> bool:
    """Returns False if nobody is there to ask."""
    if team := census.form_team(context, niche):
        _begin(context, team.names, dict(team.figures), "plateau", task=task.name, niche=niche, subject=subject)
    return team is not None


def _begin(context: Context, team: Sequence[str], figures: dict[str, object], cause: str, **about: object) -> None:
    store = context.store
    dream = store.meetings.add("dream", team, figures, cause=cause, after=store.pool.outcome_count(), **about)
    store.events.add("dream", f"Dream d{dream.id} on a {cause} ({dream.niche}): {', '.join(team)}")


def move_on(sitting: Sitting) -> bool:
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


def _next_phase(sitting: Sitting) -> Phase | str:
    """Or how the dream ends."""
    present = sitting.present
    if not sitting.held("reflect"):
        return Phase("reflect", {name: evidence.own_try(sitting, name) for name in present})
    if not sitting.held("contrast"):
        said = {"said": sitting.answers("reflect")}
        return Phase("contrast", {name: said | evidence.both_sides(sitting, name) for name in present})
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
