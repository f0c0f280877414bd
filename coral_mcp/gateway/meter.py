"""Records what model requests cost, and refuses an agent's requests once the cost budget is spent."""

import json
import math
import threading
from dataclasses import asdict, dataclass, replace
from typing import Any

from coral_mcp import text
from coral_mcp.gateway.choices import choices_of
from coral_mcp.gateway.credentials import Credential
from coral_mcp.gateway.exchange import Rejection
from coral_mcp.gateway.prices import Prices, Usage, how_to_price
from coral_mcp.gateway.providers import Provider
from coral_mcp.gateway.replies import ReplyParser, count
from coral_mcp.gateway.requests import JsonObject, ModelRequest, read_request
from coral_mcp.store.agents import Agent
from coral_mcp.store.spend import Charge, JudgeRole, Tokens
from coral_mcp.store.store import Store

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_SECOND = 50
"""The assumed speed of hidden reasoning, for estimating a request that was cut off."""
PRESUMED_SECONDS = 10
"""The assumed duration of a request that was in flight when the server was killed."""
MAX_KEY_WARNINGS = 5
_TOKEN_KINDS = ("input", "cache_read", "cache_write", "output")
QUESTION = "Reply with the word OK, and nothing else."
"""What `ProbeMeter` asks in place of the CLI's prompt."""
OUTPUT_TOKENS = 256
"""`ProbeMeter`'s output limit. Some models fail a request that leaves them no room to reason."""
_SHORT_BLOCK = 300
_SHORT_REQUEST = 2000
_MAX_MODEL_CHECKS = 12
_TOOL_KEYS = ("tools", "tool_choice", "toolConfig")


class Unpriced(Rejection):
    """The run has a cost cap, and the request's model has no price."""

    def __init__(self, message: str) -> None:
        super().__init__(400, message)


@dataclass(frozen=True)
class PendingCharge:
    """A request whose estimated cost is stored, until `settle` or `cancel` replaces it."""

    number: int
    request: ModelRequest


class Meter:
    """Meters one agent, or the judge if `agent` is None. Methods block.

    The judge may exceed the cap, so that pending attempts still get their grades.
    """

    max_output_chars = math.inf
    """A reply is cut off after this many characters."""

    def __init__(
        self,
        store: Store,
        agent: Agent | None,
        provider: Provider,
        prices: Prices,
        *,
        web: bool,
        role: JudgeRole = "judge",
    ) -> None:
        self._store = store
        self._agent = agent.name if agent else None
        self._name, self._brand = (agent.name, agent.brand) if agent else ("operator", role)
        self._provider = provider
        self._prices = prices
        self._web = web
        self._reported_keys: set[str] = set()
        self._largest_context = 0
        self._estimated_models: set[str] = set()

    def capped(self) -> bool:
        return self._cap() is not None

    def _cap(self) -> float | None:
        return self._store.settings.budget.max_cost if self._agent else None

    def read(self, target: str, body: bytes) -> ModelRequest:
        provider = self._provider
        try:
            request = read_request(provider.wire, target, body, web=self._web, extra_keys=provider.extra_keys)
        except Rejection as rejection:
            self._store.refusals.add(self._name, "a model request", str(rejection))
            raise
        warnings_left = max(MAX_KEY_WARNINGS - len(self._reported_keys), 0)
        for key in sorted(set(request.removed) - self._reported_keys)[:warnings_left]:
            self._reported_keys.add(key)
            warning = f"sends the unknown key '{text.one_line(key, 60)}' in model requests, and the gateway removes it."
            advice = "To pass it on, list it under credential.extra_keys in a brand file."
            self._store.events.add_once("warning", f"{warning} {advice}", self._name)
        return request

    def open(self, request: ModelRequest) -> PendingCharge:
        """Store an estimate before the request is sent. Rejects with status 400, which no CLI retries."""
        estimate = self._charge(request, ReplyParser(request.api), PRESUMED_SECONDS)
        cap = self._cap()
        if cap is not None and self._store.spend.total() >= cap:
            raise Rejection(400, f"The run's cost budget of {text.dollars(cap)} is spent.")
        if cap is not None and estimate.cost is None:
            reason = (
                f"The price of {request.model} is unknown, so --max-cost cannot hold. {how_to_price(request.model)}"
            )
            self._store.refusals.add(self._name, "a model request", reason)
            raise Unpriced(reason)
        return PendingCharge(self._store.spend.begin(self._name, self._brand, estimate), request)

    def cancel(self, pending: PendingCharge) -> None:
        self._store.spend.cancel(pending.number)

    def settle(self, pending: PendingCharge, reply: ReplyParser, seconds: float) -> None:
        reply.end()
        if reply.error and not (reply.usage or reply.output_chars):
            self.cancel(pending)
            return
        charge = self._charge(pending.request, reply, seconds)
        self._largest_context = max(self._largest_context, charge.tokens.context)
        with self._store.transaction():
            warn_if_unpriced(self._store, self._agent, charge)
            self._store.spend.settle(pending.number, charge)
        if charge.model not in self._estimated_models and (earlier := self._prices.predecessor(charge.model)):
            self._estimated_models.add(charge.model)
            warning = f"uses {charge.model}, whose price is unknown, so its cost is estimated at that of {earlier}."
            _warn_of_price(self._store, self._agent, warning, charge.model)

    def _charge(self, request: ModelRequest, reply: ReplyParser, seconds: float) -> Charge:
        usage = reply.usage or Usage()
        if not reply.complete:
            usage = replace(usage, tokens=self._estimate(request, usage.tokens, reply.output_chars, seconds))
        usage = replace(usage, terms={**request.terms, **usage.terms})
        model = self._prices.billed(request.model, reply.model)
        earlier = self._prices.predecessor(model)
        cost = self._prices.cost(earlier or model, usage)
        return Charge(model, usage.tokens, cost, estimated=bool(earlier) or not reply.complete)

    def _estimate(self, request: ModelRequest, seen: Tokens, output_chars: int, seconds: float) -> Tokens:
        sent = len(request.body) // CHARACTERS_PER_TOKEN + self._largest_context * request.uses_stored_context
        unseen = min(int(seconds) * TOKENS_PER_SECOND, request.output_limit)
        output = max(seen.output, output_chars // CHARACTERS_PER_TOKEN, unseen)
        return replace(seen if seen.context else Tokens(sent), output=output)


def warn_if_unpriced(store: Store, agent: str | None, charge: Charge) -> None:
    """Warn once for each model. Call this before the charge is stored."""
    if charge.cost is None and not store.spend.has_unpriced(charge.model):
        warning = f"uses {text.one_line(charge.model, 80)}, whose price is unknown, so the run's cost leaves it out."
        _warn_of_price(store, agent, warning, charge.model)


def _warn_of_price(store: Store, agent: str | None, warning: str, model: str) -> None:
    store.events.add_once("warning", f"{'' if agent else 'The judge '}{warning} {how_to_price(model)}", agent)


@dataclass(frozen=True)
class ReportedUsage:
    """The usage that a CLI prints. The four token counts do not overlap."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: float | None = None
    """In US dollars."""
    cumulative: bool = False
    """The figures are totals for the whole conversation, including earlier turns."""


def record_usage(store: Store, name: str, credential: Credential | None, usage: ReportedUsage) -> None:
    """Charge what a CLI reports, unless the gateway already meters its requests. Blocks."""
    if credential and credential.metered:
        return
    agent, prices = store.agents.get(name), Prices(choices_of(store).prices)
    model = agent.model or f"{agent.brand}-default"
    prices.knows(model)  # Loads the list before the database is locked.
    figures: dict[str, float] = {kind: count(asdict(usage), kind) for kind in _TOKEN_KINDS}
    figures["cost"] = usage.cost if usage.cost and 0 < usage.cost < 1e9 else 0
    with store.transaction():
        if usage.cumulative:
            figures = _since_last(store, agent, figures)
        if not any(figures.values()):
            return
        tokens = Tokens(*(int(figures[kind]) for kind in _TOKEN_KINDS))
        # A CLI reports a cost of 0 for a model that it does not know.
        own = figures["cost"] and not prices.given(model)
        charge = Charge(model, tokens, figures["cost"] if own else prices.cost(model, Usage(tokens)), estimated=True)
        warn_if_unpriced(store, name, charge)
        store.spend.add_reported(name, agent.brand, charge)


def _since_last(store: Store, agent: Agent, totals: dict[str, float]) -> dict[str, float]:
    if not any(totals.values()):  # A turn that failed at once.
        return totals
    before = store.spend.swap_reported_totals(agent.name, agent.conversation or "", totals)
    if any(totals[key] < figure for key, figure in before.items()):  # The CLI has reset its counters.
        return totals
    return {key: figure - before.get(key, 0) for key, figure in totals.items()}


class ProbeMeter(Meter):
    """For `doctor --live`: forwards the first request to the agent's own model, shortened to a few tokens.

    It keeps its address, headers and settings, so it fails where a real request would. Later requests are refused.
    """

    max_output_chars = 8 * OUTPUT_TOKENS

    def __init__(self, *arguments: Any, model: str | None, subscription: bool, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._named = (model or "").rpartition("/")[2].lower()
        self._subscription = subscription
        self._questions = threading.Semaphore(1)
        self._model_checks = threading.Semaphore(_MAX_MODEL_CHECKS)

    def read(self, target: str, body: bytes) -> ModelRequest:
        request = super().read(target, body)
        if request.free:
            return request
        # On a cloud, Claude Code first asks models for one token each, and picks among those that answer.
        is_model_check = request.output_limit == 1 and len(request.body) < _SHORT_REQUEST
        if is_model_check and self._model_checks.acquire(blocking=False):
            return replace(request, free=True)
        # A side request, such as for a title, offers no tools and goes to another model.
        is_own = self._named in request.model.lower() or b'"tools"' in request.body.replace(b'"tools":[]', b"")
        if not (is_own and self._questions.acquire(blocking=False)):
            raise Rejection(400, "This is a check, which lets only one request through.")
        small = _shortened(request, json.loads(request.body), self._subscription)
        return replace(request, body=json.dumps(small).encode(), output_limit=OUTPUT_TOKENS, uses_stored_context=False)


def _shortened(request: ModelRequest, body: JsonObject, subscription: bool) -> JsonObject:
    def without(*keys: str) -> JsonObject:
        return {key: value for key, value in body.items() if key not in (*keys, *_TOOL_KEYS)}

    messages = [{"role": "user", "content": QUESTION}]
    if request.api == "gemini":
        config = body.get("generationConfig")
        config = (config if isinstance(config, dict) else {}) | {"maxOutputTokens": OUTPUT_TOKENS}
        contents = [{"role": "user", "parts": [{"text": QUESTION}]}]
        return without("systemInstruction") | {"contents": contents, "generationConfig": config}
    if request.api == "converse":
        question = [{"role": "user", "content": [{"text": QUESTION}]}]
        return {"messages": question, "inferenceConfig": {"maxTokens": OUTPUT_TOKENS}}
    if request.api == "responses":
        asked = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]}]
        limit = {} if subscription else {"max_output_tokens": OUTPUT_TOKENS}  # ChatGPT's endpoint refuses a limit.
        return without() | {"input": asked} | ({"instructions": QUESTION} if body.get("instructions") else {}) | limit
    if request.api == "chat":
        key = "max_tokens" if "max_tokens" in body else "max_completion_tokens"
        return without("parallel_tool_calls", "max_completion_tokens", "n") | {"messages": messages, key: OUTPUT_TOKENS}
    # Keep the system prompt's short blocks: they name the CLI, which a subscription requires.
    blocks = body["system"] if isinstance(body.get("system"), list) else []
    system = [block for block in blocks if len(json.dumps(block)) <= _SHORT_BLOCK]
    small = without("system", "thinking", "context_management") | {"messages": messages, "max_tokens": OUTPUT_TOKENS}
    return small | ({"system": system} if system else {})
