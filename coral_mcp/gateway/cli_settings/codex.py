"""Finds the provider that a bare `codex exec` would use, from the user's `config.toml` and `auth.json`."""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlencode

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.gateway.cli_settings.host import (
    HostSettings,
    ModelChoice,
    configured,
    header_lines,
    host_path,
    merged,
    read_document,
    string_at,
    table_at,
)
from coral_mcp.gateway.providers import HostFile, Key, Provider, load_provider

_SYSTEM = Path("/etc/codex")
_LOCAL = ("ollama", "lmstudio")
# Codex's title for it, the address, the service that requests are signed for, and the prefix of a model's name.
_BEDROCK = {
    "amazon-bedrock": ("Amazon Bedrock", "https://bedrock-mantle.{}.api.aws/openai/v1", "bedrock-mantle", "openai."),
    "amazon-bedrock-runtime": (
        "Amazon Bedrock Runtime",
        "https://bedrock-runtime.{}.amazonaws.com/openai/v1",
        "bedrock",
        "global.openai.",
    ),
}
_MODEL_SETTINGS = (
    *("model_context_window", "model_auto_compact_token_limit"),
    *("model_reasoning_effort", "model_reasoning_summary", "model_verbosity"),
)
_OTHER_LOGINS = ("CODEX_ACCESS_TOKEN", "OPENAI_FEDERATION_RULE_ID")
_FLAG = re.compile(r"(--profile|--config|--local-provider)(?:=(.*))?|(-p|-c)=?(.+)?", re.DOTALL)


def default_model(settings: HostSettings, choice: ModelChoice, fallback: str) -> str:
    config = _config(settings, choice)
    chosen = string_at(config, "model_provider")
    return string_at(config, "model") or (_BEDROCK[chosen][-1] if chosen in _BEDROCK else "") + fallback


def providers(settings: HostSettings, choice: ModelChoice, default: Provider) -> list[Provider]:
    config = _config(settings, choice)
    model_settings = {key: config[key] for key in _MODEL_SETTINGS if isinstance(config.get(key), str | int)}
    lines = "\n".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in model_settings.items())
    default = default.model_copy(update={"values": default.values | {"model_settings": lines}})
    if choice.auth == "subscription" or choice.has_own_endpoint(settings):
        return [default]
    return [_ProviderBuilder(settings, choice, config, default).provider()]


def _file(name: str) -> Path:
    return host_path(HostFile(folder_variable="CODEX_HOME", folder=".codex", name=name))


def _config(settings: HostSettings, choice: ModelChoice) -> dict[str, Any]:
    """Merge Codex's settings files. A project's own file is skipped, since Codex takes no provider from there."""
    if choice.has_own_endpoint(settings):
        return {}
    flags = list(_flags(choice.arguments))
    config = merged(*(read_document(path, "toml") for path in (_SYSTEM / "config.toml", _file("config.toml"))))
    profile = dict(flags).get("--profile") or settings.get(choice.variable("PROFILE")) or string_at(config, "profile")
    overrides = (_override(value) for flag, value in flags if flag == "--config")
    config = merged(config, _profile(config, profile), *overrides)
    config = merged(config, read_document(_SYSTEM / "managed_config.toml", "toml"))
    if chosen := settings.get(choice.variable("PROVIDER")):
        names = (name for name in table_at(config, "model_providers") if name.lower() == chosen.lower())
        config["model_provider"] = next(names, chosen.lower())
    return config


def _flags(arguments: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for argument, following in zip(arguments, (*arguments[1:], ""), strict=False):
        if argument == "--oss":
            yield "--local-provider", ""
        elif match := _FLAG.fullmatch(argument):
            yield match[1] or {"-p": "--profile", "-c": "--config"}[match[3]], match[2] or match[4] or following


def _override(written: str) -> dict[str, Any] | None:
    key, _, value = written.partition("=")
    for form in (value, json.dumps(value)):  # Codex takes a value that is not TOML as a string.
        try:
            return tomllib.loads(f"{key} = {form}")
        except ValueError:
            continue
    return None


def _profile(config: dict[str, Any], name: str) -> dict[str, Any] | None:
    """Current versions keep a profile in a file of its own, and older ones in a table."""
    if not name:
        return None
    file = _file(f"{name}.config.toml")
    found = read_document(file, "toml")
    if found is None and name not in table_at(config, "profiles"):
        raise CoralError(f"Codex has no profile '{text.one_line(name, 60)}'. Write it in {file}, or name another.")
    return table_at(config, "profiles", name) if found is None else found


class _ProviderBuilder:
    def __init__(self, settings: HostSettings, choice: ModelChoice, config: dict[str, Any], default: Provider) -> None:
        self._settings = settings
        self._choice = choice
        self._config = config
        self._default = default
        self._id = string_at(config, "model_provider") or "openai"
        self._entry = table_at(config, "model_providers", self._id)
        self._auth_file = _file("auth.json")

    def provider(self) -> Provider:
        self._check_arguments()
        if self._id == "openai":
            return self._openai()
        if self._id in _LOCAL:
            return self._local()
        if self._id in _BEDROCK:
            return self._bedrock()
        if string_at(self._entry, "base_url") or string_at(self._entry, "name"):
            return self._custom()
        if not self._settings.get(self._choice.variable("PROVIDER")):  # That may name a provider file.
            self._refuse(f"the provider '{text.one_line(self._id, 60)}', which has no base_url in [model_providers]")
        return self._default

    def _check_arguments(self) -> None:
        """Refuse arguments that would point the CLI in the sandbox away from the gateway."""
        for flag, value in _flags(self._choice.arguments):
            if flag == "--local-provider" or (flag == "--config" and value.lstrip().startswith("model_provider")):
                raise CoralError(
                    f"options.arguments cannot choose {self._choice.brand}'s provider. Set model_provider in a "
                    f"profile, such as {_file('local.config.toml')}, and write 'arguments: [--profile, local]'."
                )

    def _refuse(self, what: str, advice: str = "") -> NoReturn:
        url, key = map(self._choice.variable, ("BASE_URL", "API_KEY"))
        advice = advice or f"Change {_file('config.toml')}, or set {url} and {key}."
        raise CoralError(f"{self._choice.brand} is set up for {what}. A spawned agent cannot use that. {advice}")

    def _configured(self, **fields: Any) -> Provider:
        named = {"name": self._id.lower(), "description": f"Codex's provider '{text.one_line(self._id, 60)}'"}
        fields["values"] = self._default.values | fields.get("values", {})
        return configured(self._default, **(named | {"key_optional": True} | fields))

    def _auth(self) -> dict[str, Any]:
        return read_document(self._auth_file, "json") or {}

    def _openai_key(self) -> Key | None:
        """The API key that Codex would use in preference to a login. It ignores CODEX_ variables in its `.env`."""
        if string_at(self._config, "forced_login_method") == "chatgpt":
            return None
        if key := os.environ.get("CODEX_API_KEY", "").strip():
            return Key(value=key, source="the API key in CODEX_API_KEY")
        auth, store = self._auth(), string_at(self._config, "cli_auth_credentials_store")
        mode = string_at(auth, "auth_mode").lower() or ("apikey" if string_at(auth, "OPENAI_API_KEY") else "chatgpt")
        others = [f"the login in {name}" for name in _OTHER_LOGINS if self._settings.get(name)]
        if store == "keyring" or (store == "auto" and not auth):
            others.append("a login in the system's keyring")
        if mode not in ("apikey", "chatgpt"):
            others.append(f"a login of the kind '{text.one_line(mode, 40)}' in {self._auth_file}")
        if others and self._choice.auth != "key":
            self._refuse(others[0], "Run 'export CODEX_API_KEY=...', or choose OPENAI_API_KEY with --auth key.")
        if mode == "apikey" and not others:
            return Key(value=string_at(auth, "OPENAI_API_KEY"), source=f"the API key in {self._auth_file}")
        return None

    def _openai(self) -> Provider:
        default, url = self._default, string_at(self._config, "openai_base_url")
        shell_url, shell_key = self._settings.get(default.url_variable), self._settings.get(default.key_variable)
        # Codex itself reads neither variable. As a pair they can name a third party, which must not get a saved key.
        if shell_url and shell_key and not (url or os.environ.get("CODEX_API_KEY")):
            return default
        key = self._openai_key()
        if not url:
            # A saved key stays with OpenAI, as under the bare CLI: the shell's address may be meant for another tool.
            address = {} if os.environ.get("CODEX_API_KEY", "").strip() else {"url_variable": ""}
            return (
                default.model_copy(update={"keys": (key,), "login": None, "when": "true"} | address) if key else default
            )
        if key is None and self._choice.auth != "key" and table_at(self._auth(), "tokens"):
            self._refuse_login("openai_base_url")
        own = default.key_variable if shell_url.rstrip("/") in ("", url.rstrip("/")) else ""
        fields = {"default_url": url, "keys": (key,) if key else (), "key_variable": own, "headers": default.headers}
        return self._configured(description="Codex's openai_base_url", **fields)

    def _refuse_login(self, place: str) -> NoReturn:
        advice = "A login goes only to its issuer: allow that with --auth subscription, or set CODEX_API_KEY."
        self._refuse(f"a ChatGPT login at {place}", advice)

    def _local(self) -> Provider:
        url, port = (os.environ.get(f"CODEX_OSS_{part}", "").strip() for part in ("BASE_URL", "PORT"))
        url = url or (f"http://localhost:{port}/v1" if port else load_provider(self._id).default_url)
        return self._configured(default_url=url)

    def _bedrock(self) -> Provider:
        title, address, service, _ = _BEDROCK[self._id]
        aws, auth = table_at(self._entry, "aws"), self._auth()
        if "credential_export" in aws or auth.get("bedrock_access_keys"):
            advice = "Put the credentials in an AWS profile, and name it in the provider's aws.profile."
            self._refuse("AWS credentials that Codex exports or keeps itself", advice)
        saved_key, profile = table_at(auth, "bedrock_api_key"), string_at(aws, "profile")
        region = string_at(saved_key, "region") or string_at(aws, "region") or self._settings.aws_region(profile)
        if not region:
            self._refuse("Amazon Bedrock with no region", "Run 'export AWS_REGION=...'.")
        keys = [
            *self._command(),
            Key(value=string_at(saved_key, "api_key"), source=f"the API key in {self._auth_file}"),
        ]
        keys += [Key(variable="AWS_BEARER_TOKEN_BEDROCK"), Key(signer="aws")]
        return self._configured(
            default_url=string_at(self._entry, "base_url") or address.format(region),
            keys=(Key(signer="aws"),) if profile else tuple(keys),
            headers=header_lines(self._headers()),
            prices="aws",
            values={"title": title, "region": region, "service": service, "profile": profile},
        )

    def _custom(self) -> Provider:
        entry, headers = self._entry, self._headers()
        for setting in entry.keys() & {"gateway_oauth", "aws"}:
            self._refuse(f"the provider '{text.one_line(self._id, 60)}' with '{setting}'")
        if keys := self._custom_keys():
            headers.pop("authorization", None)
        elif variables := [it for it in table_at(entry, "env_http_headers").items() if it[0].lower() == "api-key"]:
            keys = (Key(variable=str(variables[0][1]), header="api-key"),)  # Azure's way.
            headers.pop("api-key", None)
        url = string_at(entry, "base_url") or self._default.default_url
        query = urlencode(table_at(entry, "query_params"), safe="%/:,")
        variable, azure = (
            keys[0].variable if keys else "",
            string_at(entry, "name").lower() == "azure" or ".azure." in url,
        )
        return self._configured(
            default_url=f"{url}{'&' if '?' in url else '?'}{query}" if query else url,
            keys=keys,
            key_optional=not keys,
            headers=header_lines(headers),
            how=f"Run 'export {text.one_line(variable, 80) or 'CODEX_API_KEY'}=...'.",
            values={"title": "Azure" if azure else ""},
        )

    def _custom_keys(self) -> tuple[Key, ...]:
        entry = self._entry
        if variable := string_at(entry, "env_key"):
            return (Key(variable=variable),)
        if token := string_at(entry, "experimental_bearer_token"):
            return (Key(value=token, source="the experimental_bearer_token in Codex's settings"),)
        if not entry.get("requires_openai_auth"):
            return self._command()
        if (key := self._openai_key()) is None and table_at(self._auth(), "tokens"):
            self._refuse_login(f"the provider '{text.one_line(self._id, 60)}'")
        return (key or Key(),)

    def _command(self) -> tuple[Key, ...]:
        auth = table_at(self._entry, "auth")
        if not (program := string_at(auth, "command")):
            return ()
        arguments = auth["args"] if isinstance(auth.get("args"), list) else []
        folder = _file(os.path.expanduser(string_at(auth, "cwd"))) if string_at(auth, "cwd") else Path.home()
        command = f"cd {shlex.quote(str(folder))} && exec {shlex.join([program, *map(str, arguments)])}"
        interval = auth.get("refresh_interval_ms", 300_000)
        # With an interval of 0, Codex asks again only after a refusal.
        seconds = interval / 1000 if isinstance(interval, int) and interval > 0 else 10**9
        return (Key(command=command, seconds=str(seconds), source=f"the token from '{text.one_line(program, 80)}'"),)

    def _headers(self) -> dict[str, str]:
        headers = {name.lower(): str(value) for name, value in table_at(self._entry, "http_headers").items()}
        variables = table_at(self._entry, "env_http_headers")
        return headers | {
            name.lower(): it for name in variables if (it := self._settings.get(string_at(variables, name)))
        }
