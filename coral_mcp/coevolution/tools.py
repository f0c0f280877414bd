"""The MCP tools that only a co-evolving run has."""

from typing import TYPE_CHECKING, cast

from pydantic import Field

from coral_mcp.coevolution import lessons, single_task, steps, stream
from coral_mcp.coevolution.pool import Pool
from coral_mcp.run.session import AgentSession
from coral_mcp.run.submit import Edit
from coral_mcp.run.tools import Arguments, FileEdit, Many, Reply, Tool, WaitSeconds, paged
from coral_mcp.store.agents import Agent

if TYPE_CHECKING:
    from coral_mcp.coevolution.strategy import PoolStrategy


class TagArguments(Arguments):
    """What `submit_attempt` also takes on a single task."""

    approach: str = ""
    """A short label for its family of ideas, such as annealing. Default: its parent's."""
    insight: str = ""
    """The id of a dream's insight that it tries, such as i3."""


class ReadStep(Tool):
    """Read the step that a team or a dream asks of you, waiting for one if there is none."""

    tool_name = "read_step"
    read_only = True

    wait_seconds: WaitSeconds = 45
    """Default 45; 0 returns at once."""
    cursor: str = ""
    """From the last page."""

    async def call(self, session: AgentSession) -> Reply:
        pool, agent = await session.in_thread(_pool_of, session), session.agent
        if not (agent.spawned and pool.on_stream):  # A member that was skipped for its silence is asked again.
            await session.in_thread(pool.members.clear_misses, agent.name)
        with pool.store.changes.watch(f"steps:{agent.name}", "run") as watch:
            reply = await session.in_thread(_step_or_advice, pool, agent)
            with session.waiting(self.wait_seconds):
                while reply is None:
                    await watch.changed()
                    reply = await session.in_thread(_step_or_advice, pool, agent)
        if reply:
            return Reply(paged(reply, self.cursor))
        reason = await session.in_thread(stream.reason_for_wait, pool)
        return Reply(f"No step waits for you yet. Call read_step again. {reason}".strip())


def _pool_of(session: AgentSession) -> Pool:
    return cast("PoolStrategy", session.strategy).pool


def _step_or_advice(pool: Pool, agent: Agent) -> str | None:
    """None if the agent should wait for a step."""
    if step := steps.read_open_step(pool, agent.name):
        return step
    if pool.store.settings.state not in ("running", "paused"):
        return "The run is ending, and has no more steps. Stop here."
    if not pool.on_stream:
        return "No step waits for you. Go on with your own work: a notice will tell you of the next."
    return "No step waits for you. End your turn: the next comes as a prompt." if agent.spawned else None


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
        pool, agent = _pool_of(session), session.agent
        step = steps.own_step(pool, agent.name, self.step)
        answer = steps.StepAnswer(self.text, self.choice, tuple(self.items), tuple(self.general))
        edits = [Edit(each.path, each.new_content) for each in self.files]
        answer = steps.with_draft(pool, session.workspaces, step, answer, self.answer, edits)
        steps.record_answer(pool, agent.name, self.step, answer)
        if not pool.on_stream:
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
        pool = _pool_of(session)
        niche = None if self.niche.strip().lower() in ("", "general") else single_task.niche_for(pool, self.niche)
        merged = lessons.write(pool, session.agent.name, niche, self.text)
        return "Merged with a lesson of yours that says much the same." if merged else "Kept."
