"""The MCP tools. To add one:

1. Give `AgentSession` (`run/session.py`) a method that does the work. It reads through `self.scope`.
2. Write a subclass of `Tool` in this package, which calls that method and formats the result. `SendMessage` is short.
3. List the class in `TOOLS`, below.
"""

from coral_mcp.coevolution import tools
from coral_mcp.run.tools import Tool
from coral_mcp.server.tools import attempts, knowledge
from coral_mcp.store.store import Store

TOOLS: tuple[type[Tool], ...] = (
    attempts.ReadTask,
    attempts.SubmitAttempt,
    attempts.ReadAttempt,
    attempts.ReadLeaderboard,
    attempts.CheckoutAttempt,
    attempts.ReadPeerWorkspace,
    knowledge.WriteNote,
    knowledge.ReadNote,
    knowledge.PublishSkill,
    knowledge.UseSkill,
    knowledge.SearchKnowledge,
    knowledge.SendMessage,
    knowledge.SetHeartbeat,
)


def tools_of(store: Store) -> tuple[type[Tool], ...]:
    """Blocks. Only a co-evolving run has more."""
    if store.settings.coevolution is None:
        return TOOLS
    tagged = {} if store.problems.count() else {attempts.SubmitAttempt.tool_name: tools.SubmitTagged}
    own = (tagged.get(tool.tool_name, tool) for tool in TOOLS)
    return (*own, tools.ReadStep, tools.AnswerStep, tools.WriteLesson)
