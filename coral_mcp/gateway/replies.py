"""Turns the binary framing of Amazon Bedrock's streams into the server-sent events that the meter reads.

botocore has a decoder, but a Bedrock API key works without that extra. The CLI checks the frames' checksums.
"""

import base64
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from coral_mcp.gateway.exchange import GATEWAY_ERROR
from coral_mcp.gateway.prices import Usage
from coral_mcp.gateway.requests import Api, Json, terms_in
from coral_mcp.store.spend import Tokens

_PRELUDE = struct.Struct(">III")
_CHECKSUM = 4
# By a header value's type. Byte arrays and strings, which are missing here, begin with their length.
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


def is_event_stream(first: bytes) -> bool:
    """A frame begins with its length, which is under 32 MiB. No text begins with such a byte."""
    return first[:1] in (b"\0", b"\1")


class EventStream:
    """Takes any bytes, cut anywhere. It leaves out a frame that it cannot understand."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._broken = False

    def feed(self, data: bytes) -> bytes:
        self._rest += b"" if self._broken else data
        return b"".join(b"data: %s\n" % event.replace(b"\n", b" ") for event in self._events() if event)

    def _events(self) -> Iterator[bytes]:
        while len(self._rest) >= _PRELUDE.size and not self._broken:
            total, size, _ = _PRELUDE.unpack_from(self._rest)
            start = _PRELUDE.size + size
            self._broken = total < start + _CHECKSUM or not is_event_stream(bytes(self._rest[:1]))
            if self._broken or len(self._rest) < total:
                return
            frame = bytes(self._rest[:total])
            del self._rest[:total]
            try:
                yield _frame_event(_headers(frame[_PRELUDE.size : start]), frame[start:-_CHECKSUM])
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                continue


def _headers(data: bytes) -> dict[str, str]:
    headers, at = {}, 0
    while at < len(data):
        end = at + 1 + data[at]
        name, kind, at = data[at + 1 : end].decode(), data[end], end + 1
        if (size := _FIXED_SIZES.get(kind)) is None:
            size, at = int.from_bytes(data[at : at + 2]), at + 2
        headers[name], at = data[at : at + size].decode(errors="replace"), at + size
    return headers


def _frame_event(headers: dict[str, str], payload: bytes) -> bytes:
    if headers.get(":message-type") == "exception":
        said = json.loads(payload or b"{}")
        error = {"type": headers.get(":exception-type"), "message": said.get("message") or said.get("Message")}
    elif headers.get(":message-type") == "error":
        error = {"type": headers.get(":error-code"), "message": headers.get(":error-message")}
    elif "bytes" in (event := json.loads(payload)):
        return base64.b64decode(event["bytes"])
    else:  # Converse's events are not wrapped.
        return payload
    return json.dumps({"type": "error", "error": error}).encode()


# Finds the usage, and any error, in a model's reply as it passes, streamed or not.


MAX_EVENT = 64 << 20
_WRITTEN_KEYS = frozenset(
    ("text", "thinking", "partial_json", "delta", "content", "reasoning_content", "reasoning", "arguments", "args")
)


class ReplyParser:
    """Takes any bytes. What it cannot understand leaves it incomplete, and then the meter estimates."""

    def __init__(self, api: Api) -> None:
        self.model = ""
        self.complete = False
        """The provider's final figures have come."""
        self.error = ""
        """What a reply that began well said had gone wrong."""
        self.finished = False
        """The reply's last event has come, so it did not break off."""
        self.written = 0
        """Characters of output so far."""
        self._api = api
        self._usage: Json = {}
        self._terms: dict[str, str] = {}
        self._searches = 0
        self._streamed: bool | None = None
        self._rest = bytearray()
        self._unframed = bytearray()
        self._frames: EventStream | None = None

    @property
    def bill(self) -> Usage | None:
        if not self._usage:
            return None
        bill = replace(_USAGE_READERS[self._api](self._usage), charged=_charged(self._usage) if self.complete else None)
        return replace(bill, searches=bill.searches or self._searches, terms=self._terms | terms_in(self._usage))

    def feed(self, data: bytes) -> None:
        if self._streamed is None and is_event_stream(data):
            self._frames, self._streamed = EventStream(), True
        if self._frames:
            data = self._frames.feed(data)
        if self._streamed is None and data.strip():
            self._streamed = not data.lstrip().startswith((b"{", b"["))
        if len(self._rest) < MAX_EVENT:
            self._rest += data
        if self._streamed and b"\n" in data:
            *lines, self._rest = self._rest.split(b"\n")
            for line in lines:
                self._take_line(line)

    def end(self) -> None:
        """Call this however the reply ended."""
        if self._streamed:
            self._take_line(self._rest)
            self._take(self._unframed)
        elif self._take(self._rest):
            self.finished = True
        else:
            self.written += len(self._rest)
        self._rest, self._unframed = bytearray(), bytearray()

    def _take_line(self, line: bytearray) -> None:
        if not line.startswith(b"data:"):
            # Gemini ends a stream that fails with bare JSON, over several lines.
            if (self._unframed or line.startswith(b"{")) and len(self._unframed) < MAX_EVENT:
                self._unframed += line
        elif line[5:].strip() == b"[DONE]":
            self.finished = True
        elif not self._take(line[5:]):
            self.written += len(line)

    def _take(self, data: bytearray) -> bool:
        try:
            found = json.loads(data)
            for event in found if isinstance(found, list) else [found]:
                self._take_event(_object(event))
        except (ValueError, RecursionError):
            return False
        return True

    def _take_event(self, event: Json) -> None:
        kind = str(event.get("type", ""))
        whole = _object(event.get("message")) or _object(event.get("response")) or event
        if not kind.startswith("response.") or kind.endswith(".delta"):  # Its other events repeat the text.
            self.written += _written(event)
        if not self.error and (problem := _error_in(kind, whole)):
            self.error = json.dumps(problem, ensure_ascii=False).encode(errors="replace").decode()
        self.finished |= _is_last(kind, whole)
        if isinstance(model := whole.get("model") or whole.get("modelVersion"), str):
            self.model = model[:200]
        self._terms |= terms_in(whole)
        self._searches = max(self._searches, _searches(whole))
        if usage := _object(whole.get("usage") or whole.get("usageMetadata")):
            self._usage |= {key: value for key, value in usage.items() if value}
            # One path can serve several makers' models, as on Bedrock. Figures in another's form do not mean "free".
            understood = _USAGE_READERS[self._api](self._usage).tokens != Tokens() or _charged(self._usage) is not None
            self.complete = understood and self._is_final(kind, whole)

    def _is_final(self, kind: str, whole: Json) -> bool:
        if self._api == "gemini":
            stopped = any(each.get("finishReason") for each in _objects(whole.get("candidates")))
            return self.complete or stopped or bool(_object(whole.get("promptFeedback")).get("blockReason"))
        if self._api == "chat" and self._streamed:  # Some servers put a running count in every chunk.
            return self.complete or all(each.get("finish_reason") for each in _objects(whole.get("choices")))
        return kind != "message_start"


def count(value: Any, *keys: str) -> int:
    for key in keys:
        value = _object(value).get(key)
    return int(value) if type(value) in (int, float) and 0 < value < 1e12 else 0


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[Json]:
    return [_object(each) for each in value] if isinstance(value, list) else []


def _written(value: object, key: str = "") -> int:
    if isinstance(value, dict):
        return sum(_written(each, key if key == "args" else name) for name, each in value.items())
    if isinstance(value, list):
        return sum(_written(each, key) for each in value)
    return len(value) if isinstance(value, str) and key in _WRITTEN_KEYS else 0


def _error_in(kind: str, whole: Json) -> object:
    choices = _objects(whole.get("choices"))
    if error := next(filter(None, (each.get("error") for each in (whole, *choices))), None):
        return error
    if "error" in (kind, whole.get("object")):
        return whole
    failed = whole.get("status") == "failed" or any(each.get("finish_reason") == "error" for each in choices)
    return {"type": GATEWAY_ERROR, "message": "The reply failed, and gave no reason."} if failed else None


def _is_last(kind: str, whole: Json) -> bool:
    return bool(
        kind in ("message_stop", "response.completed", "response.incomplete", "response.done")
        or _object(whole.get("delta")).get("stop_reason")
        or whole.get("stopReason")
        or any(each.get("finish_reason") for each in _objects(whole.get("choices")))
        or any(each.get("finishReason") for each in _objects(whole.get("candidates")))
        or _object(whole.get("promptFeedback")).get("blockReason")
    )


def _searches(whole: Json) -> int:
    calls = sum(item.get("type") == "web_search_call" for item in _objects(whole.get("output")))
    grounding = (_object(each.get("groundingMetadata")) for each in _objects(whole.get("candidates")))
    return calls + sum(len(queries) for each in grounding if isinstance(queries := each.get("webSearchQueries"), list))


def _anthropic(usage: Json) -> Usage:
    # Passes that the provider makes by itself, such as to compact the context, show only as iterations.
    passes = _objects(usage.get("iterations"))

    def total(*keys: str) -> int:
        return max(count(usage, *keys), sum(count(each, *keys) for each in passes))

    cached = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    tokens = Tokens(total("input_tokens"), *cached, total("output_tokens"))
    tokens = replace(tokens, reasoning=total("output_tokens_details", "thinking_tokens"))
    searches = total("server_tool_use", "web_search_requests")
    return Usage(tokens, total("cache_creation", "ephemeral_1h_input_tokens"), searches)


def _openai(usage: Json, sent: str, returned: str) -> Usage:
    context, details = count(usage, sent), usage.get(f"{sent}_details")
    read = min(count(details, "cached_tokens"), context)
    written = min(count(details, "cache_write_tokens"), context - read)
    # Some compatible servers count reasoning in the total alone.
    output = max(count(usage, returned), count(usage, "total_tokens") - context)
    reasoning = count(usage, f"{returned}_details", "reasoning_tokens")
    return Usage(Tokens(context - read - written, read, written, output, reasoning))


def _gemini(usage: Json) -> Usage:
    context = count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount")
    read, thoughts = min(count(usage, "cachedContentTokenCount"), context), count(usage, "thoughtsTokenCount")
    return Usage(Tokens(context - read, read, 0, count(usage, "candidatesTokenCount") + thoughts, thoughts))


def _converse(usage: Json) -> Usage:
    counts = (count(usage, f"{kind}Tokens") for kind in ("input", "cacheReadInput", "cacheWriteInput", "output"))
    long = (count(each, "inputTokens") for each in _objects(usage.get("cacheDetails")) if each.get("ttl") == "1h")
    return Usage(Tokens(*counts), sum(long))


def _charged(usage: Json) -> float | None:
    """What a router such as OpenRouter says it charged. With the user's own key, the model's maker charges too."""
    upstream = _object(usage.get("cost_details")).get("upstream_inference_cost") if usage.get("is_byok") else None
    parts = (each for each in (usage.get("cost"), upstream) if isinstance(each, int | float) and 0 < each < 1e6)
    return sum(parts) or None


_USAGE_READERS: dict[Api, Callable[[Json], Usage]] = {
    "messages": _anthropic,
    "responses": lambda usage: _openai(usage, "input_tokens", "output_tokens"),
    "chat": lambda usage: _openai(usage, "prompt_tokens", "completion_tokens"),
    "gemini": _gemini,
    "converse": _converse,
}
