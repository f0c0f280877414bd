"""Chooses the provider that Kimi Code would, from the user's variables and its `config.toml`."""

from typing import Any

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.gateway.cli_settings.host import HostSettings, ModelChoice, configured, header_lines, string_at, table_at
from coral_mcp.gateway.providers import Key, Provider, load_provider

_TYPES = ("kimi", "openai", "anthropic")
"""All but the first have a provider file of the same name."""
_HOW = "Run 'export KIMI_MODEL_API_KEY=...', and for another endpoint also set KIMI_MODEL_BASE_URL."


def default_model(settings: HostSettings, choice: ModelChoice, fallback: str) -> str:
    return settings.get("KIMI_MODEL_NAME") or string_at(_entry(settings, ""), "model") or fallback


def providers(settings: HostSettings, choice: ModelChoice, default: Provider) -> list[Provider]:
    if choice.has_own_endpoint(settings):
        return []
    entry = _entry(settings, choice.model)
    source = table_at(settings.config, "kimi", "providers", string_at(entry, "provider"))
    kind = string_at(source, "type") if entry else settings.get("KIMI_MODEL_PROVIDER_TYPE") or "kimi"
    if kind not in _TYPES:
        raise CoralError(
            f"{choice.brand} is set up for a provider of type '{text.one_line(kind, 40)}', but can use only "
            f"{', '.join(_TYPES)} here. {_HOW}"
        )
    base = default if kind == "kimi" else settings.render(load_provider(kind))
    context = entry.get("max_context_size") or settings.get("KIMI_MODEL_MAX_CONTEXT_SIZE")
    common: dict[str, Any] = {"values": {"type": kind, "context_tokens": str(context)}, "passed": ()}
    if not entry:
        variables = default.model_dump(include={"key_variable", "url_variable", "key_optional", "keys", "headers"})
        return [base.model_copy(update=common | variables | {"login": None})]
    key = string_at(source, "api_key") or string_at(source, "env", f"{kind.upper()}_API_KEY")
    url = string_at(source, "base_url") or string_at(source, "env", f"{kind.upper()}_BASE_URL")
    provider = configured(
        base,
        keys=(Key(value=key, source="the API key in its config.toml"),),
        key_variable=string_at(source, "api_key_env"),
        key_optional=False,
        default_url=url or base.default_url,
        headers=header_lines(table_at(source, "custom_headers")),
        how=f"A Kimi login is not read. {_HOW}",
        **common,
    )
    return [provider]


def _entry(settings: HostSettings, model: str) -> dict[str, Any]:
    """The model's entry in `config.toml`, or else the default model's. The variables replace the file."""
    if settings.get("KIMI_MODEL_NAME") or settings.get("KIMI_MODEL_API_KEY"):
        return {}
    config = table_at(settings.config, "kimi")
    default = table_at(config, "models", string_at(config, "default_model"))
    entries = (default, *map(table_at, table_at(config, "models").values()))
    return next((each for each in entries if model and string_at(each, "model") == model), default)
