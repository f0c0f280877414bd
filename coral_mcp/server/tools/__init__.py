"""The MCP tools."""

from typing import Any

from coral_mcp.server.tools import attempts, knowledge, notices, workspace
from coral_mcp.server.tools.tool import Tool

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
