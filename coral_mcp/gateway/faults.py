"""Classifies failed model requests: some pass with time, and others need the operator."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from coral_mcp import text
from coral_mcp.gateway.exchange import GATEWAY_ERROR
from coral_mcp.task.quantities import Texts
from coral_mcp.task.yaml_file import FileModel, YamlFile

_CODE = re.compile(r'"(?:type|code|status|reason|error_type|__type)\\*"\s*:\s*\\*"?([\w.#-]{1,100})')
_MESSAGE = re.compile(r'"(?:message|detail|error)"\s*:\s*("(?:[^"\\]|\\.)+")', re.IGNORECASE)

# The HTTP status that Anthropic, OpenAI, Google and Bedrock give each error when it comes before the reply begins.
_STATUSES = {
    400: "invalid_request_error invalid_prompt invalid_request invalid_argument failed_precondition "
    "validationexception context_length_exceeded content_filter content_policy_violation cyber_policy bio_policy "
    "misalignment_policy_violation",
    401: "authentication_error invalid_api_key unauthenticated",
    402: "billing_error",
    403: "permission_error permission_denied accessdeniedexception",
    404: "not_found_error model_not_found not_found resourcenotfoundexception",
    413: "request_too_large",
    429: "rate_limit_error rate_limit_exceeded slow_down too_many_requests usage_limit_reached insufficient_quota "
    "resource_exhausted throttlingexception",
    500: "api_error server_error internal internalserverexception modelstreamerrorexception",
    503: "server_is_overloaded service_unavailable_error unavailable serviceunavailableexception",
    504: "timeout_error deadline_exceeded modeltimeoutexception",
    529: "overloaded_error",
}
_STATUS_OF = {code: status for status, codes in _STATUSES.items() for code in codes.split()}
FaultKind = Literal["key", "account", "credit", "quota", "model", "price", "limit", "outage", "context"]
MEANINGS: dict[FaultKind, str] = {
    "key": "its credential was refused",
    "account": "Google does not serve this login; it has discontinued Gemini CLI for individual accounts",
    "credit": "its account has no credit",
    "quota": "its key's plan allows no requests to this model",
    "model": "its model is unknown or not allowed",
    "price": "its requests are refused because its model has no price",
    "limit": "it reached a rate or usage limit",
    "outage": "its model's endpoint is overloaded or out of reach",
    "context": "its context is full",
}
# Providers' error codes that are more specific than the HTTP status that they come with.
_CODES: dict[FaultKind, set[str]] = {
    "credit": {
        *("insufficient_quota", "billing_error", "credit_balance_exhausted", "usage_not_included", "budget_exceeded"),
        *("organization_spend_limit_exceeded", "project_spend_limit_exceeded", "billing_hard_limit_reached"),
        *("billing_not_active", "billing_disabled"),
    },
    "model": {
        *("model_not_found", "model_not_supported", "model_decommissioned", "model_deprecated", "unknown_model"),
        *("deploymentnotfound", "modeldeprecated"),
    },
    "key": {"invalid_api_key", "api_key_invalid"},
    "context": {"context_length_exceeded"},
    "limit": {"usage_limit_reached"},
}
_ZERO_QUOTA = re.compile(r"\blimit: 0(?!\.?[0-9])")
_USUAL_STATUS: dict[FaultKind, int] = {
    "key": 401,
    "credit": 402,
    "quota": 429,
    "model": 404,
    "limit": 429,
    "context": 400,
}
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"(\d{1,6}(?:\.\d+)?) ?(?!ms)([dhms])[a-z]*"
_IN = re.compile(rf"(?:again|retry|resets?) (?:in|after) ((?:{_AMOUNT}[, ]*(?:and )?)+)", re.IGNORECASE)
_EPOCH = re.compile(r'(?:resets_?at"?: ?|limit reached\|)(\d{10})\b', re.IGNORECASE)
_ZONE = r"[a-z]\w{0,30}(?:/[a-z]\w{0,30}){0,2}"  # Strict, since `ZoneInfo` looks it up as a path and as a module.
_AT = re.compile(
    rf"(?:again at|resets?(?: at)?) (1[0-2]|0?\d)(?::([0-5]\d))? ?([ap])m(?: \(({_ZONE})\))?", re.IGNORECASE
)


class Phrases(FileModel):
    """Text in a provider's or a CLI's error that shows its cause, in any letter case.

    `error_phrases.yaml` has those that apply to every brand. A brand's `phrases` add to them.
    """

    context_full: Texts = ()
    usage_limit: Texts = ()
    bad_key: Texts = ()
    no_credit: Texts = ()
    unknown_model: Texts = ()
    unsupported_account: Texts = ()
    rate_limit: Texts = ()
    """Counts only in an error that has no HTTP status."""
    outage: Texts = ()
    """Counts only in an error that has no HTTP status."""


_NO_PHRASES = Phrases()
_COMMON_PHRASES = YamlFile(Path(__file__).with_name("error_phrases.yaml")).as_model(Phrases)


@dataclass(frozen=True)
class ModelReply:
    """The result of one model request, without its content."""

    status: int
    """The endpoint's, or 502 if it could not be reached or its reply was cut off. An error inside a reply with status
    200 gets the status that it stands for."""
    model: str = ""
    error: str = ""
    """The start of a failed reply's body, with secrets redacted."""
    retry_after: float | None = None
    context_tokens: int | None = None
    """All the input of the request, cached or not."""
    kind: FaultKind | Literal["rejected"] | None = None
    """Set if `error` is the gateway's own message, whose wording must not decide anything."""


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    detail: str
    wait: float | None = None
    """Seconds until the provider says that it will be over."""

    @property
    def needs_operator(self) -> bool:
        return self.kind not in ("limit", "outage", "context")

    def __str__(self) -> str:
        return f"{MEANINGS[self.kind]} ({self.detail})"


def own_failure(status: int, message: str) -> ModelReply:
    """A failure that the gateway describes in its own words. Only the status decides its kind."""
    return ModelReply(status, error=message, kind=_kind(status, "", _NO_PHRASES) or "rejected")


def fault_of(reply: ModelReply, phrases: Phrases = _NO_PHRASES) -> Fault | None:
    if reply.kind is None:
        return diagnose(reply.status, reply.error, phrases, reply.retry_after)
    if reply.kind == "rejected":
        return None
    return Fault(reply.kind, reply.error if reply.kind == "price" else describe_error(reply.status, reply.error))


def diagnose(status: int | None, error: str, phrases: Phrases, retry_after: float | None = None) -> Fault | None:
    """Classify a provider's reply, or an error that a CLI printed."""
    error = error[:4000]
    # OpenRouter answers 402 with Retry-After while other requests hold the rest of the credit.
    kind = "limit" if status == 402 and retry_after else _kind(status, error, phrases)
    return kind and Fault(kind, describe_error(status, error), retry_after or reset_in(error))


def describe_error(status: int | None, error: str) -> str:
    """The status and the provider's message, on one line."""
    message = _message_in(error)
    return text.one_line(f"{status}: {message}".removesuffix(": ") if status else message, 500)


def status_for(error: str) -> int:
    """The status to assume for an error inside a reply with status 200. An unknown error counts as an outage."""
    kind = _kind(None, error, _NO_PHRASES)
    return _status_in(error) or (kind and _USUAL_STATUS.get(kind)) or 502


def _kind(status: int | None, error: str, phrases: Phrases) -> FaultKind | None:
    code, codes = status or 0, set(_codes_in(error))
    # A CLI may print one of the gateway's own errors, which can quote any path, host or model name.
    message = "" if GATEWAY_ERROR in codes else error.lower()

    def says(cause: str) -> bool:
        return any(each.lower() in message for source in (_COMMON_PHRASES, phrases) for each in getattr(source, cause))

    rules: tuple[tuple[FaultKind, bool], ...] = (
        *((kind, bool(codes & known)) for kind, known in _CODES.items()),
        ("outage", code >= 500 or code in (408, 499)),
        ("account", says("unsupported_account")),
        ("credit", code == 402 or says("no_credit")),
        ("quota", code in (0, 429) and "quota" in message and bool(_ZERO_QUOTA.search(message))),
        ("limit", code == 429 or says("usage_limit")),
        ("context", code == 413 or says("context_full")),
        ("model", code in (404, 410) or says("unknown_model") or (code == 403 and "model" in message)),
        ("key", code in (401, 403) or says("bad_key")),
        ("outage", code == 409),
        ("limit", not code and says("rate_limit")),
        ("outage", not code and says("outage")),
    )
    return next((kind for kind, applies in rules if applies), None)


def reset_in(message: str) -> float | None:
    """The seconds until the time that a message names, as in `try again in 2h 5m` or `resets 3pm (UTC)`."""
    if match := _EPOCH.search(message):
        return max(int(match[1]) - time.time(), 0)
    if match := _IN.search(message):
        return sum(float(count) * _UNITS[unit] for count, unit in re.findall(_AMOUNT, match[1].lower()))
    if not (match := _AT.search(message)):
        return None
    try:
        now = datetime.now(ZoneInfo(match[4] or "UTC"))  # A sandbox's clock is on UTC.
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None
    hour = int(match[1]) % 12 + (12 if match[3].lower() == "p" else 0)
    return ((now.replace(hour=hour, minute=int(match[2] or 0), second=0) - now) % timedelta(days=1)).total_seconds()


def _codes_in(error: str) -> list[str]:
    """The error's types and codes, in lower case and without AWS's namespace.

    Routers nest errors, CLIs print them inside other text, and long ones are cut, so the JSON need not be valid.
    """
    return [code.rpartition("#")[2].lower() for code in _CODE.findall(error)]


def _message_in(error: str) -> str:
    """The error's message field, or else the whole text."""
    if error.lstrip().startswith(("{", "[")) and (match := _MESSAGE.search(error)):
        with suppress(ValueError):
            return str(json.loads(match[1]))
    return error


def _status_in(error: str) -> int | None:
    """The HTTP status that an error's own fields name or stand for."""
    codes = _codes_in(error)
    if number := next((code for code in codes if re.fullmatch(r"[45][0-9][0-9]", code)), None):
        return int(number)
    # OpenAI gives the type `invalid_request_error` to errors whose code says more.
    return max((_STATUS_OF[code] for code in codes if code in _STATUS_OF), default=None)
