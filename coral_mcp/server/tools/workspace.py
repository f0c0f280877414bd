"""The tools about the task and workspaces."""

from coral_mcp import text
from coral_mcp.run.brief import brief
from coral_mcp.run.peers import read_peer
from coral_mcp.run.sight import Sight
from coral_mcp.server import paging
from coral_mcp.server.tools.tool import Arguments, Caller, Tool, in_a_thread

BRIEF_PAGE = 8000
"""More than other pages, so that most briefs come whole."""


class ReadTask(Arguments):
    """Call this first, and again whenever you have lost the thread. Gives your workspace's path, the task and its
    rules, how to work, what is installed, the best score so far and the budget left."""

    cursor: str = ""
    """From the last page."""


class Checkout(Arguments):
    """Replace your workspace's files with those of anyone's attempt, to build on it. Unsubmitted work is saved
    first, under an id that this tool can bring back."""

    attempt: str
    """An attempt such as a17, or saved work such as s2."""


class ReadPeer(Arguments):
    """List or read the files of a peer's live workspace or of an attempt, or compare them with yours. Give either
    agent or attempt. It changes nothing."""

    agent: str = ""
    """A peer's name."""
    attempt: str = ""
    """An id such as a17."""
    path: str = ""
    """A file to read or a folder to list, relative. Default: list everything."""
    diff: bool = False
    """True for a diff from your workspace to theirs."""
    cursor: str = ""
    """From the last page."""


def _read_task(caller: Caller, given: ReadTask) -> str:
    return paging.paged(brief(caller.store, caller.agent), given.cursor, BRIEF_PAGE)


def _checkout(caller: Caller, given: Checkout) -> str:
    agent, sight = caller.agent, Sight(caller.store, caller.agent)
    is_stash = given.attempt.strip().lower().startswith("s")
    source = (
        caller.store.attempts.stash(agent.name, agent.task, given.attempt) if is_stash else sight.base(given.attempt)
    )
    done = caller.run.workspaces.checkout(agent, source, sight.sees)
    reply = f"{done.path} now holds {given.attempt.strip().lower()}, and your next attempt's parent is a{done.parent}."
    if done.saved:
        reply += f" Your unsubmitted work is saved as s{done.saved.number}; checkout_attempt brings it back."
    if done.moved:
        names = text.one_line(", ".join(done.moved), 500)
        reply += f" Ignored files of yours were in the way, and are now in {done.moved_to}/: {names}."
    return f"{reply} Read a file again before you edit it."


def _read_peer(caller: Caller, given: ReadPeer) -> str:
    run, wanted = caller.run, (given.agent, given.attempt, given.path, given.diff)
    content = read_peer(run.store, run.workspaces, caller.agent, *wanted, first_page=not paging.offset(given.cursor))
    return paging.paged(content, given.cursor)


READ_TASK = Tool("read_task", ReadTask, in_a_thread(_read_task), read_only=True)
CHECKOUT = Tool("checkout_attempt", Checkout, in_a_thread(_checkout))
READ_PEER = Tool("read_peer_workspace", ReadPeer, in_a_thread(_read_peer), read_only=True)
