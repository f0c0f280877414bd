"""Finds the provider that a bare `opencode --model PROVIDER/MODEL` would use, from the user's files and variables."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import json5

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.gateway.cli_settings import opencode_catalog
from coral_mcp.gateway.cli_settings.host import (
    HostSettings,
    ModelChoice,
    header_lines,
    host_path,
    merged,
    read_document,
    string_at,
    table_at,
    vertex_host,
)
from coral_mcp.gateway.exchange import Rejection
from coral_mcp.gateway.prices import Prices
from coral_mcp.gateway.providers import HostFile, Key, Provider
from coral_mcp.gateway.requests import unknown_keys

_CONFIG_NAMES = ("opencode.json", "opencode.jsonc")
_REFERENCE = re.compile(r"\{(env|file):([^}]+)\}")
_PLACEHOLDER = re.compile(r"\$\{([^}]+)\}")
_OPENAI_REASONING = re.compile(r"gpt-([5-9]|[1-9]\d+(?!-turbo)\b)|o[1-9]\b")
# Only these enter the sandbox. A provider's other settings can hold keys.
_MODEL_KEYS = (
    *("id", "family", "release_date", "attachment", "reasoning", "temperature", "tool_call", "interleaved"),
    *("modalities", "options"),
)
_OPTION_KEYS = ("useCompletionUrls", "setCacheKey")
_VERTEX_PROJECTS = ("GOOGLE_VERTEX_PROJECT", "GOOGLE_CLOUD_PROJECT", "GCP_PROJECT", "GCLOUD_PROJECT")
_VERTEX_LOCATIONS = ("GOOGLE_VERTEX_LOCATION", "GOOGLE_CLOUD_LOCATION", "VERTEX_LOCATION")
_PRICE_LISTS = {"azure": "azure", "openrouter": "openrouter", "amazon-bedrock": "aws", "google-vertex": "google"}


def default_model(settings: HostSettings, choice: ModelChoice, fallback: str) -> str:
    _check_project(settings, "model")
    return string_at(_config(settings), "model") or fallback


def providers(settings: HostSettings, choice: ModelChoice, default: Provider) -> list[Provider]:
    forced = settings.get(choice.variable("PROVIDER"))
    name, _, model = choice.model.partition("/") if "/" in choice.model else ("openai", "", choice.model)
    if choice.has_own_endpoint(settings):
        return [_own_endpoint(settings, choice, default, name, model)]
    shell_url = settings.get(default.url_variable)
    if forced and forced != name:
        name, model = forced, choice.model
    if shell_url and name == "openai" and _prefix_is_part_of_name(choice.model, shell_url):
        return [_endpoint(settings, choice, default, shell_url)]
    builder = _ProviderBuilder(settings, choice, name, model)
    if forced:  # One that OpenCode does not know may be a provider file.
        return [builder.provider()] if builder.is_known else []
    if not builder.is_set_up and (shell_url or "/" not in choice.model):  # As in org/model, on a server of the user's.
        return [_endpoint(settings, choice, default, shell_url or default.default_url)]
    return [builder.provider()]


def _prefix_is_part_of_name(model: str, url: str) -> bool:
    """Whether the endpoint expects the whole model name, including a leading `openai/`."""
    return not model.startswith("openai/") or "gpt-oss" in model or "//openrouter.ai" in url


def _own_endpoint(settings: HostSettings, choice: ModelChoice, default: Provider, name: str, model: str) -> Provider:
    if url := settings.get(choice.variable("BASE_URL")):
        return _endpoint(settings, choice, default, url)
    if name != "openai" and not settings.get(choice.variable("PROVIDER")):
        raise CoralError(
            f"{choice.variable('API_KEY')} would go to OpenAI, which has no model {text.one_line(choice.model, 80)}. "
            f"Set {choice.variable('BASE_URL')} too, or unset it and use that provider's own variable."
        )
    return _endpoint(settings, choice._replace(model=model), default, default.default_url)


def _endpoint(settings: HostSettings, choice: ModelChoice, default: Provider, url: str) -> Provider:
    """An address that OpenCode knows nothing about, so the API is chosen here.

    OpenAI's reasoning models take tools only through Responses, and many other servers have only Chat Completions.
    """
    api = settings.get(choice.variable("API")).lower()
    if api not in ("", "chat", "responses"):
        raise CoralError(f"{choice.variable('API')} must be chat or responses. Correct it, or unset it.")
    values = {"id": "coral", "npm": opencode_catalog.COMPATIBLE, "model": choice.model}
    if ".openai.azure.com" in url or "api-version=" in url:
        chat = api == "chat" or (not api and "/deployments/" in url)
        values |= {
            "id": "azure",
            "npm": opencode_catalog.AZURE,
            "options": _json_members({"useCompletionUrls": chat}, _OPTION_KEYS),
        }
        default = default.model_copy(update={"header": "api-key", "prefix": "", "prices": "azure"})
    elif api == "responses" or (not api and (url == default.default_url or _OPENAI_REASONING.match(choice.model))):
        values |= {"id": "openai", "npm": opencode_catalog.OPENAI}
    return default.model_copy(update={"values": values})


def _json_members(settings: dict[str, Any], keys: tuple[str, ...]) -> str:
    """Serialise these settings as the first members of a JSON object, which the brand's template completes."""
    return "".join(f'"{key}": {json.dumps(settings[key])}, ' for key in keys if key in settings)


def _config(settings: HostSettings) -> dict[str, Any]:
    """Merge OpenCode's settings files, except a project's own."""
    home = host_path(HostFile(folder_variable="XDG_CONFIG_HOME", folder=".config", name="opencode"))
    files = [home / name for name in ("config.json", *_CONFIG_NAMES)]
    files += [Path(it).absolute() for it in [settings.get("OPENCODE_CONFIG")] if it]
    folders = filter(None, (str(Path.home() / ".opencode"), settings.get("OPENCODE_CONFIG_DIR")))
    files += [Path(folder, name).absolute() for folder in folders for name in _CONFIG_NAMES]
    layers = [_with_folder(read_document(file, "json"), file.parent) for file in files]
    inline = _inline(settings, "OPENCODE_CONFIG_CONTENT")
    managed = (_with_folder(read_document(it, "json"), it.parent) for it in _managed_files())
    config = merged(*layers, inline, *managed)
    return config | {"model": _substituted(string_at(config, "model"), settings)}


def _inline(settings: HostSettings, variable: str) -> dict[str, Any]:
    try:
        return table_at(json5.loads(settings.get(variable) or "{}"))
    except (ValueError, RecursionError):
        raise CoralError(f"{variable} may say who is billed, but is not valid JSON. Correct it.") from None


def _managed_files() -> Iterator[Path]:
    for folder in ("/etc/opencode", "/Library/Application Support/opencode"):
        yield from (Path(folder, name) for name in _CONFIG_NAMES)


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_string(each, change) for key, each in value.items()}
    return change(value) if isinstance(value, str) else value


def _with_folder(config: dict[str, Any] | None, folder: Path) -> Any:
    """Make each `{file:...}` absolute, since it starts from the folder of the file that holds it."""

    def absolute(match: re.Match[str]) -> str:
        path = Path.home() / match[2][2:] if match[2].startswith("~/") else folder / match[2]
        return f"{{file:{path}}}" if match[1] == "file" else match[0]

    return _each_string(config, lambda written: _REFERENCE.sub(absolute, written))


def _substituted(config: Any, settings: HostSettings) -> Any:
    def content(match: re.Match[str]) -> str:
        try:
            return settings.get(match[2]) if match[1] == "env" else Path(match[2]).read_text(encoding="utf-8").strip()
        except (OSError, ValueError):
            raise CoralError(f"OpenCode's settings name {match[2]}, which cannot be read. Correct them.") from None

    return _each_string(config, lambda written: _REFERENCE.sub(content, written))


def _check_project(settings: HostSettings, *keys: str) -> None:
    """Refuse a project file that sets these keys. It is untrusted, and `resume` may run in another folder."""
    if settings.get("OPENCODE_DISABLE_PROJECT_CONFIG"):
        return
    named = Path(settings.get("OPENCODE_CONFIG")).resolve()
    for folder in (Path.cwd(), *Path.cwd().parents):
        places = (folder,) if folder == Path.home() else (folder, folder / ".opencode")
        for file in (place / name for place in places for name in _CONFIG_NAMES):
            if file.resolve() != named and table_at(read_document(file, "json"), *keys[:-1]).get(keys[-1]):
                raise CoralError(
                    f"{file} sets {text.one_line('.'.join(keys), 80)} for OpenCode, and a project's file is read only "
                    f"if you name it. Run 'export OPENCODE_CONFIG={file}', or ignore it with "
                    "'export OPENCODE_DISABLE_PROJECT_CONFIG=1'."
                )
        if (folder / ".git").exists():
            return


class _ProviderBuilder:
    def __init__(self, settings: HostSettings, choice: ModelChoice, name: str, model: str) -> None:
        _check_project(settings, "provider", name)
        self._settings = settings
        self._choice = choice
        self._name = name
        self._model = model
        self._config = _config(settings)
        self._raw_entry = table_at(self._config, "provider", name)
        self._entry = _substituted(self._raw_entry, settings)
        self._options = table_at(self._entry, "options")
        self._catalog_entry = opencode_catalog.catalog_provider(name)
        self._own_model = table_at(self._entry, "models", model)
        self._model_id = string_at(self._own_model, "id") or model
        self._catalog_model = opencode_catalog.catalog_model(name, self._catalog_entry, self._model_id)
        self._npm = self._setting("npm") or opencode_catalog.COMPATIBLE
        self._library = opencode_catalog.LIBRARIES.get(self._npm, opencode_catalog.Library())
        self._auth_file = host_path(
            HostFile(folder_variable="XDG_DATA_HOME", folder=".local/share", name="opencode/auth.json")
        )
        inline = _inline(settings, "OPENCODE_AUTH_CONTENT")
        self._logins = inline or read_document(self._auth_file, "json") or {}
        self._saved = table_at(self._logins, name)
        self._on_aws = name == "amazon-bedrock" or self._npm in (opencode_catalog.BEDROCK, opencode_catalog.MANTLE)
        self._on_google = name.startswith("google-vertex") or self._npm.startswith(opencode_catalog.VERTEX)

    @property
    def is_known(self) -> bool:
        return bool(self._entry or self._catalog_entry)

    @property
    def is_set_up(self) -> bool:
        """Whether the bare CLI would offer this model."""
        listed = table_at(self._catalog_entry, "models")
        if listed and self._name != "openai" and not (self._model_id in listed or self._own_model):
            return False
        variables = [*self._key_variables(), *(_VERTEX_PROJECTS if self._on_google else ())]
        variables += ["AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"] if self._on_aws else []
        return bool(self._entry or self._saved or any(map(self._settings.get, variables)))

    def provider(self) -> Provider:
        self._check()
        library, variables, keys = self._library, self._variables(), self._keys()
        url, headers = self._url(variables), self._headers()
        local = urlsplit(url).scheme == "http"
        needs_key = "apiKey" in self._options or not (
            self._npm == opencode_catalog.COMPATIBLE and (self._entry or local)
        )
        unset = _REFERENCE.fullmatch(string_at(self._raw_entry, "options", "apiKey"))
        variable = unset[2] if unset and unset[1] == "env" else next(iter(self._key_variables()), "")
        return Provider(
            name=self._name.lower(),
            description=f"OpenCode's provider '{text.one_line(self._name, 60)}'",
            when="true",
            wire=library.wire,
            default_url=url,
            paths=library.paths,
            keys=keys,
            header=library.header,
            prefix="Bearer " if library.header == "authorization" else "",
            key_optional=not needs_key or "authorization" in headers,
            headers=header_lines(headers),
            how=f"Run 'export {variable}=...', or 'opencode auth login'." if variable else "Run 'opencode auth login'.",
            prices=_PRICE_LISTS.get(self._name.removesuffix("-anthropic"), ""),
            price=self._price(),
            extra_keys=(*library.extra_keys, *self._routing_keys()),
            model_id=self._model_id,
            values=self._values(variables),
        )

    def _setting(self, key: str) -> str:
        places = (
            table_at(self._own_model, "provider"),
            self._entry,
            table_at(self._catalog_model, "provider"),
            self._catalog_entry,
        )
        return next(filter(None, (string_at(place, key) for place in places)), "")

    def _refuse(self, why: str, advice: str = "") -> NoReturn:
        variable = self._choice.variable("BASE_URL")
        advice = advice or f"Name another provider, or set {variable} to an OpenAI-compatible endpoint."
        raise CoralError(f"{self._choice.brand} cannot use '{text.one_line(self._name, 60)}': {why}. {advice}")

    def _check(self) -> None:
        config, name = self._config, self._name
        if name in table_at(config, "providers") or any(
            string_at(it, "type") == "wellknown" for it in self._logins.values()
        ):
            advice = "Describe it under 'provider' in your opencode.json."
            if not self._entry:
                self._refuse("OpenCode may take its settings from 'providers' or from a remote file", advice)
        if not self.is_known:
            advice = "Describe it in your opencode.json, or run 'opencode models --refresh'."
            advice += f" For a model of your own server, set {self._choice.variable('BASE_URL')}."
            self._refuse("no such provider is set up", advice)
        enabled, disabled = config.get("enabled_providers"), config.get("disabled_providers")
        if (isinstance(enabled, list) and name not in enabled) or (isinstance(disabled, list) and name in disabled):
            self._refuse("your opencode.json turns it off")
        if self._npm not in opencode_catalog.LIBRARIES or name.startswith("github-copilot"):
            self._refuse(f"the gateway cannot meter its client, {text.one_line(self._npm, 80)}")
        if string_at(self._saved, "type") == "oauth" and name != "azure" and self._choice.auth != "key":
            why = f"it has a subscription login in {self._auth_file}, which a spawned agent cannot use"
            self._refuse(why, "Set the provider's API key, and choose it with --auth key.")
        for option in self._options.keys() & {"googleAuthOptions", "accessKeyId", "api_keys", "extraBody"}:
            self._refuse(f"options.{option} in your opencode.json cannot be carried over")

    def _routing_keys(self) -> tuple[str, ...]:
        """OpenRouter reports what each route cost, so the user's choice of routes can be metered."""
        options = table_at(self._own_model, "options")
        trusted = ("provider",) if self._npm == opencode_catalog.OPENROUTER and "provider" in options else ()
        try:
            unknown_keys("chat", options, trusted)
        except Rejection as rejection:
            self._refuse("the gateway refuses the model's options in your opencode.json", str(rejection))
        return trusted

    def _key_variables(self) -> list[str]:
        named = self._entry.get("env") or self._catalog_entry.get("env")
        named = [it for it in named if isinstance(it, str)] if isinstance(named, list) else []
        own = "AZURE_API_KEY" if self._name == "azure" else self._library.key_variable
        # OpenCode takes a provider's variable as the key only if it has just one. Otherwise the library reads its own.
        ordered = [*named, own] if len(named) == 1 else [own, *(it for it in named if it.endswith("_API_KEY"))]
        # A library's own variable holds its maker's key, which must not go to another provider in the catalogue.
        return [it for it in ordered if it and (it in named or not named or self._npm == opencode_catalog.VERTEX)]

    def _keys(self) -> tuple[Key, ...]:
        header = "x-goog-api-key" if self._npm == opencode_catalog.VERTEX else None
        if "apiKey" in self._options:
            return (
                Key(
                    value=string_at(self._options, "apiKey"), source="the apiKey in OpenCode's settings", header=header
                ),
            )
        bearer = partial(Key, header="authorization", prefix="Bearer ")
        if token := string_at(self._options, "authToken"):
            return (bearer(value=token, source="the authToken in OpenCode's settings"),)
        if self._name == "azure" and string_at(self._saved, "type") == "oauth":
            return (bearer(signer="azure"),)
        saved = string_at(self._saved, "key") if string_at(self._saved, "type") == "api" else ""
        keys = [Key(value=saved, source=f"the API key in {self._auth_file}", header=header)]
        keys += [Key(variable=variable, header=header) for variable in self._key_variables()]
        if self._on_google and self._npm != opencode_catalog.VERTEX:
            return (Key(signer="google"),)
        return (*keys, *([Key(signer="aws" if self._on_aws else "google")] if self._on_aws or self._on_google else []))

    def _first(self, option: str, *variables: str) -> str:
        return string_at(self._options, option) or next(filter(None, map(self._settings.get, variables)), "")

    def _variables(self) -> dict[str, str]:
        """What OpenCode puts in place of `${NAME}` in an address, before it looks at the shell's variables."""
        default = "global" if self._name == "google-vertex-anthropic" else "us-central1"
        location = self._first("location", *_VERTEX_LOCATIONS) or default
        resource = string_at(self._saved, "metadata", "resourceName") or string_at(self._saved, "accountId")
        return {
            "AZURE_RESOURCE_NAME": self._first("resourceName") or resource,
            "AWS_REGION": self._first("region", "AWS_REGION") or "us-east-1",
            "GOOGLE_VERTEX_PROJECT": self._first("project", *_VERTEX_PROJECTS),
            "GOOGLE_VERTEX_LOCATION": location,
            "GOOGLE_VERTEX_ENDPOINT": vertex_host(location),
        }

    def _url(self, variables: dict[str, str]) -> str:
        def value(match: re.Match[str]) -> str:
            if not (found := variables.get(match[1]) or self._settings.get(match[1])):
                self._refuse("its address is incomplete", f"Run 'export {text.one_line(match[1], 80)}=...'.")
            return found

        written = (self._first("endpoint") if self._on_aws else "") or self._first("baseURL") or self._setting("api")
        url = _PLACEHOLDER.sub(value, written or self._default_url())
        if not url:
            self._refuse("it has no address", "Set its options.baseURL in your opencode.json.")
        return self._azure_url(url.rstrip("/")) if self._npm == opencode_catalog.AZURE else url

    def _default_url(self) -> str:
        url = self._settings.get(self._library.url_variable)
        # Claude Code reads the same variable, and adds the version itself.
        if url and self._npm == opencode_catalog.ANTHROPIC:
            return url.rstrip("/").removesuffix("/v1") + "/v1"
        if self._npm == opencode_catalog.VERTEX and (self._first("apiKey", "GOOGLE_VERTEX_API_KEY") or self._saved):
            return "https://aiplatform.googleapis.com/v1/publishers/google"
        if self._name == "azure-cognitive-services":
            return "https://${AZURE_COGNITIVE_SERVICES_RESOURCE_NAME}.cognitiveservices.azure.com/openai/v1"
        return url or self._library.url

    def _azure_url(self, base: str) -> str:
        version = f"?api-version={self._first('apiVersion') or 'v1'}"
        if self._options.get("useDeploymentBasedUrls"):
            return f"{base}/deployments/{self._model_id}{version}"
        return f"{base}/v1{version}" if re.match(r"https://[^/]+\.openai\.azure\.com/openai$", base) else base

    def _headers(self) -> dict[str, str]:
        account = {f"openai-{key}": self._first(key) for key in ("organization", "project")}
        given = table_at(self._options, "headers") | table_at(self._own_model, "headers")
        headers = (account if self._npm == opencode_catalog.OPENAI else {}) | {
            name.lower(): given[name] for name in given
        }
        return {name: str(value) for name, value in headers.items() if value}

    def _price(self) -> str:
        """The user's own figures, or the catalogue's for a model that the price list lacks."""
        cost = table_at(self._own_model, "cost")
        if not cost and not Prices({}).knows(self._model_id):
            cost = table_at(self._catalog_model, "cost")
        rates = [cost.get("input"), cost.get("output")]
        rates += [cost.get(key, rates[0]) for key in ("cache_read", "cache_write")]
        return ",".join(map(str, rates)) if all(isinstance(it, int | float) and it >= 0 for it in rates) else ""

    def _values(self, variables: dict[str, str]) -> dict[str, str]:
        model = merged(self._catalog_model, self._own_model, {"id": self._model_id})
        limits = {key: str(it) for key, it in table_at(model, "limit").items() if isinstance(it, int) and it > 0}
        scope = "https://cognitiveservices.azure.com/.default" if self._name == "azure" else ""
        return {
            "id": self._name,
            "npm": self._npm,
            "model": self._model,
            "model_settings": _json_members(model, _MODEL_KEYS),
            "options": _json_members(self._options, _OPTION_KEYS),
            "context_tokens": limits.get("context", ""),
            "output_tokens": limits.get("output", ""),
            "region": variables["AWS_REGION"] if self._on_aws else "",
            "profile": self._first("profile", "AWS_PROFILE") if self._on_aws else "",
            "service": "bedrock-mantle" if self._npm == opencode_catalog.MANTLE else "bedrock",
            "scope": scope,
        }
