"""Turns the messages of an Agent Client Protocol agent into transcript entries and usage."""

import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from acp import CLIENT_METHODS, RequestError, schema
from acp.utils import serialize_params, validate_model

from coral_mcp import text
from coral_mcp.agents.monitor import TurnMonitor
from coral_mcp.agents.transcript import MAX_TEXT, EntryKind, TranscriptEntry
from coral_mcp.gateway.meter import ReportedUsage
from coral_mcp.guest.relay import MAX_LINE

Message = dict[str, Any]

_MAX_OPEN_CALLS = 256
_MAX_ID = 200
_MAX_ITEMS = 100
_MAX_TOKENS = 10**12
_SERVER_PREFIX = re.compile(r"^(mcp_{1,2})?coral_{1,2}")
_REQUEST_START = re.compile(r'\{\s*(?:"jsonrpc":\s*"2\.0",\s*)?"id":\s*(\d{1,18}|"[\w-]{1,100}"),\s*"method"')


@dataclass
class _ToolCall:
    name: str = ""
    title: str = ""
    output: str = ""
    recorded: bool = False


class MessageHandler:
    """Records an agent's updates, answers its requests, and passes on its responses.

    The library's dispatcher starts a task for every message and logs a traceback for every bad one, with no limit.
    An agent is untrusted, so its messages are handled here one at a time, and only responses reach that dispatcher.
    """

    def __init__(self, monitor: TurnMonitor) -> None:
        self.prompted = False
        """Whether the prompt was sent. Earlier updates replay history, which the transcript already has."""
        self.cancelled = False
        self.last_update = 0.0
        self._monitor = monitor
        self._calls: dict[str, _ToolCall] = {}
        self._stream: tuple[EntryKind, str | None] = ("text", None)
        self._streamed = ""
        self._lock = threading.RLock()
        """The driver flushes `_streamed` when the prompt ends, while another thread may be reading a later chunk."""
        self._usage = ReportedUsage(cumulative=True)

    def read(self, line: str) -> tuple[Message | None, Message | None]:
        """Blocks. Return the response that the line holds, if any, and the answer that it needs, if any."""
        try:
            match json.loads(line):
                case {"method": str(method), "id": int() | str() | None as number, **rest}:
                    return None, {"jsonrpc": "2.0", "id": number} | self._answer(method, rest.get("params"))
                case {"method": str(method), **rest}:
                    if method == CLIENT_METHODS["session_update"]:
                        self._notified(rest.get("params"))
                    return None, None
                case {"id": int(), "result": _} | {"id": int(), "error": {"code": int(), "message": str()}} as response:
                    return response, None
                case {"id": int(number), "error": error}:
                    return {"id": number, "error": RequestError.internal_error(error).to_error_obj()}, None
        except (ValueError, RecursionError):
            # The relay cuts an overlong line. If it was a request, the agent would wait for ever.
            if len(line.encode()) >= MAX_LINE and (start := _REQUEST_START.match(line)):
                refusal = RequestError.invalid_request({"details": f"A message may have {text.size(MAX_LINE)}."})
                return None, {"jsonrpc": "2.0", "id": json.loads(start[1].lstrip("0") or "0")} | _failed(refusal)
        self.record(TranscriptEntry("stderr", line))
        return None, None

    def record(self, *entries: TranscriptEntry) -> None:
        """Record the buffered text as one entry, and then these entries. Blocks."""
        with self._lock:
            streamed, self._streamed = self._streamed, ""
            if pending := [*([TranscriptEntry(self._stream[0], streamed)] if streamed.strip() else []), *entries]:
                self._monitor.record(pending)

    def _answer(self, method: str, params: object) -> Message:
        """The host offers no files and no terminal. The sandbox is the boundary, so the agent may use any tool."""
        if method != CLIENT_METHODS["session_request_permission"]:
            return _failed(RequestError.method_not_found(text.one_line(method)))
        try:
            request = validate_model(params, schema.RequestPermissionRequest)
        except ValueError:
            return _failed(RequestError.invalid_params())
        # "Always" can also switch a mode or write a settings file into the workspace.
        allowing = [each for kind in ("allow_once", "allow_always") for each in request.options if each.kind == kind]
        outcome: schema.AllowedOutcome | schema.DeniedOutcome = schema.DeniedOutcome(outcome="cancelled")
        if allowing and not self.cancelled:
            outcome = schema.AllowedOutcome(outcome="selected", option_id=allowing[0].option_id)
        if request.tool_call.raw_input or request.tool_call.tool_call_id[:_MAX_ID] not in self._calls:
            self._tool_call(request.tool_call, running=True)
        return {"result": serialize_params(schema.RequestPermissionResponse(outcome=outcome))}

    def _notified(self, params: object) -> None:
        self.last_update = time.monotonic()
        if self.prompted:
            with suppress(ValueError):  # Agents send kinds of update that are newer than the schema, or their own.
                self._update(validate_model(params, schema.SessionNotification).update)

    def _update(self, update: object) -> None:
        match update:
            case schema.AgentMessageChunk():
                self._chunk("text", update.message_id, _text_of(update.content))
            case schema.AgentThoughtChunk():
                self._chunk("thinking", update.message_id, _text_of(update.content))
            case schema.ToolCallStart() | schema.ToolCallProgress():
                self._tool_call(update, running=update.status == "in_progress")
            case schema.AgentPlanUpdate():
                steps = (f"[{each.status}] {each.content}" for each in update.entries[:_MAX_ITEMS])
                self.record(TranscriptEntry("status", "\n".join(("Plan:", *steps))))
            case schema.SessionUpdateNotice():
                self.record(TranscriptEntry("status", f"{update.title} {update.description or ''}".strip()))
            case schema.UsageUpdate() if (usage := _usage_of(update)) and usage != self._usage:
                self._usage = usage
                self.record(TranscriptEntry("status", f"Its context holds {update.used:,} tokens.", usage=usage))

    def _chunk(self, kind: EntryKind, message: str | None, chunk: str) -> None:
        with self._lock:
            if chunk and ((kind, message) != self._stream or len(self._streamed) + len(chunk) > MAX_TEXT):
                self.record()
                self._stream = (kind, message)
            self._streamed += chunk

    def _tool_call(
        self, update: schema.ToolCallStart | schema.ToolCallProgress | schema.ToolCallUpdate, *, running: bool
    ) -> None:
        """An update holds only the fields that changed, and a call may be announced before its arguments are known."""
        key, ended = update.tool_call_id[:_MAX_ID], update.status in ("completed", "failed")
        call = self._calls.pop(key, None) or _ToolCall()
        call.title = (update.title or call.title)[:MAX_TEXT]
        named = update.name or (update.field_meta or {}).get("toolName")
        call.name = text.one_line(named if isinstance(named, str) else call.name or _name_in(call.title, update.kind))
        if output := "\n".join(map(_text_of, (update.content or [])[:_MAX_ITEMS])) or _as_text(update.raw_output):
            call.output = text.cut(output, MAX_TEXT)
        if not call.recorded and (update.raw_input or ended or (running and not call.output)):
            call.recorded = True
            arguments = {"title": call.title} if update.raw_input is None else update.raw_input
            self.record(TranscriptEntry("tool_call", _as_text(arguments), _SERVER_PREFIX.sub("", call.name)))
        if ended:
            self.record(TranscriptEntry("tool_result", call.output, failed=update.status == "failed"))
            return
        self._calls[key] = call
        if len(self._calls) > _MAX_OPEN_CALLS:
            del self._calls[next(iter(self._calls))]


def _failed(error: RequestError) -> Message:
    return {"error": error.to_error_obj()}


def _name_in(title: str, kind: str | None) -> str:
    """Few agents name the tool. A title is often its name, with or without arguments, or else a whole command."""
    found = re.match(r"[\w.-]+(?=$|:| ?\()", title)
    return found[0] if found else kind or title


def _as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _text_of(content: object) -> str:
    match content:
        case schema.TextContentBlock():
            return content.text
        case schema.ContentToolCallContent():
            return _text_of(content.content)
        case schema.FileEditToolCallContent():
            return f"[edit of {content.path}]"
    return f"[{getattr(content, 'type', 'content')}]"


def _usage_of(update: schema.UsageUpdate) -> ReportedUsage | None:
    """Both figures cover the whole session. The protocol counts cached tokens as part of the input."""
    cost = update.cost.amount if update.cost and update.cost.currency == "USD" else None
    if (tokens := update.cumulative_usage) is None:
        return ReportedUsage(cost=cost, cumulative=True) if cost else None
    figures = (tokens.input_tokens, tokens.output_tokens, tokens.cached_read_tokens, tokens.cached_write_tokens)
    sent, received, read, written = (min(each or 0, _MAX_TOKENS) for each in figures)
    return ReportedUsage(max(sent - read - written, 0), received, read, written, cost, cumulative=True)
