"""The tools that only a co-evolving run has."""

from pydantic import Field

from coral_mcp.coevolution import lessons, open_ended, steps, stream
from coral_mcp.coevolution.settings import CoevolutionSettings, evolution_of
from coral_mcp.coevolution.strategy import answer_step
from coral_mcp.errors import Refused
from coral_mcp.run.session import AgentSession
from coral_mcp.run.submit import Edit
from coral_mcp.run.tools import FileEdit, Many, Reply, Tool, WaitSeconds, paged
from coral_mcp.server.tools.attempts import SubmitAttempt
from coral_mcp.store.attempts import Attempt


class SubmitTagged(SubmitAttempt):
    __doc__ = SubmitAttempt.__doc__

    approach: str = ""
    """A short label for its family of ideas, such as annealing. Default: its parent's."""
    insight: str = ""
    """The id of a dream's insight that it tries, such as i3."""

    def on_added(self, session: AgentSession, attempt: Attempt) -> None:
        open_ended.tag(session.store, attempt, self.approach, self.insight)


class ReadStep(Tool):
    """Read the step that a team or a dream asks of you, waiting for one if there is none."""

    tool_name = "read_step"
    read_only = True

    wait_seconds: WaitSeconds = 45
    """Default 45; 0 returns at once."""
    cursor: str = ""
    """From the last page."""

    async def call(self, session: AgentSession) -> Reply:
        store, agent = session.store, session.agent
        await session.in_thread(steps.report_back, store, agent)
        with store.changes.watch(f"steps:{agent.name}", "run") as watch:
            found = await session.in_thread(_step_or_reason, session)
            with session.waiting(self.wait_seconds):
                while not found:
                    await watch.changed()
                    found = await session.in_thread(_step_or_reason, session)
        if found:
            return Reply(paged(found, self.cursor))
        why = await session.in_thread(stream.wait_for_quorum, store)
        return Reply(f"No step waits for you yet. Call read_step again. {why}".strip())


class AnswerStep(Tool):
    """Answer your step. The step says which arguments it needs."""

    tool_name = "answer_step"

    step: str
    """Its id, such as t17."""
    text: str = ""
    """Your reasoning or findings, in up to 6,000 characters."""
    answer: str = ""
    """The final answer alone, for a problem that has one."""
    choice: str = ""
    items: Many[str] = Field(default_factory=list)
    """Parts, strategies, lessons or insights; up to 5."""
    general: Many[str] = Field(default_factory=list)
    """Lessons or insights that hold in any niche."""
    files: Many[FileEdit] = Field(default_factory=list)
    """Only if you cannot edit the workspace: whole files as {path, content}, laid over it for your draft."""

    def run(self, session: AgentSession) -> str:
        store, agent = session.store, session.agent
        answer = steps.Answer(self.text, self.choice, tuple(self.items), tuple(self.general))
        edits = [Edit(file.path, file.new_content) for file in self.files]
        answer_step(store, session.workspaces, _rules(session), agent.name, self.step, answer, self.answer, edits)
        if not store.problems.count():
            return "Answered. Go on with your own work: a notice will tell you of your next step."
        return "Answered. End your turn now." if agent.spawned else "Answered. read_step waits for your next step."


class WriteLesson(Tool):
    """Add a lesson on method to your private memory. The relevant ones are put before you when you start work."""

    tool_name = "write_lesson"

    text: str
    """A sentence or two."""
    niche: str = ""
    """The approach or kind of problem that it is about. Leave it out for one that holds everywhere."""

    def run(self, session: AgentSession) -> str:
        general = self.niche.strip().lower() in ("", "general")
        niche = None if general else open_ended.niche_for(session.store, self.niche, 0)
        merged = lessons.write(session.store, _rules(session), session.agent, niche, self.text)
        return "Merged with a lesson of yours that says much the same." if merged else "Kept."


def _step_or_reason(session: AgentSession) -> str:
    """Nothing, if it should wait."""
    if step := steps.current(session.store, session.agent):
        return step
    if session.store.settings.state not in ("running", "paused"):
        return "The run is ending, and has no more steps. Stop here."
    if not session.store.problems.count():
        return "No step waits for you. Go on with your own work: a notice will tell you of the next."
    return "No step waits for you. End your turn: the next comes as a prompt." if session.agent.spawned else ""


def _rules(session: AgentSession) -> CoevolutionSettings:
    if (rules := evolution_of(session.store)) is None:
        raise Refused("This run does not co-evolve.")
    return rules
