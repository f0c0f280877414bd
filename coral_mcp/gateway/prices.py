"""What a model's tokens cost: as the operator says, or else by the list that comes with `genai-prices`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.store.spend import Tokens

_FAMILIES = ("opus", "sonnet", "haiku", "fable", "flash-lite", "flash", "pro")
_ALIASES = (*_FAMILIES, "default", "best", "auto", "opusplan")
# Bedrock and OpenRouter put a prefix before the name; Bedrock and Vertex put a version after it.
_VERSIONED = re.compile(
    r"(?P<family>(.*[./])?claude-[a-z]+)-(?P<major>[0-9])([-.](?P<minor>[0-9]))?([-@][0-9]{8})?(-v[0-9](:[0-9])?)?"
)


@dataclass(frozen=True)
class Usage:
    """Everything that affects the cost of one request."""

    tokens: Tokens = field(default_factory=Tokens)
    long_cache_write: int = 0
    """The part of `cache_write` that is kept for an hour, at a higher price."""
    searches: int = 0
    terms: Mapping[str, str] = field(default_factory=dict)
    """Such as the service tier."""
    charged: float | None = None
    """In US dollars, if the reply says so."""


@dataclass(frozen=True)
class Price:
    """US dollars per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float

    def of(self, tokens: Tokens) -> float:
        cached = tokens.cache_read * self.cache_read + tokens.cache_write * self.cache_write
        return (tokens.input * self.input + tokens.output * self.output + cached) / 1e6


def parse_price(model: str, typed: str) -> Price:
    try:
        rates = [float(part.strip().removeprefix("$")) for part in typed.split(",")]
    except ValueError:
        rates = []
    if not 2 <= len(rates) <= 4 or not all(math.isfinite(rate) and 0 <= rate <= 1e9 for rate in rates):
        raise CoralError(
            f"'{text.one_line(typed, 60)}' is not a valid price for {text.one_line(model, 80)}. Write --price "
            "MODEL=INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE]] in US dollars per million tokens, such as 3,15,0.3."
        )
    return Price(*(*rates, rates[0], rates[0])[:4])


def check_price(model: str, typed: str) -> None:
    if not _names_model(typed):
        parse_price(model, typed)


def _names_model(typed: str) -> bool:
    return (
        bool(re.fullmatch(r"[A-Za-z][^\s,]*", typed))
        and _list_cost(_normalised(typed), None, None, Usage()) is not None
    )


def is_alias(model: str) -> bool:
    """Whether this is a name such as `opus`, which a CLI resolves to a current model in its requests."""
    return _normalised(model) in _ALIASES or _normalised(model).startswith("auto-gemini-")


def how_to_price(model: str) -> str:
    name = text.one_line(model, 80)
    return (
        f"Give it with --price {name}=INPUT,OUTPUT in US dollars per million tokens: 0,0 on a server of your own, "
        "or for a deployment, the name of its model."
    )


class Prices:
    """Prices models. Blocks while it first loads the price list, and never uses the network."""

    def __init__(
        self, typed: Mapping[str, str], endpoint: str = "", provider: str = "", own: Mapping[str, str] | None = None
    ) -> None:
        """Precedence: `typed` (from --price), the cost in a reply, `own` (the provider's), the price list."""
        # A name in place of figures says which model a deployment or an alias stands for.
        self._aliases = {_normalised(model): price for model, price in typed.items() if _names_model(price)}
        figures = {model: price for model, price in typed.items() if _normalised(model) not in self._aliases}
        self._given = {_normalised(model): parse_price(model, price) for model, price in figures.items()}
        self._own = {_normalised(model): parse_price(model, price) for model, price in (own or {}).items()}
        self._endpoint = endpoint
        self._provider = provider

    def knows(self, model: str) -> bool:
        return self.cost(model, Usage()) is not None

    def predecessor(self, model: str) -> str | None:
        """For a model that is newer than the price list, the latest earlier version that has a price."""
        if self.knows(model) or not (match := _VERSIONED.fullmatch(_normalised(model))):
            return None
        versions = (divmod(each, 10) for each in reversed(range(int(match["major"] + (match["minor"] or "0")))))
        names = (f"{match['family']}-{major}" + (f"-{minor}" if minor else "") for major, minor in versions)
        return next(filter(self.knows, names), None)

    def billed(self, asked: str, answered: str) -> str:
        """The model to charge for: the one that answered, unless the requested one was given a price."""
        # Bedrock's price depends on the inference profile, which only the request names.
        by_request = (
            self.given(asked) or _normalised(asked) in self._own or (self._provider == "aws" and self.knows(asked))
        )
        return answered if answered and not by_request and self.knows(answered) else asked

    def given(self, model: str) -> Price | None:
        name = _normalised(model)
        family = next((each for each in _FAMILIES if f"-{each}-" in f"-{name}-"), "")
        # A CLI's name for a model may start with a provider, which its requests leave out.
        prefixed = (price for known, price in self._given.items() if known.endswith(f"/{name}"))
        exact = self._given.get(name) or self._given.get(name.partition("/")[2])
        return exact or next(prefixed, None) or self._given.get(family)

    def cost(self, model: str, usage: Usage) -> float | None:
        if price := self.given(model):
            return price.of(usage.tokens)
        if usage.charged is not None:
            return usage.charged
        name = _normalised(model)
        meant = next((it for known, it in self._aliases.items() if name in (known, known.partition("/")[2])), None)
        if not meant and (price := self._own.get(name)):
            return price.of(usage.tokens)
        name = _normalised(meant or name)
        places = [(name, self._endpoint or None, self._provider or None)] if self._endpoint or self._provider else []
        last = name.rpartition("/")[2]  # Of an ARN, this is the model or the inference profile.
        places += [(last, None, self._provider)] if self._provider else []
        places += [(name, None, None), (last, None, None)]
        costs = (_list_cost(*place, usage) for place in places)
        return next((cost for cost in costs if cost is not None), None)


def _normalised(model: str) -> str:
    return re.sub(r"\[\w+\]$", "", model.strip().lower())


def _list_cost(model: str, endpoint: str | None, provider: str | None, usage: Usage) -> float | None:
    import genai_prices  # It takes a third of a second, which a run without paid agents need not spend.

    tokens = usage.tokens
    counts = genai_prices.Usage(
        input_tokens=tokens.context,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        cache_write_1h_tokens=min(usage.long_cache_write, tokens.cache_write),
        output_tokens=tokens.output,
        output_reasoning_tokens=min(tokens.reasoning, tokens.output),
        web_searches=usage.searches,
    )
    try:
        if provider:
            found = genai_prices.calc_price(counts, model, provider_id=provider, price_context=usage.terms)
        else:
            found = genai_prices.calc_price(counts, model, provider_api_url=endpoint, price_context=usage.terms)
    except LookupError:
        return None
    # The list also holds models without prices, and models that are billed by the picture or the second.
    return float(found.total_price) if getattr(found.model_price, "input_mtok", None) is not None else None
