"""Remembers who is billed for each brand, so that resuming in another shell cannot change that unnoticed."""

import os
from collections.abc import Iterable
from typing import TypedDict

from coral_mcp.agents.choices import choices_of
from coral_mcp.agents.credentials import Credential
from coral_mcp.agents.preparation import Kit
from coral_mcp.agents.readers import own_prefix
from coral_mcp.errors import CoralError
from coral_mcp.store.store import Store


class _Account(TypedDict):
    provider: str
    host: str
    subscription: bool
    words: str


def keep_providers(store: Store, kits: Iterable[Kit]) -> None:
    """Blocks. Raises `CoralError` if a brand's provider is not the one that the run had, and nobody asked for that."""
    with store.transaction():
        known: dict[str, _Account] = dict(store.settings.providers)
        earlier, auth = dict(known), choices_of(store).auth
        for kit in kits:
            if kit.credential and (wanted := kit.model_choice):
                # Under a reader, each model can have its own provider.
                name = " ".join((wanted.brand, wanted.model, *wanted.arguments)) if kit.brand.reader else wanted.brand
                known[name] = _account(kit.credential)
                _check(wanted.brand, earlier.get(name, known[name]), known[name], auth)
        store.settings.providers = known


def _account(credential: Credential) -> _Account:
    host = "localhost" if credential.is_local else credential.url.host
    return _Account(
        provider=credential.spec.name, host=host, subscription=credential.subscription, words=credential.account
    )


def _check(brand: str, old: _Account, new: _Account, auth: str | None) -> None:
    variable, paying = f"{own_prefix(brand)}_PROVIDER", "subscription" if new["subscription"] else "key"
    if old["subscription"] != new["subscription"]:
        accepted, how = auth == paying, f"resume with --auth {paying}"
    else:
        same = (old["provider"], old["host"]) == (new["provider"], new["host"])
        accepted = same or os.environ.get(variable, "").strip().lower() == new["provider"]
        how = f"run 'export {variable}={new['provider']}'"
    if not accepted:
        raise CoralError(
            f"In this run {brand} has used {old['words']}, but your current settings choose {new['words']}. "
            f"Restore the earlier settings, or to accept the change, {how}."
        )
