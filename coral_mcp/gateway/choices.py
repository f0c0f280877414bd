"""The operator's options for spawned agents. The run stores them, so they hold no secret."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from coral_mcp.gateway.allowlist import parse_pattern
from coral_mcp.gateway.prices import check_price
from coral_mcp.store.store import Store


class Choices(BaseModel):
    model_config = ConfigDict(frozen=True)

    allow_unsandboxed: bool = False
    auth: Literal["key", "subscription"] | None = None
    allow_hosts: tuple[str, ...] = ()
    """In addition to the hosts that the task allows."""
    web: bool | None = None
    """None means the task's own setting."""
    versions: dict[str, str] = Field(default_factory=dict)
    """CLI versions, by brand."""
    prices: dict[str, str] = Field(default_factory=dict)
    """By model, as typed: dollars per million tokens, `INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE]]`."""


def choices_of(store: Store) -> Choices:
    return Choices.model_validate(store.settings.choices)


def revised(store: Store, changes: dict[str, Any]) -> Choices:
    """Return the stored choices with these changes. Raises `CoralError` for an invalid host or price."""
    choices = Choices.model_validate(store.settings.choices | changes)
    for host in choices.allow_hosts:
        parse_pattern(host)
    for model, price in choices.prices.items():
        check_price(model, price)
    return choices
