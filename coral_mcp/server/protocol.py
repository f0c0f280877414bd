"""The MCP surface that the HTTP server and the stdio bridge share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from coral_mcp import __version__
from coral_mcp.errors import RefusalCode
from coral_mcp.server import resources
from coral_mcp.server.tools.tool import Tool

Context = ServerRequestContext[Any, Any]
WORK = types.Prompt(name="work", description="Join the population and work on the task")


class Answers(Protocol):
    """The requests whose answers depend on a run."""

    async def call_tool(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult: ...

    async def list_resources(
        self, context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListResourcesResult: ...

    async def read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult: ...


def mcp_server(answers: Answers, offered: Sequence[Tool[Any]]) -> Server[Any]:
    tools = [tool.describe() for tool in offered]
    schemas = {tool.name: tool.input_schema for tool in tools}
    work = types.PromptMessage(role="user", content=types.TextContent(text=_text("work_prompt.md")))

    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def list_templates(context: Context, params: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=resources.TEMPLATES)

    async def list_prompts(context: Context, params: object) -> types.ListPromptsResult:
        return types.ListPromptsResult(prompts=[WORK])

    async def get_prompt(context: Context, params: types.GetPromptRequestParams) -> types.GetPromptResult:
        if params.name != WORK.name:
            raise MCPError(types.INVALID_PARAMS, f"The only prompt is '{WORK.name}'.")
        return types.GetPromptResult(description=WORK.description, messages=[work])

    return Server(
        "coral",
        version=__version__,
        instructions=_text("instructions.md"),
        get_tool_input_schema=schemas.get,
        on_list_tools=list_tools,
        on_call_tool=answers.call_tool,
        on_list_resources=answers.list_resources,
        on_list_resource_templates=list_templates,
        on_read_resource=answers.read_resource,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
    )


def refusal(message: str, code: RefusalCode = "refused") -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True, _meta={"code": code})


def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8").strip()
