"""The four ways in which a team can work through a round.

Each is a function of the steps so far. It returns the next phase, or in the end the team's draft, or None if nobody
wrote one.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from string import ascii_uppercase

from coral_mcp.coevolution.meeting import Draft, MeetingPhase, MeetingState
from coral_mcp.coevolution.meeting_tables import Step

Next = MeetingPhase | Draft | None


def voting(state: MeetingState) -> Next:
    """All work alone. Without a majority they vote on the drafts, whose authors are not named."""
    if not state.times_held("solve"):
        return _solve_alone(state)
    drafts = state.drafts("solve")
    return _majority(drafts) or _ballot(state, "vote", state.present, drafts)


def debate(state: MeetingState) -> Next:
    """All work alone, then answer each other. Without a majority after that, the leader decides."""
    if not state.times_held("solve"):
        return _solve_alone(state)
    drafts = state.drafts("solve", "rebut")
    if state.present and not _unanimous(drafts) and state.times_held("rebut") < state.settings.debate_rounds:
        others = {name: [each for each in drafts if each.agent != name] for name in state.present}
        return MeetingPhase("rebut", {name: {"drafts": theirs} for name, theirs in others.items()})
    return _majority(drafts) or _ballot(state, "decide", state.present[:1], drafts)


def generator_critic(state: MeetingState) -> Next:
    """The leader writes, the others look for faults, and the leader revises if either finds one."""
    if not (drafts := state.drafts("generate", "revise")):
        return _ask_leader(state, "generate")
    (draft,) = drafts
    if (critics := [name for name in state.present if name != draft.agent]) and not state.times_held("criticise"):
        return MeetingPhase("criticise", {name: {"draft": draft} for name in critics}, ("accept", "reject"))
    verdicts = state.answers("criticise")
    if any(each.choice == "reject" for each in verdicts) and not state.times_held("revise"):
        return MeetingPhase("revise", {draft.agent: {"verdicts": verdicts}})
    return draft


def decompose(state: MeetingState) -> Next:
    """The leader splits the work, the others each see only their own parts, and the leader combines the results."""
    if drafts := state.drafts("combine", "generate"):
        return drafts[0]
    helpers = state.present[1:]
    if not (splits := state.answers("split")):
        return _ask_leader(state, "split", helpers=len(helpers)) if helpers else _ask_leader(state, "generate")
    if not state.times_held("part"):
        shares = {name: splits[0].items[index :: len(helpers)] for index, name in enumerate(helpers)}
        return MeetingPhase("part", {name: {"parts": parts} for name, parts in shares.items() if parts})
    work = {each.agent: each.shown for each in state.drafts("part")}
    return _ask_leader(state, "combine", parts=splits[0].items, results=state.answers("part"), work=work)


STRUCTURES: dict[str, Callable[[MeetingState], Next]] = {
    "voting": voting,
    "debate": debate,
    "generator-critic": generator_critic,
    "decompose": decompose,
}


def disagreed(state: MeetingState) -> bool:
    """Different answers, a split vote, or a rejection. Programs always differ, so that alone does not count."""
    answers_differ = state.is_answer and not _unanimous(state.drafts("solve"))
    votes = {each.choice for each in state.answers("vote")}
    return answers_differ or len(votes) > 1 or any(each.choice == "reject" for each in state.answers("criticise"))


def ballot_letters(drafted: Iterable[Step]) -> dict[str, Step]:
    """Letter the drafts in the order of their contents, so that a letter says nothing about the author."""
    return dict(zip(ascii_uppercase, sorted(drafted, key=lambda step: step.tree or ""), strict=False))


def _ballot(state: MeetingState, phase: str, voters: Sequence[str], drafts: Sequence[Draft]) -> Next:
    by_step = {each.step: each for each in drafts}
    lettered = {letter: by_step[step] for letter, step in ballot_letters(by_step).items()}
    if drafts and voters and not state.times_held(phase):
        return MeetingPhase(phase, {name: {"drafts": lettered} for name in voters}, tuple(lettered))
    votes = Counter(lettered[each.choice].agent for each in state.answers(phase))
    return max(drafts, key=lambda each: votes[each.agent], default=None)  # A tie goes to the earlier role.


def _solve_alone(state: MeetingState) -> MeetingPhase:
    return MeetingPhase("solve", {name: {} for name in state.present})


def _ask_leader(state: MeetingState, phase: str, **shown: object) -> MeetingPhase | None:
    return MeetingPhase(phase, {state.present[0]: shown}) if state.present else None


def _majority(drafts: Sequence[Draft]) -> Draft | None:
    """The first draft with an answer that more than half of them give."""
    counts = Counter(each.key for each in drafts)
    return next((each for each in drafts if 2 * counts[each.key] > len(drafts)), None)


def _unanimous(drafts: Sequence[Draft]) -> bool:
    return len({each.key for each in drafts}) <= 1
