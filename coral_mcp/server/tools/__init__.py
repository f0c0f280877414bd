"""The MCP tools."""

from typing import Any

from coral_mcp.server.tools import attempts, coevolution, knowledge, notices, workspace
from coral_mcp.server.tools.tool import Tool
from coral_mcp.store.store import Store

TOOLS: tuple[Tool[Any], ...] = (
    workspace.READ_TASK,
    attempts.SUBMIT,
    attempts.READ,
    attempts.LEADERBOARD,
    workspace.CHECKOUT,
    workspace.READ_PEER,
    knowledge.WRITE_NOTE,
    knowledge.READ_NOTE,
    knowledge.PUBLISH_SKILL,
    knowledge.USE_SKILL,
    knowledge.SEARCH,
    notices.SEND_MESSAGE,
    notices.SET_HEARTBEAT,
)


def tools_of(store: Store) -> tuple[Tool[Any], ...]:
    """Blocks. Only a co-evolving run has more."""
    if store.settings.coevolution is None:
        return TOOLS
    own = (
        TOOLS if store.problems.count() else (coevolution.SUBMIT if each is attempts.SUBMIT else each for each in TOOLS)
    )
    return (*own, coevolution.READ_STEP, coevolution.ANSWER_STEP, coevolution.WRITE_LESSON)
