"""Extracts the usage, and any error, from a model's reply as it passes through, streamed or not."""

import base64
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from coral_mcp.gateway.exchange import GATEWAY_ERROR
from coral_mcp.gateway.prices import Usage
from coral_mcp.gateway.requests import Api, JsonObject, terms_in
from coral_mcp.store.spend import Tokens

_PRELUDE = struct.Struct(">III")
_CHECKSUM = 4
# The size of a Bedrock header value, by type. Byte arrays and strings are prefixed with their length instead.
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
MAX_EVENT = 64 << 20
_OUTPUT_KEYS = frozenset(
    ("text", "thinking", "partial_json", "delta", "content", "reasoning_content", "reasoning", "arguments", "args")
)


class ReplyParser:
    """Accepts any bytes. If it cannot find the final usage in them, the meter makes an estimate."""

    def __init__(self, api: Api) -> None:
        self.model = ""
        self.complete = False
        """The provider's final usage has arrived."""
        self.error = ""
        """An error inside a reply with status 200, as JSON."""
        self.finished = False
        """The reply's last event has arrived, so it was not cut off."""
        self.output_chars = 0
        """Characters of output so far."""
        self._api = api
        self._read_usage = _USAGE_READERS[api]
        self._raw_usage: JsonObject = {}
        self._terms: dict[str, str] = {}
        self._searches = 0
        self._streamed: bool | None = None
        self._buffer = bytearray()
        self._unframed = bytearray()
        self._frames: _BedrockStream | None = None

    @property
    def usage(self) -> Usage | None:
        if not self._raw_usage:
            return None
        usage = replace(self._read_usage(self._raw_usage), charged=_charged(self._raw_usage) if self.complete else None)
        return replace(usage, searches=usage.searches or self._searches, terms=self._terms | terms_in(self._raw_usage))

    def feed(self, data: bytes) -> None:
        if self._streamed is None and _is_bedrock_stream(data):
            self._frames, self._streamed = _BedrockStream(), True
        if self._frames:
            data = self._frames.feed(data)
        if self._streamed is None and data.strip():
            self._streamed = not data.lstrip().startswith((b"{", b"["))
        if len(self._buffer) < MAX_EVENT:
            self._buffer += data
        if self._streamed and b"\n" in data:
            *lines, self._buffer = self._buffer.split(b"\n")
            for line in lines:
                self._parse_line(line)

    def end(self) -> None:
        """Call this however the reply ended."""
        if self._streamed:
            self._parse_line(self._buffer)
            self._parse_json(self._unframed)
        elif self._parse_json(self._buffer):
            self.finished = True
        else:
            self.output_chars += len(self._buffer)
        self._buffer, self._unframed = bytearray(), bytearray()

    def _parse_line(self, line: bytearray) -> None:
        if not line.startswith(b"data:"):
            # Gemini ends a stream that fails with bare JSON, over several lines.
            if (self._unframed or line.startswith(b"{")) and len(self._unframed) < MAX_EVENT:
                self._unframed += line
        elif line[5:].strip() == b"[DONE]":
            self.finished = True
        elif not self._parse_json(line[5:]):
            self.output_chars += len(line)

    def _parse_json(self, data: bytearray) -> bool:
        try:
            found = json.loads(data)
            for event in found if isinstance(found, list) else [found]:
                self._parse_event(_object(event))
        except (ValueError, RecursionError):
            return False
        return True

    def _parse_event(self, event: JsonObject) -> None:
        kind = str(event.get("type", ""))
        message = _object(event.get("message")) or _object(event.get("response")) or event
        # The Responses API's other events repeat the text.
        if not kind.startswith("response.") or kind.endswith(".delta"):
            self.output_chars += _output_chars(event)
        if not self.error and (problem := _error_in(kind, message)):
            self.error = json.dumps(problem, ensure_ascii=False).encode(errors="replace").decode()
        self.finished |= _is_last(kind, message)
        if isinstance(model := message.get("model") or message.get("modelVersion"), str):
            self.model = model[:200]
        self._terms |= terms_in(message)
        self._searches = max(self._searches, _searches(message))
        if usage := _object(message.get("usage") or message.get("usageMetadata")):
            self._raw_usage |= {key: value for key, value in usage.items() if value}
            # One path can serve several makers' models, as on Bedrock. Figures in another's form do not mean "free".
            understood = self._read_usage(self._raw_usage).tokens != Tokens() or _charged(self._raw_usage) is not None
            self.complete = understood and self._is_final(kind, message)

    def _is_final(self, kind: str, message: JsonObject) -> bool:
        if self._api == "gemini":
            stopped = any(each.get("finishReason") for each in _objects(message.get("candidates")))
            return self.complete or stopped or bool(_object(message.get("promptFeedback")).get("blockReason"))
        if self._api == "chat" and self._streamed:  # Some servers put a running count in every chunk.
            return self.complete or all(each.get("finish_reason") for each in _objects(message.get("choices")))
        return kind != "message_start"


def count(value: Any, *keys: str) -> int:
    """The number of tokens at these keys, or 0 if it is missing or implausible."""
    for key in keys:
        value = _object(value).get(key)
    return int(value) if type(value) in (int, float) and 0 < value < 1e12 else 0


def _object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[JsonObject]:
    return [_object(each) for each in value] if isinstance(value, list) else []


def _output_chars(value: object, key: str = "") -> int:
    if isinstance(value, dict):
        return sum(_output_chars(each, key if key == "args" else name) for name, each in value.items())
    if isinstance(value, list):
        return sum(_output_chars(each, key) for each in value)
    return len(value) if isinstance(value, str) and key in _OUTPUT_KEYS else 0


def _error_in(kind: str, message: JsonObject) -> object:
    choices = _objects(message.get("choices"))
    if error := next(filter(None, (each.get("error") for each in (message, *choices))), None):
        return error
    if "error" in (kind, message.get("object")):
        return message
    failed = message.get("status") == "failed" or any(each.get("finish_reason") == "error" for each in choices)
    return {"type": GATEWAY_ERROR, "message": "The reply failed, and gave no reason."} if failed else None


def _is_last(kind: str, message: JsonObject) -> bool:
    return bool(
        kind in ("message_stop", "response.completed", "response.incomplete", "response.done")
        or _object(message.get("delta")).get("stop_reason")
        or message.get("stopReason")
        or any(each.get("finish_reason") for each in _objects(message.get("choices")))
        or any(each.get("finishReason") for each in _objects(message.get("candidates")))
        or _object(message.get("promptFeedback")).get("blockReason")
    )


def _searches(message: JsonObject) -> int:
    calls = sum(item.get("type") == "web_search_call" for item in _objects(message.get("output")))
    grounding = (_object(each.get("groundingMetadata")) for each in _objects(message.get("candidates")))
    return calls + sum(len(queries) for each in grounding if isinstance(queries := each.get("webSearchQueries"), list))


def _anthropic(usage: JsonObject) -> Usage:
    # Extra passes by the provider, such as to compact the context, appear only under `iterations`.
    passes = _objects(usage.get("iterations"))

    def total(*keys: str) -> int:
        return max(count(usage, *keys), sum(count(each, *keys) for each in passes))

    cached = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    tokens = Tokens(total("input_tokens"), *cached, total("output_tokens"))
    tokens = replace(tokens, reasoning=total("output_tokens_details", "thinking_tokens"))
    searches = total("server_tool_use", "web_search_requests")
    return Usage(tokens, total("cache_creation", "ephemeral_1h_input_tokens"), searches)


def _openai(usage: JsonObject, sent: str, returned: str) -> Usage:
    context, details = count(usage, sent), usage.get(f"{sent}_details")
    read = min(count(details, "cached_tokens"), context)
    written = min(count(details, "cache_write_tokens"), context - read)
    # Some compatible servers count reasoning in the total alone.
    output = max(count(usage, returned), count(usage, "total_tokens") - context)
    reasoning = count(usage, f"{returned}_details", "reasoning_tokens")
    return Usage(Tokens(context - read - written, read, written, output, reasoning))


def _gemini(usage: JsonObject) -> Usage:
    context = count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount")
    read, thoughts = min(count(usage, "cachedContentTokenCount"), context), count(usage, "thoughtsTokenCount")
    return Usage(Tokens(context - read, read, 0, count(usage, "candidatesTokenCount") + thoughts, thoughts))


def _converse(usage: JsonObject) -> Usage:
    counts = (count(usage, f"{kind}Tokens") for kind in ("input", "cacheReadInput", "cacheWriteInput", "output"))
    long = (count(each, "inputTokens") for each in _objects(usage.get("cacheDetails")) if each.get("ttl") == "1h")
    return Usage(Tokens(*counts), sum(long))


def _charged(usage: JsonObject) -> float | None:
    """What a router such as OpenRouter says it charged. With the user's own key, the model's maker charges too."""
    upstream = _object(usage.get("cost_details")).get("upstream_inference_cost") if usage.get("is_byok") else None
    parts = (each for each in (usage.get("cost"), upstream) if isinstance(each, int | float) and 0 < each < 1e6)
    return sum(parts) or None


_USAGE_READERS: dict[Api, Callable[[JsonObject], Usage]] = {
    "messages": _anthropic,
    "responses": lambda usage: _openai(usage, "input_tokens", "output_tokens"),
    "chat": lambda usage: _openai(usage, "prompt_tokens", "completion_tokens"),
    "gemini": _gemini,
    "converse": _converse,
}


def _is_bedrock_stream(first: bytes) -> bool:
    """A frame begins with its length, which is under 32 MiB. No text begins with such a byte."""
    return first[:1] in (b"\0", b"\1")


class _BedrockStream:
    """Converts Amazon Bedrock's binary stream to server-sent events, and skips frames that it cannot parse.

    botocore has a decoder, but a Bedrock API key works without that extra. The CLI verifies the checksums.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._broken = False

    def feed(self, data: bytes) -> bytes:
        self._buffer += b"" if self._broken else data
        return b"".join(b"data: %s\n" % event.replace(b"\n", b" ") for event in self._events() if event)

    def _events(self) -> Iterator[bytes]:
        while len(self._buffer) >= _PRELUDE.size and not self._broken:
            total, size, _ = _PRELUDE.unpack_from(self._buffer)
            start = _PRELUDE.size + size
            self._broken = total < start + _CHECKSUM or not _is_bedrock_stream(bytes(self._buffer[:1]))
            if self._broken or len(self._buffer) < total:
                return
            frame = bytes(self._buffer[:total])
            del self._buffer[:total]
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
        body = json.loads(payload or b"{}")
        error = {"type": headers.get(":exception-type"), "message": body.get("message") or body.get("Message")}
    elif headers.get(":message-type") == "error":
        error = {"type": headers.get(":error-code"), "message": headers.get(":error-message")}
    elif "bytes" in (event := json.loads(payload)):
        return base64.b64decode(event["bytes"])
    else:  # Converse's events are not wrapped.
        return payload
    return json.dumps({"type": "error", "error": error}).encode()
