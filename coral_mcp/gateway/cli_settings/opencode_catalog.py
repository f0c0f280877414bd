"""What OpenCode knows without any settings: its client libraries, and the providers in its catalogue."""

import json
from dataclasses import dataclass
from typing import Any

from coral_mcp.gateway.cli_settings.host import host_path, table_at
from coral_mcp.gateway.providers import HostFile, Wire

COMPATIBLE = "@ai-sdk/openai-compatible"
OPENAI = "@ai-sdk/openai"
AZURE = "@ai-sdk/azure"
ANTHROPIC = "@ai-sdk/anthropic"
BEDROCK = "@ai-sdk/amazon-bedrock"
MANTLE = "@ai-sdk/amazon-bedrock/mantle"
VERTEX = "@ai-sdk/google-vertex"
VERTEX_CLAUDE = "@ai-sdk/google-vertex/anthropic"
OPENROUTER = "@openrouter/ai-sdk-provider"
_GOOGLE = "@ai-sdk/google"
_GEMINI_PATHS = ("/models/*:streamGenerateContent", "/models/*:generateContent")
_VERTEX_HOST = "https://${GOOGLE_VERTEX_ENDPOINT}"
_VERTEX_PUBLISHERS = "projects/${GOOGLE_VERTEX_PROJECT}/locations/${GOOGLE_VERTEX_LOCATION}/publishers"


@dataclass(frozen=True)
class Library:
    """One of the client libraries that OpenCode bundles, and what it does where the settings are silent."""

    url: str = ""
    key_variable: str = ""
    url_variable: str = ""
    wire: Wire = "openai"
    paths: tuple[str, ...] = ("/responses", "/chat/completions")
    header: str = "authorization"
    extra_keys: tuple[str, ...] = ()


LIBRARIES = {
    COMPATIBLE: Library(),
    OPENAI: Library("https://api.openai.com/v1", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
    AZURE: Library("https://${AZURE_RESOURCE_NAME}.openai.azure.com/openai", "AZURE_API_KEY", header="api-key"),
    OPENROUTER: Library("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    ANTHROPIC: Library(
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_BASE_URL",
        "anthropic",
        ("/messages",),
        "x-api-key",
    ),
    _GOOGLE: Library(
        "https://generativelanguage.googleapis.com/v1beta",
        "GOOGLE_GENERATIVE_AI_API_KEY",
        wire="gemini",
        paths=_GEMINI_PATHS,
        header="x-goog-api-key",
    ),
    BEDROCK: Library(
        "https://bedrock-runtime.${AWS_REGION}.amazonaws.com",
        "AWS_BEARER_TOKEN_BEDROCK",
        wire="bedrock",
        paths=("/model/*/converse-stream", "/model/*/converse"),
    ),
    MANTLE: Library("https://bedrock-mantle.${AWS_REGION}.api.aws/openai/v1", "AWS_BEARER_TOKEN_BEDROCK"),
    VERTEX: Library(
        f"{_VERTEX_HOST}/v1beta1/{_VERTEX_PUBLISHERS}/google",
        "GOOGLE_VERTEX_API_KEY",
        wire="gemini",
        paths=_GEMINI_PATHS,
    ),
    VERTEX_CLAUDE: Library(
        f"{_VERTEX_HOST}/v1/{_VERTEX_PUBLISHERS}/anthropic/models",
        wire="vertex",
        paths=("/*:streamRawPredict", "/*:rawPredict"),
        extra_keys=("anthropic_version", "anthropic_beta"),
    ),
    "@ai-sdk/cerebras": Library("https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    "@ai-sdk/groq": Library("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "@ai-sdk/mistral": Library("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "@ai-sdk/togetherai": Library("https://api.together.xyz/v1", "TOGETHER_API_KEY"),
    "@ai-sdk/xai": Library("https://api.x.ai/v1", "XAI_API_KEY"),
}

# For a machine on which OpenCode has never fetched its catalogue.
_COMMON: dict[str, dict[str, Any]] = {
    "openai": {"npm": OPENAI},
    "anthropic": {"npm": ANTHROPIC},
    "google": {"npm": _GOOGLE, "env": ["GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY", "GEMINI_API_KEY"]},
    "openrouter": {"npm": OPENROUTER},
    "azure": {"npm": AZURE},
    "amazon-bedrock": {"npm": BEDROCK},
    "google-vertex": {"npm": VERTEX},
    "google-vertex-anthropic": {"npm": VERTEX_CLAUDE},
    "deepseek": {"env": ["DEEPSEEK_API_KEY"], "api": "https://api.deepseek.com"},
    "lmstudio": {"env": ["LMSTUDIO_API_KEY"], "api": "http://127.0.0.1:1234/v1"},
    "ollama": {"api": "http://127.0.0.1:11434/v1"},
    **{name: {"npm": f"@ai-sdk/{name}"} for name in ("cerebras", "groq", "mistral", "togetherai", "xai")},
}
# Clouds serve other makers' models through other libraries.
_FAMILIES = {
    ("azure", "claude"): {"npm": ANTHROPIC, "api": "https://${AZURE_RESOURCE_NAME}.services.ai.azure.com/anthropic/v1"},
    ("amazon-bedrock", "openai.gpt-5"): {"npm": MANTLE},
    ("amazon-bedrock", "openai.gpt-6"): {"npm": MANTLE},
    ("google-vertex", "claude"): {"npm": VERTEX_CLAUDE},
}


def catalog_provider(name: str) -> dict[str, Any]:
    """Blocks. Empty for a provider that OpenCode does not know."""
    cached = host_path(HostFile(folder_variable="XDG_CACHE_HOME", folder=".cache", name="opencode/models.json"))
    try:
        fetched = json.loads(cached.read_bytes())
    except (OSError, ValueError):  # OpenCode, too, does without a cache that it cannot read.
        fetched = None
    return table_at(fetched, name) or _COMMON.get(name, {})


def catalog_model(provider: str, entry: dict[str, Any], model: str) -> dict[str, Any]:
    family = next((it for (name, start), it in _FAMILIES.items() if name == provider and model.startswith(start)), {})
    return table_at(entry, "models", model) or {"provider": family}
