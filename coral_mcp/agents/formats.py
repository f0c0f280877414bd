"""Turns a line of a CLI's output into transcript entries. An agent can forge any line, so none may raise."""

import json
from collections.abc import Callable, Iterator

from coral_mcp.agents.transcript import Entry

_MAX_BLOCKS = 100


def plain(line: str) -> list[Entry]:
    return [Entry("text", line)]


def claude(line: str) -> list[Entry]:
    """The `stream-json` output of Claude Code."""
    try:
        event = json.loads(line)
        return list(_claude_event(event)) if isinstance(event, dict) else plain(line)
    except (ValueError, RecursionError):
        return plain(line)


def _claude_event(event: dict[str, object]) -> Iterator[Entry]:
    match event:
        case {"type": "system", "subtype": "init", "session_id": str(conversation)}:
            yield Entry("conversation", conversation)
            yield from _claude_servers(event.get("mcp_servers"))
        case {"type": "system", "subtype": "api_retry"}:
            status = event.get("error_status") or "no answer"
            yield Entry("error", f"A model request failed ({status}, {event.get('error')}) and is tried again.")
        case {"type": "system", "subtype": "compact_boundary"}:
            yield Entry("status", "The conversation was compacted.")
        case {"type": "assistant" | "user", "message": {"content": list(blocks)}}:
            for block in blocks[:_MAX_BLOCKS]:
                yield from _claude_block(block)
        case {"type": "result", "is_error": True}:  # Its `subtype` says `success` even after an API error.
            yield Entry("error", str(event.get("result") or event.get("errors") or event.get("terminal_reason")))


def _claude_servers(servers: object) -> Iterator[Entry]:
    match servers:
        case [{"name": "coral", "status": "failed" | "needs-auth"}]:
            yield Entry("error", "The CLI could not connect to the MCP server, so it has none of the run's tools.")


def _claude_block(block: object) -> Iterator[Entry]:
    match block:
        case {"type": "text", "text": str(said)} if said:
            yield Entry("text", said)
        case {"type": "thinking", "thinking": str(thought)} if thought:
            yield Entry("thinking", thought)
        case {"type": "tool_use", "name": str(name), "input": arguments}:
            yield Entry("tool_call", json.dumps(arguments, ensure_ascii=False), name.removeprefix("mcp__coral__"))
        case {"type": "tool_result", "content": content, **rest}:
            yield Entry("tool_result", _claude_content(content), failed=rest.get("is_error") is True)


def _claude_content(content: object) -> str:
    match content:
        case list(parts):
            return "\n".join(map(_claude_content, parts))
        case {"text": str(said)} | str(said):
            return said
        case {"type": str(kind)}:
            return f"[{kind}]"
    return ""


PARSERS: dict[str, Callable[[str], list[Entry]]] = {"claude": claude, "plain": plain}
