"""Turns a line of a CLI's output into transcript entries. An agent can forge any line, so none may raise."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from coral_mcp.agents.transcript import TranscriptEntry
from coral_mcp.gateway.meter import ReportedUsage
from coral_mcp.gateway.replies import count

_MAX_BLOCKS = 100
_MAX_NUMBER = 1e12
_NO_SERVER = "The CLI could not connect to the MCP server, so it has none of the run's tools."
_STATUS = re.compile(r"""\b(?:status(?: ?code)?|code|HTTP)[\\"':= ]{1,6}([45]\d\d)\b""", re.IGNORECASE)

Event = dict[str, Any]


def plain(line: str) -> list[TranscriptEntry]:
    return [TranscriptEntry("text", line)]


def _parse(read: Callable[[Event], Iterator[TranscriptEntry]], line: str) -> list[TranscriptEntry]:
    try:
        event = json.loads(line)
        return list(read(event)) if isinstance(event, dict) else plain(line)
    except (ValueError, RecursionError):
        return plain(line)


def _claude(event: Event) -> Iterator[TranscriptEntry]:
    """The `stream-json` output of Claude Code."""
    match event:
        case {"type": "system", "subtype": "init", "session_id": str(conversation)}:
            yield TranscriptEntry("conversation", conversation)
            match event.get("mcp_servers"):
                case [{"name": "coral", "status": "failed" | "needs-auth"}]:
                    yield TranscriptEntry("error", _NO_SERVER)
        case {"type": "system", "subtype": "api_retry"}:
            status = event.get("error_status")
            how = f"{status or 'no answer'}, {event.get('error')}"
            yield _failure(f"A model request failed ({how}) and is tried again.", status)
        case {"type": "system", "subtype": "compact_boundary"}:
            yield TranscriptEntry("status", "The conversation was compacted.")
        case {"type": "assistant" | "user", "message": {"content": list(blocks)}}:
            for block in blocks[:_MAX_BLOCKS]:
                yield from _claude_block(block)
        case {"type": "result"}:
            yield from _claude_result(event)


def _claude_result(event: Event) -> Iterator[TranscriptEntry]:
    if isinstance(by_model := event.get("modelUsage"), dict) and by_model:
        keys = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
        sent, received, read, written = (sum(count(each, key) for each in by_model.values()) for key in keys)
        used = ReportedUsage(sent, received, read, written, _dollars(event.get("total_cost_usd")), cumulative=True)
        yield _usage_entry(used, ends_turn=event.get("is_error") is not True)
    if event.get("is_error") is True:  # Its `subtype` says `success` even after an API error.
        message = event.get("result") or event.get("errors") or event.get("terminal_reason")
        yield _failure(str(message), event.get("api_error_status"))


def _claude_block(block: object) -> Iterator[TranscriptEntry]:
    match block:
        case {"type": "text", "text": str(message)} if message:
            yield TranscriptEntry("text", message)
        case {"type": "thinking", "thinking": str(thought)} if thought:
            yield TranscriptEntry("thinking", thought)
        case {"type": "tool_use", "name": str(name), "input": arguments}:
            yield _tool_call(name.removeprefix("mcp__coral__"), arguments)
        case {"type": "tool_result", "content": content, **rest}:
            yield TranscriptEntry("tool_result", _content(content), failed=rest.get("is_error") is True)


def _codex(event: Event) -> Iterator[TranscriptEntry]:
    """The output of `codex exec --json`."""
    match event:
        case {"type": "thread.started", "thread_id": str(conversation)}:
            yield TranscriptEntry("conversation", conversation)
        case {"type": "item.started", "item": {"type": "command_execution", "command": command}}:
            yield _tool_call("shell", {"command": command})
        case {"type": "item.started", "item": {"type": "mcp_tool_call", "tool": str(name), **rest}}:
            yield _tool_call(name, rest.get("arguments"))
        case {"type": "item.completed", "item": dict(item)}:
            yield from _codex_item(item)
        case {"type": "error", "message": str(message)} | {"type": "turn.failed", "error": {"message": str(message)}}:
            yield _failure(message)
        case {"type": "turn.completed", "usage": usage}:
            cached = count(usage, "cached_input_tokens")
            sent = max(count(usage, "input_tokens") - cached, 0)
            yield _usage_entry(ReportedUsage(sent, count(usage, "output_tokens"), cached, cumulative=True))


def _codex_item(item: Event) -> Iterator[TranscriptEntry]:
    failed = item.get("status") == "failed"
    match item:
        case {"type": "agent_message", "text": str(message)} if message:
            yield TranscriptEntry("text", message)
        case {"type": "reasoning", "text": str(thought)} if thought:
            yield TranscriptEntry("thinking", thought)
        case {"type": "command_execution", "aggregated_output": output}:
            yield TranscriptEntry("tool_result", _content(output), failed=failed)
        case {"type": "mcp_tool_call"}:
            yield TranscriptEntry("tool_result", _content(item.get("result") or item.get("error")), failed=failed)
        case {"type": "file_change" | "web_search" as name}:
            yield _tool_call(name, item.get("changes") or item.get("query"))
        case {"type": "error", "message": str(message)}:  # A warning: the turn goes on.
            yield TranscriptEntry("status", message)


def _gemini(event: Event) -> Iterator[TranscriptEntry]:
    """The `stream-json` output of Gemini CLI."""
    match event:
        case {"type": "init", "session_id": str(conversation)}:
            yield TranscriptEntry("conversation", conversation)
        case {"type": "message", "role": "assistant", "content": str(message)} if message:
            yield TranscriptEntry("text", message)
        case {"type": "tool_use", "tool_name": str(name)}:
            yield _tool_call(name.removeprefix("mcp_coral_"), event.get("parameters"))
        case {"type": "tool_result"}:
            output = _content(event.get("output") or event.get("error"))
            yield TranscriptEntry("tool_result", output, failed=event.get("status") == "error")
        case {"type": "error", "message": str(message)}:
            yield TranscriptEntry("status", message) if event.get("severity") == "warning" else _failure(message)
        case {"type": "result"}:
            yield from _gemini_result(event)


def _gemini_result(event: Event) -> Iterator[TranscriptEntry]:
    stats = event.get("stats")
    if total := count(stats, "total_tokens"):
        sent, cached = count(stats, "input_tokens"), count(stats, "cached")
        received = max(total - sent, count(stats, "output_tokens"))  # Only the total includes thinking tokens.
        yield _usage_entry(ReportedUsage(max(sent - cached, 0), received, cached))
    if event.get("status") == "error":
        yield _failure(_content(event.get("error")))


def _opencode(event: Event) -> Iterator[TranscriptEntry]:
    """The output of `opencode run --format json`. It has no opening event, so each step names the conversation."""
    match event:
        case {"type": "step_start", "sessionID": str(conversation)}:
            yield TranscriptEntry("conversation", conversation)
        case {"type": "text" | "reasoning" as kind, "part": {"text": str(message)}} if message:
            yield TranscriptEntry("text" if kind == "text" else "thinking", message)
        case {"type": "tool_use", "part": {"tool": str(name), "state": dict(state)}}:
            yield _tool_call(name.removeprefix("coral_"), state.get("input"))
            output = _content(state.get("output") or state.get("error"))
            yield TranscriptEntry("tool_result", output, failed=state.get("status") == "error")
        case {"type": "step_finish", "part": {"tokens": dict(tokens), **rest}}:
            received = count(tokens, "output") + count(tokens, "reasoning")
            read, written = count(tokens, "cache", "read"), count(tokens, "cache", "write")
            cost = _dollars(rest.get("cost")) or None  # It gives 0 for a model whose price it does not know.
            yield _usage_entry(ReportedUsage(count(tokens, "input"), received, read, written, cost))
        case {"type": "error", "error": {"data": dict(data), **rest}}:
            yield _failure(f"{rest.get('name')}: {_content(data)}", data.get("statusCode"))
        case {"type": "error"}:
            yield _failure(str(event.get("error")))


def _tool_call(tool: str, arguments: object) -> TranscriptEntry:
    return TranscriptEntry("tool_call", json.dumps(arguments, ensure_ascii=False), tool)


def _failure(message: str, status: object = None) -> TranscriptEntry:
    if isinstance(status, int) and 400 <= status < 600:
        return TranscriptEntry("error", message, status=status)
    found = _STATUS.search(message[:2000])
    return TranscriptEntry("error", message, status=int(found[1]) if found else None)


def _usage_entry(usage: ReportedUsage, *, ends_turn: bool = False) -> TranscriptEntry:
    sent = usage.input + usage.cache_read + usage.cache_write
    so_far = " so far" if usage.cumulative else ""
    summary = f"Used {sent:,} tokens of input and {usage.output:,} of output{so_far}."
    return TranscriptEntry("status", summary, usage=usage, ends_turn=ends_turn)


def _dollars(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < _MAX_NUMBER else None


def _content(content: object) -> str:
    match content:
        case list(parts):
            return "\n".join(map(_content, parts))
        case {"text": str(message)} | {"message": str(message)} | str(message):
            return message
        case {"content": parts}:
            return _content(parts)
        case {"type": str(kind)}:
            return f"[{kind}]"
    return ""


PARSERS: dict[str, Callable[[str], list[TranscriptEntry]]] = {
    "claude": partial(_parse, _claude),
    "codex": partial(_parse, _codex),
    "gemini": partial(_parse, _gemini),
    "opencode": partial(_parse, _opencode),
    "plain": plain,
}
