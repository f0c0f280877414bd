"""Chooses the provider that Qwen Code would, from the user's variables and its `settings.json`."""

import re
from typing import Any

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.gateway.cli_settings.host import HostSettings, ModelChoice, configured, header_lines, string_at, table_at
from coral_mcp.gateway.providers import Key, Provider, load_provider

_MODEL_VARIABLES = {
    "openai": ("OPENAI_MODEL", "QWEN_MODEL"),
    "anthropic": ("ANTHROPIC_MODEL",),
    "gemini": ("GEMINI_MODEL",),
}
"""The variables that name a model, by protocol. Each protocol has a provider file of the same name."""
# Unless the settings choose a protocol, it is the first whose variables are all set.
_BY_VARIABLES = (
    ("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_MODEL"),
    ("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL", "QWEN_MODEL"),
    ("gemini", "GEMINI_API_KEY", "GEMINI_MODEL"),
    ("vertex-ai", "GOOGLE_API_KEY", "GOOGLE_MODEL"),
    ("vertex-ai", "GOOGLE_CLOUD_PROJECT", "GOOGLE_MODEL"),
    ("anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_MODEL"),
)


def default_model(settings: HostSettings, choice: ModelChoice, fallback: str) -> str:
    variables = map(settings.get, _MODEL_VARIABLES.get(_protocol(settings), ()))
    return _expanded(settings, string_at(settings.config, "qwen", "model", "name")) or next(
        filter(None, variables), fallback
    )


def providers(settings: HostSettings, choice: ModelChoice, default: Provider) -> list[Provider]:
    if choice.has_own_endpoint(settings):
        return []
    config, protocol = table_at(settings.config, "qwen"), _protocol(settings)
    if protocol not in _MODEL_VARIABLES:
        raise CoralError(
            f"{choice.brand} is set up for '{text.one_line(protocol, 40)}', which it cannot use here. Give it an "
            f"OpenAI-compatible endpoint in {choice.variable('BASE_URL')} and {choice.variable('API_KEY')}."
        )

    def setting(source: object, *keys: str) -> str:
        return _expanded(settings, string_at(source, *keys))

    base, entry = settings.render(load_provider(protocol)), _entry(config, protocol, choice.model)
    auth = {} if entry else table_at(config, "security", "auth")
    url = setting(entry, "baseUrl") or settings.get(base.url_variable) or setting(auth, "baseUrl")
    if protocol == "openai" and not (url or entry or setting(auth, "apiKey")):
        return []
    headers = table_at(entry or table_at(config, "model"), "generationConfig", "customHeaders")
    variable = setting(entry, "envKey") or base.key_variable
    provider = configured(
        base,
        description="",
        url_variable="" if setting(entry, "baseUrl") else base.url_variable,
        default_url=url or (default if protocol == "openai" else base).default_url,
        keys=(Key(variable=variable), Key(value=setting(auth, "apiKey"), source="the API key in its settings")),
        key_variable=variable,
        key_optional=protocol == "openai" and not entry,
        headers=header_lines({name: setting(headers, name) for name in headers}),
        values={"auth_type": protocol},
        passed=(),
    )
    return [provider]


def _protocol(settings: HostSettings) -> str:
    by_variables = (name for name, *variables in _BY_VARIABLES if all(map(settings.get, variables)))
    return string_at(settings.config, "qwen", "security", "auth", "selectedType") or next(by_variables, "openai")


def _expanded(settings: HostSettings, setting: str) -> str:
    """A setting can name variables, as `$NAME` or `${NAME}`."""
    return re.sub(r"\$\{?(\w+)\}?", lambda found: settings.get(found[1]), setting)


def _entry(config: dict[str, Any], protocol: str, model: str) -> dict[str, Any]:
    """The model's entry in `modelProviders`. Of several, the one at the address that the user last picked."""
    entries = [
        table_at(entry)
        for name, group in table_at(config, "modelProviders").items()
        if (string_at(config, "providerProtocol", name) or name) == protocol and isinstance(group, list)
        for entry in group
        if string_at(entry, "id") == model
    ]
    picked = string_at(config, "model", "baseUrl")
    return min(entries, key=lambda entry: not picked or string_at(entry, "baseUrl") != picked, default={})
