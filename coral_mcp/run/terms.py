"""What spawned agents may spend and reach: checked before anything is built, and said before they start."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from coral_mcp import text
from coral_mcp.agents.brands import Brand, read_brand
from coral_mcp.agents.images import AgentImage, credential_for
from coral_mcp.agents.population import AgentSpec, file_of
from coral_mcp.errors import CoralError
from coral_mcp.gateway.allowlist import Allowlist
from coral_mcp.gateway.choices import choices_of
from coral_mcp.gateway.egress import allowlist_of, host_proxy
from coral_mcp.gateway.prices import Prices, Usage, how_to_price, is_alias
from coral_mcp.store.settings import Budget
from coral_mcp.store.store import Store


def check_terms(store: Store, members: Sequence[AgentSpec]) -> list[str]:
    """Blocks. Returns lines for the banner, and refuses a cost budget that could not hold."""
    typed, budget, reach = choices_of(store).prices, store.settings.budget, allowlist_of(store)
    branded = [(each, read_brand(file_of(each, store.folder))) for each in members]
    paid = [(each, brand) for each, brand in branded if brand.takes_prompts]
    mute = [each.brand for each, brand in branded if not brand.takes_prompts]
    if mute and store.problems.count():
        raise CoralError(f"{mute[0]} takes no prompts, so it cannot work in a stream's teams. Use another brand.")
    unknown = _price_past_requests(store, Prices(typed))
    unknown += [model for member, brand in paid if (model := _unpriced_model(store, member, brand))]
    if unknown and budget.max_cost is not None:
        model = text.one_line(unknown[0], 80)
        raise CoralError(f"--max-cost cannot hold, since the price of {model} is unknown. {how_to_price(model)}")
    lines = [
        f"The price of {model} is unknown, so the run's cost leaves it out. {how_to_price(model)}"
        for model in dict.fromkeys(unknown)
    ]
    return [*lines, _limit_line(budget), _network_line(reach)] if paid else lines


def cost_caveats(store: Store, kits: Mapping[str, AgentImage]) -> list[str]:
    """Blocks. Returns lines for the banner, which `status` repeats."""
    capped = store.settings.budget.max_cost is not None
    lines = [line for name, kit in kits.items() for line in _caveats(name, kit, capped)]
    store.settings.cost_caveats = lines
    return lines


def _price_past_requests(store: Store, prices: Prices) -> list[str]:
    """Returns the models that still have no price."""
    unknown = []
    with store.transaction():
        for number, charge in store.spend.unpriced().items():
            if (cost := prices.cost(charge.model, Usage(charge.tokens))) is None:
                unknown.append(charge.model)
            else:
                store.spend.settle(number, replace(charge, cost=cost))
    return unknown


def _unpriced_model(store: Store, member: AgentSpec, brand: Brand) -> str | None:
    choices, model = choices_of(store), member.model or brand.default_model
    prices = Prices(choices.prices)
    with suppress(CoralError):  # Preparing the agent reports it.
        if credential := credential_for(member.model_choice, brand, choices.auth, store.folder):
            prices, model = credential.prices(choices.prices), credential.model or model
    return None if not model or is_alias(model) or prices.knows(model) else model


def _limit_line(budget: Budget) -> str:
    if budget.max_cost is not None:
        return f"Spending stops at {text.dollars(budget.max_cost)}."
    if budget == Budget():
        return "This run has no limit: agents spend until you stop them. Set --max-cost, --max-time or --max-attempts."
    if budget.max_time is None:
        return "Nothing caps what an agent spends without submitting. --max-cost or --max-time would."
    return "Only the time limit caps spending. --max-cost would cap it in dollars."


def _network_line(reach: Allowlist) -> str:
    opened = [*["any public host (the web is on)"] * reach.web, *map(str, reach.patterns)]
    if not opened:
        return "They reach only this server and their own model."
    way = ", through this machine's proxy" if host_proxy("https") or host_proxy("http") else ""
    return f"Besides this server and their own model, they may reach {', '.join(opened)}{way}."


def _caveats(name: str, kit: AgentImage, capped: bool) -> list[str]:
    credential, lines = kit.credential, []
    if credential and credential.subscription:
        lines += [f"{name} is on a subscription, so its cost is the API-price equivalent, not a bill."]
    if not kit.brand.takes_prompts or (credential and credential.metered):
        return lines
    if kit.brand.plain_output:
        return [
            *lines,
            f"{name} gives no usage figures, so the cost{' and --max-cost leave' if capped else ' leaves'} it out.",
        ]
    approximate = ", if it gives one" if kit.brand.protocol == "acp" else ""
    approximate += ", and --max-cost is approximate" if capped else ""
    return [*lines, f"The requests of {name} cannot be metered, so its cost is the CLI's own account{approximate}."]
