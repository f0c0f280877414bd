"""Checks a model request before it is forwarded. An agent's shell can send anything, so nothing is trusted.

Providers and routers keep adding keys that choose another model, route, account or price, and LiteLLM takes any of its
own arguments from a request. So only listed top-level keys pass. An unlisted one is refused if its name shows that it
reroutes the request, and is otherwise removed, so that a newer CLI still works.

Names are compared in lower case and without underscores or hyphens, since some endpoints accept either spelling.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

from coral_mcp import text
from coral_mcp.gateway.exchange import Rejection


def fold(name: object) -> str:
    return str(name).casefold().replace("_", "").replace("-", "")


def _folded_names(written: str) -> frozenset[str]:
    return frozenset(map(fold, written.split()))


# Checked separately, since --web allows them.
WEB_KEYS = _folded_names("mcp_servers web_search_options search_parameters enable_search plugins")
_COMMON = WEB_KEYS | _folded_names(
    "model stream tools tool_choice temperature top_p top_k metadata service_tier cache_control context_management"
)
_OPENAI = _COMMON | _folded_names(
    "frequency_penalty max_tool_calls parallel_tool_calls presence_penalty prompt_cache_key prompt_cache_options "
    "prompt_cache_retention reasoning safety_identifier session_id store stream_options top_logprobs user"
)
_ALLOWED = {
    "messages": _COMMON
    | _folded_names(
        "compaction diagnostics max_tokens messages output_config output_format speed stop_sequences system thinking"
    ),
    "responses": _OPENAI
    | _folded_names(
        "access_programs client_metadata conversation include input instructions max_output_tokens "
        "previous_response_id text truncation"
    ),
    "chat": _OPENAI
    | _folded_names(
        "chat_template_kwargs enable_thinking function_call functions logit_bias logprobs max_completion_tokens "
        "max_tokens messages min_p n prediction reasoning_effort repetition_penalty response_format seed stop "
        "thinking thinking_budget tool_stream top_a usage verbosity"
    ),
    "converse": _folded_names(
        "additional_model_request_fields additional_model_response_field_paths inference_config messages "
        "output_config request_metadata system tool_config"
    ),
    "gemini": _COMMON
    | _folded_names(
        "contents generate_content_request generation_config labels safety_settings system_instruction tool_config"
    ),
}
# At any depth, these name another model, route, key, address or price.
_REROUTING = re.compile(
    r"models?|model(list|group|id|info|map|selection.*)|.*fallback(s|dict|models?)|rout(e|ing|er)(config|settings.*)?"
    r"|(customllm)?provider(options)?|(specific)?deployment(id)?|api(base|key|version)|baseurl|.*costper.*|tags"
    r"|userconfig|extra(body|headers|query)|litellm.*"
)
# Top-level keys that also reroute, or defer the answer, or bring in models and tools that the request does not name.
_UNMETERED = _folded_names(
    "background background_options billing_policy cached_content container headers inference_geo preset prompt "
    "storage_routing thread workspace_id"
)
# A tool's schema, arguments and result may use any name.
_FREE_FORM = re.compile(r".*schema|parameters|input|args|arguments|response|inputexamples")
_EMPTY: tuple[object, ...] = (None, "", [], {})
_REROUTING_HEADER = re.compile(
    rb"(x-(litellm|portkey|pass|bf|mcp)|helicone|cf-aig)-.*|.*(api-?key|api-base|base-url|fallbacks?|-model|-provider)"
    rb"|openai-(organization|project)|x-goog-user-project|anthropic-workspace-id"
    rb"|x-amzn-bedrock-.*|x-vertex-ai-llm-.*"
)


Api = Literal["messages", "responses", "chat", "gemini", "converse"]
JsonObject = dict[str, Any]

DEFAULT_OUTPUT_LIMIT = 64_000

_PATHS: dict[str, dict[Api, str]] = {
    "anthropic": {"messages": r".*/messages(?P<free>/count_tokens)?"},
    "openai": {"responses": r".*/responses(/compact|(?P<free>/input_tokens))?", "chat": r".*/chat/completions"},
    "bedrock": {
        "messages": r".*?/model/(?P<model>.+)/(invoke(-with-response-stream)?|(?P<free>count-tokens))",
        "converse": r".*?/model/(?P<model>.+)/converse(-stream)?",
    },
    "vertex": {"messages": r"(.*/models)?/((?P<free>count-tokens):r|(?P<model>[^/:]+):(streamR|r))awPredict"},
    "gemini": {"gemini": r".*/models/(?P<model>[^/:]+):((streamG|g)enerateContent|(?P<free>countTokens))"},
}
# Google's endpoints take parameters that would cut the usage out of a reply.
_PARAMETER = re.compile(r"|beta=\w+|alt=(sse|json)|api-version=[\w.-]+")
_MODEL = re.compile(r"[!-~]{1,200}")
# LiteLLM asks every model of a list with commas, and an OpenRouter preset can name any.
_SEVERAL_MODELS = re.compile(r",|@preset/", re.IGNORECASE)
_LOCAL_TOOL = re.compile(
    r"function|custom|namespace|localshell|applypatch|functiondeclarations|(toolsearch|computer).*"
    r"|(bash|texteditor|memory)\d+"
)
_WEB_TOOL = re.compile(r"(websearch|webfetch|googlesearch|urlcontext|mcp).*")
_WEB_MODEL = re.compile(r":online|(\b|re)search\b|\bsonar\b")
_LIMIT_KEYS = ("maxtokens", "maxoutputtokens", "maxcompletiontokens")
_PART_KEYS = ("messages", "system", "contents", "content", "parts", "output", "source", "imageurl", "file", "filedata")
_ADDRESS_KEYS = ("url", "imageurl", "fileurl", "fileuri", "filedata")


@dataclass(frozen=True)
class ModelRequest:
    api: Api
    model: str
    body: bytes
    """The body to forward."""
    free: bool
    """The request only counts tokens, and costs nothing."""
    output_limit: int
    uses_stored_context: bool
    """The request continues a conversation that the provider stores, so its size understates its context."""
    terms: Mapping[str, str]
    """Options that affect the price, such as the service tier."""
    removed: tuple[str, ...] = ()
    """Unknown keys that were taken out of the body."""


def read_request(wire: str, target: str, body: bytes, *, web: bool, extra_keys: Collection[str] = ()) -> ModelRequest:
    """Raises `Rejection` for one that could not be metered, or that would reach the web while that is off."""
    api, path = _endpoint(wire, target)
    document = _document(body)
    fields = _folded(document)
    model = unquote(path.get("model") or "") or fields.get("model")
    if not isinstance(model, str) or not _MODEL.fullmatch(model):
        raise Rejection(400, "The request names no model.")
    if _SEVERAL_MODELS.search(f"{model} {fields.get('model')}"):
        raise Rejection(400, "A request that names more than one model cannot be metered. Name one.")
    _check_web_access(api, model, fields, web)
    removed = unknown_keys(api, document, extra_keys)
    # Where the path names the model, a router might believe the body instead.
    dropped = {*removed, *(key for key in document if path.get("model") and fold(key) == "model")}
    sent = {key: value for key, value in document.items() if key not in dropped} if dropped else document
    if api == "chat" and fields.get("stream"):
        sent = _asking_for_usage(sent)
    if sent is not document:
        body = json.dumps(sent, separators=(",", ":")).encode()
    limits = (_folded(fields.get("generationconfig") or fields.get("inferenceconfig")) | fields).get
    limit = next((each for each in map(limits, _LIMIT_KEYS) if type(each) is int and each > 0), DEFAULT_OUTPUT_LIMIT)
    uses_stored_context = bool(fields.get("previousresponseid") or fields.get("conversation"))
    free = bool(path.get("free"))
    return ModelRequest(api, model, body, free, limit, uses_stored_context, terms_in(document), tuple(removed))


def terms_in(document: JsonObject) -> dict[str, str]:
    return {key: value for key in ("service_tier", "speed") if isinstance(value := document.get(key), str)}


def _endpoint(wire: str, target: str) -> tuple[Api, dict[str, str | None]]:
    path, _, query = target.partition("?")
    if all(map(_PARAMETER.fullmatch, query.split("&"))):
        for api, pattern in _PATHS[wire].items():
            if match := re.fullmatch(pattern, path):
                return api, match.groupdict()
    raise Rejection(400, f"A request to {text.one_line(target, 100)} cannot be metered.")


def _document(body: bytes) -> JsonObject:
    try:
        document = json.loads(body.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise Rejection(400, "The body must be one uncompressed JSON object, with no key repeated.")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> JsonObject:
    """Refuse repeated keys, since the endpoint might use the value that was not checked."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError
    return found


def _folded(value: object) -> JsonObject:
    if not isinstance(value, dict):
        return {}
    if len(folded := {fold(key): each for key, each in value.items()}) < len(value):
        raise Rejection(400, "The body spells one key in two ways.")
    return folded


def _asking_for_usage(document: JsonObject) -> JsonObject:
    others = {key: value for key, value in document.items() if fold(key) != "streamoptions"}
    return others | {"stream_options": {"include_usage": True}}


def _check_web_access(api: Api, model: str, fields: JsonObject, web: bool) -> None:
    # Bedrock's Converse holds its tools, and whatever else the model's maker accepts, one level down.
    inner = (fields.get(key) for key in ("toolconfig", "additionalmodelrequestfields") if api == "converse")
    parts = [*_parts(fields), *map(_folded, inner)]
    tools = {kind for part in parts for kind in _tool_kinds(api, part.get("tools"))}
    hosted = sorted(kind for kind in tools if not _LOCAL_TOOL.fullmatch(kind))
    if unmetered := [kind for kind in hosted if not _WEB_TOOL.fullmatch(kind)]:
        name = text.one_line(unmetered[0], 60)
        raise Rejection(400, f"The provider's tool '{name}' cannot be metered. Turn it off in the CLI's settings.")
    extra = _folded(fields.get("additionalmodelrequestfields"))
    options = any(each.get(key) not in (None, False, []) for each in (fields, extra) for key in WEB_KEYS)
    if not web and (hosted or options or _WEB_MODEL.search(model.lower()) or any(map(_has_url, parts))):
        raise Rejection(400, "The web is off, so the provider may not search, fetch or call servers. --web allows it.")


def _parts(fields: JsonObject) -> Iterator[JsonObject]:
    """The request and the parts of its messages, but not the arguments of tool calls, which may hold anything."""
    yield fields
    stack = [fields.get(key) for key in ("input", "systeminstruction", *_PART_KEYS)]
    while stack:
        if isinstance(value := stack.pop(), list):
            stack += value
        elif part := _folded(value):
            yield part
            stack += [part[key] for key in _PART_KEYS if key in part]
            stack.append(_folded(part.get("functionresponse")).get("parts"))


def _tool_kinds(api: Api, tools: object) -> Iterator[str]:
    stack = [tools]
    while stack:
        if isinstance(value := stack.pop(), list):
            stack += value
        elif api == "gemini":
            yield from _folded(value)
        elif api == "converse" and "type" not in _folded(value):
            yield from _folded(value).keys() - {"toolspec", "cachepoint"}
        elif tool := _folded(value):
            yield fold(tool.get("type") or "custom")
            stack.append(tool.get("tools"))


def _has_url(part: JsonObject) -> bool:
    """Whether this message part holds a URL for the provider to fetch."""
    values = (part.get(key) for key in _ADDRESS_KEYS)
    return any(isinstance(value, str) and re.match(r"\s*(?!data:)\w+:", value[:100]) for value in values)


def unknown_keys(api: str, document: dict[str, Any], extra: Collection[str]) -> list[str]:
    """Return the top-level keys to remove. Raise `Rejection` if the request would be rerouted."""
    trusted, unknown = set(map(fold, extra)), []
    for key, value in document.items():
        if (name := fold(key)) in trusted:
            continue
        if name not in _ALLOWED[api]:
            if (value and name in _UNMETERED) or (value not in _EMPTY and _REROUTING.fullmatch(name)):
                raise _refusal(key)
            unknown.append(key)
        elif name == "metadata" and isinstance(value, str):  # LiteLLM would parse it as JSON.
            raise _refusal(key)
        elif name != "generatecontentrequest" and (nested := next(_rerouting_keys(value), None)):
            raise _refusal(f"{key}.{nested}")
    return unknown


def reroutes(header: bytes) -> bool:
    """Whether routers or providers choose a model, route or account by this request header."""
    return bool(_REROUTING_HEADER.fullmatch(header.lower().replace(b"_", b"-")))


def _rerouting_keys(value: object) -> Iterator[str]:
    stack = [value]
    while stack:
        if isinstance(value := stack.pop(), list):
            stack += value
        elif isinstance(value, dict):
            for key, inner in value.items():
                if inner not in _EMPTY and _REROUTING.fullmatch(fold(key)):
                    yield key
                elif isinstance(inner, dict | list) and not _FREE_FORM.fullmatch(fold(key)):
                    stack.append(inner)


def _refusal(key: str) -> Rejection:
    return Rejection(400, f"A request with '{text.one_line(key, 80)}' cannot be metered. Leave that out.")
