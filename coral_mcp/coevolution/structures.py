"""The four ways that a team can work. Each says, from the steps so far, who is asked next and what they see.

In the end it gives the team's draft, or None if nobody wrote one.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from string import ascii_uppercase

from coral_mcp.coevolution.meeting import Draft, MeetingState, Phase, majority, unanimous

Next = Phase | Draft | None


def voting(sitting: MeetingState) -> Next:
    """All work alone. Without a majority, they vote on the drafts, whose authors are not named."""
    if not sitting.held("solve"):
        return _alone(sitting)
    drafts = sitting.drafts("solve")
    return majority(drafts) or _ballot(sitting, "vote", sitting.present, drafts)


def debate(sitting: MeetingState) -> Next:
    """All work alone, then answer each other. Without a majority after that, the leader decides."""
    if not sitting.held("solve"):
        return _alone(sitting)
    drafts = sitting.drafts("solve", "rebut")
    if sitting.present and not unanimous(drafts) and sitting.held("rebut") < sitting.rules.debate_rounds:
        others = {name: [each for each in drafts if each.agent != name] for name in sitting.present}
        return Phase("rebut", {name: {"drafts": theirs} for name, theirs in others.items()})
    return majority(drafts) or _ballot(sitting, "decide", sitting.present[:1], drafts)


def generator_critic(sitting: MeetingState) -> Next:
    """The leader writes, the others look for faults, and the leader revises if either finds one."""
    if not (drafts := sitting.drafts("generate", "revise")):
        return _ask_leader(sitting, "generate")
    (draft,) = drafts
    if (critics := [name for name in sitting.present if name != draft.agent]) and not sitting.held("criticise"):
        return Phase("criticise", {name: {"draft": draft} for name in critics}, ("accept", "reject"))
    verdicts = sitting.answers("criticise")
    if any(each.choice == "reject" for each in verdicts) and not sitting.held("revise"):
        return Phase("revise", {draft.agent: {"verdicts": verdicts}})
    return draft


def decompose(sitting: MeetingState) -> Next:
    """The leader cuts the work up, the others each see only their own parts, and the leader puts it together."""
    if drafts := sitting.drafts("combine", "generate"):
        return drafts[0]
    helpers = sitting.present[1:]
    if not (splits := sitting.answers("split")):
        return _ask_leader(sitting, "split", helpers=len(helpers)) if helpers else _ask_leader(sitting, "generate")
    if not sitting.held("part"):
        shares = {name: splits[0].items[index :: len(helpers)] for index, name in enumerate(helpers)}
        return Phase("part", {name: {"parts": parts} for name, parts in shares.items() if parts})
    work = {each.agent: each.shown for each in sitting.drafts("part")}
    return _ask_leader(sitting, "combine", parts=splits[0].items, results=sitting.answers("part"), work=work)


def disagreed(sitting: MeetingState) -> bool:
    """Different answers, a split vote, or a critic's no. Programs always differ, so that alone does not count."""
    answers_differ = sitting.is_answer and not unanimous(sitting.drafts("solve"))
    votes = {each.choice for each in sitting.answers("vote")}
    return answers_differ or len(votes) > 1 or any(each.choice == "reject" for each in sitting.answers("criticise"))


def _alone(sitting: MeetingState) -> Phase:
    return Phase("solve", {name: {} for name in sitting.present})


def _ask_leader(sitting: MeetingState, phase: str, **shown: object) -> Phase | None:
    return Phase(phase, {sitting.present[0]: shown}) if sitting.present else None


def _ballot(sitting: MeetingState, phase: str, voters: Sequence[str], drafts: Sequence[Draft]) -> Next:
    # In the order of their contents, so that a label says nothing of the author.
    labelled = dict(zip(ascii_uppercase, sorted(drafts, key=lambda each: each.step.tree or ""), strict=False))
    if drafts and voters and not sitting.held(phase):
        return Phase(phase, {name: {"drafts": labelled} for name in voters}, tuple(labelled))
    votes = Counter(labelled[each.choice].agent for each in sitting.answers(phase))
    return max(drafts, key=lambda each: votes[each.agent], default=None)  # A tie goes to the senior role.


STRUCTURES: dict[str, Callable[[MeetingState], Next]] = {
    "voting": voting,
    "debate": debate,
    "generator-critic": generator_critic,
    "decompose": decompose,
}
