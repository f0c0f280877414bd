"""Co-evolution on a stream: one team for each problem, and sandboxes only for those at work."""

from coral_mcp.agents.status import INACTIVE
from coral_mcp.coevolution import lifecycle, membership, rounds
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.formulas import TEAM_SIZE
from coral_mcp.coevolution.meeting import MeetingState
from coral_mcp.store.settings import StopReason
from coral_mcp.store.store import Store


def call_a_meeting(context: Context) -> bool:
    """The round for the next problem. Returns whether it began."""
    store = context.store
    if (problem := store.problems.following()) is None:
        context.host.finish(StopReason.STREAM_FINISHED)
        return False
    if (there := len(membership.available(context))) < (quorum := _quorum(context)):
        _announce_the_wait(context, there, quorum)
        return False
    lifecycle.review_if_due(context)
    task = context.host.task_for(problem)
    return rounds.begin(context, task, problem.niche, task.spec.description, problem.number)


def rest_the_idle(context: Context, sitting: MeetingState | None) -> None:
    """A team keeps its sandboxes between steps, so that its members' background jobs live on."""
    at_work = {step.agent for step in sitting.open_steps} if sitting else set()
    if sitting and sitting.meeting.phase != "verify":
        at_work.update(sitting.present)
    for agent in context.store.agents.all():
        if agent.spawned and agent.name not in at_work and agent.state not in INACTIVE:
            context.store.supervision.order(agent.name, "resting")


def wait_for_quorum(store: Store) -> str:
    """Why the first round has not begun, or nothing."""
    return "" if store.meetings.latest("round", 1) else store.settings.quorum_wait


def _announce_the_wait(context: Context, there: int, quorum: int) -> None:
    store = context.store
    news = f"The first round waits for {quorum} members, and has {there}. To start with fewer: --set quorum={there}"
    if there and news != wait_for_quorum(store):
        store.settings.quorum_wait = news
        store.events.add("run", news)


def _quorum(context: Context) -> int:
    """Clients come one by one, and the first should not have the stream to itself."""
    store = context.store
    if store.meetings.latest("round", 1):
        return 1
    return context.rules.quorum or (1 if any(agent.spawned for agent in store.agents.all()) else TEAM_SIZE)
