"""A member's draft, as others are shown it and as it is compared with theirs."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from coral_mcp import text
from coral_mcp.coevolution import attendance, lessons
from coral_mcp.coevolution import context as wording
from coral_mcp.coevolution import membership as census
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.formulas import ROLES
from coral_mcp.coevolution.tables import Meeting, Problem, Step
from coral_mcp.errors import Refused
from coral_mcp.guest.kit.answers import ANSWER_FILE, MAX_ANSWER, canonical
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.store import Store
from coral_mcp.workspace import diff

MAX_SHOWN = 8000


@dataclass(frozen=True)
class Draft:
    step: Step
    position: str
    """Equal for drafts that give the same answer."""
    shown: str

    @property
    def agent(self) -> str:
        return self.step.agent


def answer_in(store: Store, tree: str) -> str:
    entry = store.snapshots.files(tree).get(ANSWER_FILE)
    fits = entry and entry.size <= MAX_ANSWER
    return store.snapshots.read(entry.oid).decode(errors="replace").strip() if entry and fits else ""


def draft_of(store: Store, step: Step, is_answer: bool) -> Draft:
    assert step.tree is not None
    assert step.parent is not None
    if is_answer:
        answer = answer_in(store, step.tree)
        return Draft(step, canonical(answer), f"Answer: {answer}")
    old, new = (
        diff.FileSet.stored(store.snapshots, each) for each in (store.attempts.get(step.parent).tree, step.tree)
    )
    changes = text.cut(diff.unified(old, new), MAX_SHOWN) or "None."
    return Draft(step, step.tree, f"Changes to a{step.parent}:\n{changes}")


def majority(drafts: Sequence[Draft]) -> Draft | None:
    """The first draft of a position that more than half hold."""
    counts = Counter(each.position for each in drafts)
    return next((each for each in drafts if 2 * counts[each.position] > len(drafts)), None)


def unanimous(drafts: Sequence[Draft]) -> bool:
    return len({each.position for each in drafts}) <= 1


# A meeting as it stands now, and the way to move it on.


STEP_NOTICE = "step"


@dataclass(frozen=True)
class Phase:
    name: str
    """Also that of its prompt."""
    shown: Mapping[str, Mapping[str, object]]
    """Who is asked, and what each of them sees."""
    choices: Sequence[str] = field(default=())
    insight: int | None = None


class MeetingState:
    """Make a new one after each change."""

    def __init__(self, context: Context, meeting: Meeting) -> None:
        self.context, self.store, self.rules = context, context.store, context.rules
        self.meeting = meeting
        self.steps = self.store.meetings.steps(meeting.id)

    @cached_property
    def problem(self) -> Problem | None:
        return self.store.problems.get(self.meeting.problem) if self.meeting.problem else None

    @property
    def is_answer(self) -> bool:
        return self.problem is not None and self.problem.kind == "answer"

    @property
    def present(self) -> list[str]:
        """Leader first. One that misses a step is asked no more, so that its time-out is paid once."""
        absent = {step.agent for step in self.steps if step.state == "missed"}
        return [name for name in self.meeting.team if name not in absent]

    @property
    def open_steps(self) -> list[Step]:
        return [step for step in self.steps if step.state == "open"]

    @property
    def attempt(self) -> Attempt | None:
        return None if self.meeting.attempt is None else self.store.attempts.get(self.meeting.attempt)

    def held(self, phase: str) -> int:
        return len({step.stage for step in self.steps if step.phase == phase})

    def answers(self, *phases: str) -> list[Step]:
        return [step for step in self.steps if step.phase in phases and step.state == "answered"]

    def drafts(self, *phases: str) -> list[Draft]:
        """Each member's latest of these phases, in the team's order."""
        latest = {step.agent: step for step in self.answers(*phases) if step.tree}
        return [draft_of(self.store, latest[name], self.is_answer) for name in self.meeting.team if name in latest]

    def enter(self, phase: Phase) -> None:
        meeting = self.store.meetings.update(self.meeting, phase=phase.name, stage=self.meeting.stage + 1)
        for name, shown in phase.shown.items():
            self._ask(meeting, phase, name, shown)

    def submit(self, step: Step, title: str, phase: str) -> Attempt | None:
        """Have a draft graded. None if the run takes no attempts now."""
        assert step.tree is not None
        assert step.parent is not None
        if attempt := self.context.host.submit(step.agent, text.one_line(title), step.parent, step.tree):
            self.store.meetings.update(self.meeting, phase=phase, draft=step.id, attempt=attempt.number)
        return attempt

    def end(self, **columns: object) -> None:
        self.store.meetings.update(self.meeting, ended=time.time(), **columns)

    def _ask(self, meeting: Meeting, phase: Phase, name: str, shown: Mapping[str, object]) -> None:
        store, agent = self.store, self.store.agents.get(name)
        task = store.tasks.get(meeting.task)
        # A dream carries on in the conversations of its round. A retry must know nothing of them.
        starts = phase.name == "verify" or (meeting.round is None and all(each.agent != name for each in self.steps))
        prompt = wording.render(
            f"phases/{phase.name}",
            **shown,
            meeting=meeting,
            problem=self.problem,
            statement=task.spec.description if starts and self.problem else "",
            mind=lessons.mind_of(store, self.rules, agent, meeting.niche, meeting.subject) if starts else "",
            role=dict(zip(meeting.team, ROLES, strict=False)).get(name),
            choices=phase.choices,
        )
        step = store.meetings.add_step(meeting, name, prompt, phase.choices, phase.insight)
        if not (agent.spawned and self.problem):  # That one is told to end its turn, and gets the step as a prompt.
            wording.notify(self.context, name, STEP_NOTICE, wording.render("step_due", step=step, meeting=meeting))
        if starts and self.problem:
            try:
                self.context.host.seat(agent, task)
            except Refused as error:  # It has spoilt its own workspace, which must not stop the others.
                store.events.add("warning", f"cannot start on {task.name}. {error}", name)
                miss(self.context, step)


def miss(context: Context, step: Step) -> None:
    store, membership = context.store, context.store.pool.membership(step.agent)
    agent = store.agents.get(step.agent)
    store.meetings.close_step(step, "missed")
    store.notices.withdraw(agent.name, STEP_NOTICE)
    store.events.add("agent", f"did not answer step {step.name} ({step.phase})", agent.name)
    if membership.excused_until > step.created or census.cannot_answer(agent):
        return
    heard = context.presence.last_call(agent.name) or 0
    if not agent.spawned and heard < step.created and not context.presence.in_call(agent.name):
        attendance.depart(store, agent.name)
    misses = membership.misses + 1
    if context.on_stream and agent.spawned and misses >= context.rules.max_misses:
        reason = f"{misses} steps in a row went unanswered. Read its log, or allow longer with --set step_timeout=1h"
        store.supervision.order(agent.name, "parked", reason)
        store.events.add("warning", f"parked: {reason}", agent.name)
        misses = 0
    store.pool.update(agent.name, misses=misses)
