"""Chooses a brand's provider as its CLI would, and finds the key or login for it on the host."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx2

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.gateway.cli_settings import codex, kimi, opencode, qwen
from coral_mcp.gateway.cli_settings.host import HostSettings, ModelChoice, SettingsReader
from coral_mcp.gateway.credentials import KEY_HEADERS, Connection, Credential
from coral_mcp.gateway.providers import Key, ModelAccess, Provider, expanded, overlaid
from coral_mcp.gateway.tokens import HEADER_VALUE, Login, signer_for
from coral_mcp.store.folder import RunFolder

READERS: dict[str, SettingsReader] = {"codex": codex, "opencode": opencode, "kimi": kimi, "qwen": qwen}
"""By a brand's `reader`."""

_HEADER_LINE = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*:\s*([ -~]*?)\s*", re.ASCII)
_FALSE = ("", "false", "0", "no", "off", "none")


class NoCredential(CoralError):
    """No credential is configured, as opposed to one being configured wrongly."""


def find_credential(
    name: str,
    access: ModelAccess,
    auth: str | None = None,
    model: str = "",
    run: RunFolder | None = None,
    arguments: tuple[str, ...] = (),
) -> Credential:
    """Blocks, and uses no network. It never guesses between a key and a login, since a wrong guess costs money."""
    search = _Search(name, access, model, run, auth, arguments)
    with_login = [provider for provider in search.providers if provider.login]
    if auth == "subscription" and with_login:
        if found := next(filter(None, map(search.login, with_login)), None):
            return search.completed(found)
        how = with_login[0].login
        assert how
        raise CoralError(
            f"{name} has no {how.description} for --auth subscription. {how.how}, "
            f"or give this brand alone a key in {ModelChoice(name).variable('API_KEY')}."
        )
    key, login = search.first()
    if key and login and auth is None:
        raise CoralError(
            f"{name} could use {key.source} or {login.source}. Say which pays, with --auth key or --auth subscription."
        )
    if login and not login.metered and not key:
        raise CoralError(
            f"{name} has only {login.source}, which would be copied into its sandboxes, where agents can read it. "
            f"Allow that with --auth subscription, or run 'export {_first_variable(login.provider)}=...'."
        )
    if found := key or login:
        return search.completed(found)
    missing = f": {variable} is not set" if (variable := _first_variable(search.default)) else ""
    raise NoCredential(
        f"{name} has no credential{missing}. {_advice(search.default)} Or try '--agents tuner', which needs none."
    )


def available_credentials(name: str, access: ModelAccess) -> list[str]:
    """Describe the credentials that a run could use. Blocks, and raises `CoralError` for an invalid setting."""
    search = _Search(name, access)
    found = [search.completed(each) for each in search.first() if each]
    return [each.account + ("" if each.metered else ", which needs --auth subscription") for each in found]


def unused_settings(name: str, access: ModelAccess) -> str:
    """A sentence about the settings that are overridden by those in use, or an empty string."""
    search = _Search(name, access)
    return next((search.completed(each).unused_note for each in search.first() if each), "")


def default_model(
    name: str, brand: ModelAccess, arguments: tuple[str, ...] = (), run: RunFolder | None = None
) -> str | None:
    """The model that the user's settings choose for the CLI, or else the brand's. Blocks."""
    if brand.reader:
        settings, choice = HostSettings.read(brand.settings), ModelChoice(name, arguments=arguments)
        if choice.has_own_endpoint(settings):
            return brand.default_model or None
        return READERS[brand.reader].default_model(settings, choice, brand.default_model or "") or None
    if brand.uses_a_model:
        with suppress(CoralError):  # The search for the credential reports it.
            found = next(filter(None, _Search(name, brand, run=run).first()), None)
            return (found and found.provider.model) or brand.default_model
    return brand.default_model


def setup_advice(name: str, access: ModelAccess) -> str:
    return _advice(_Search(name, access).default)


class _Search:
    """A brand's providers, rendered from the user's settings, in the order in which its CLI would try them."""

    def __init__(
        self,
        name: str,
        access: ModelAccess,
        model: str = "",
        run: RunFolder | None = None,
        auth: str | None = None,
        arguments: tuple[str, ...] = (),
    ) -> None:
        self._name = name
        self._variable = variable = ModelChoice(name).variable
        if access.reader and not model:
            model = default_model(name, access, arguments) or ""
        self._model = model
        self._settings = settings = HostSettings.read(access.settings)
        entries = (*access.providers, *([access.credential] if access.credential else []))

        def rendered(entry: Provider) -> Provider:
            provider = overlaid(expanded(entry, run), access.every_provider)
            return settings.render(provider.model_copy(update={"name": provider.name or name}), model)

        self._all = list(map(rendered, entries))
        if access.reader:
            choice = ModelChoice(name, model, arguments, auth)
            self._all[:0] = READERS[access.reader].providers(settings, choice, self._all[-1])
        self.providers = [provider for provider in self._all if not _is_off(provider)]
        if chosen := settings.get(variable("PROVIDER")).lower():
            named = [provider for provider in self._all if provider.name == chosen]
            named = sorted(named, key=_is_off) or [rendered(Provider(use=chosen))]
            self._check_wire(named[0])
            self.providers = [named[0].model_copy(update={"when": "true"})]
        # These variables replace all other settings, so that one provider's key never goes to another's address.
        if settings.get(variable("API_KEY")) or settings.get(variable("BASE_URL")):
            own: dict[str, Any] = {"key_variable": variable("API_KEY"), "url_variable": variable("BASE_URL")}
            own |= {"keys": (), "login": None, "headers": "", "how": "", "when": None}
            own |= {} if chosen else {"passed": (), "model": "", "model_id": ""}
            self.providers = [self.default.model_copy(update=own)]

    def _check_wire(self, provider: Provider) -> None:
        if provider.wire not in (wires := {each.wire for each in self._all}):
            raise CoralError(
                f"{self._variable('PROVIDER')} names {provider.name}, which speaks {provider.wire}, but "
                f"{self._name} speaks {', '.join(sorted(wires))}. Name another, or unset it."
            )

    @property
    def default(self) -> Provider:
        """The provider to suggest when nothing is configured."""
        return next((each for each in self.providers if each.when is None), (self.providers or self._all)[-1])

    def first(self) -> tuple[Credential | None, Credential | None]:
        """The API key and the login of the first provider that has either."""
        for provider in self.providers:
            key, login = self._key(provider), self.login(provider)
            if key or login:
                return key, login
            if provider.when is not None:  # The user chose it, so no other provider is billed in its place.
                raise CoralError(
                    f"{self._name} is set up for {_title(provider)}, but has no credential. {_advice(provider)}"
                )
        return None, None

    def completed(self, found: Credential) -> Credential:
        """Add the custom headers, the connection settings, and the list of settings that were overridden."""
        settings, provider = self._settings, found.provider
        # A login's issuer gets neither an API key nor headers that were meant for a third party's address.
        headers = {} if found.subscription and settings.get(provider.url_variable) else _headers(provider)
        headers = {name: value for name, value in headers.items() if not (found.subscription and name in KEY_HEADERS)}
        login_variable = provider.login and provider.login.variable
        used = (login_variable,) if found.subscription else (provider.key_variable, provider.url_variable)
        variables = [name for each in self._all if not _is_off(each) for name in _variables(each)]
        variables = [name for name in variables if settings.get(name) and name not in used]
        in_headers = [name for name in variables if settings.get(name) in headers.values()]
        others = [each for each in self._all if each.name != provider.name]
        switches = [each.switch for each in others if each.switch and settings.get(each.switch).lower() not in _FALSE]
        unused = [settings.where(name) for name in (*switches, *variables) if name not in in_headers]
        on = (each for each in others if each.when and not _is_off(each) and each.switch not in switches)
        unused += [f"the set-up for {_title(each)}" for each in on]
        found = replace(found, source=" and ".join([found.source, *map(settings.where, dict.fromkeys(in_headers))]))
        found = replace(found, connection=Connection.of(provider, found.url, settings))
        env = settings.matching(provider.passed)
        model = provider.model_id or self._model
        return replace(found, extra_headers=headers, env=env, unused=tuple(dict.fromkeys(unused)), model=model)

    def _key(self, provider: Provider) -> Credential | None:
        for key in _keys(provider):
            secret = self._secret(key.variable) or _checked_secret(key.value, key.source or "The key")
            if not (secret or key.command or key.signer):
                continue
            header = {"header": key.header, "prefix": key.prefix} if key.header else {}
            provider = provider.model_copy(update=header | {"key_variable": key.variable})
            if secret:
                source = key.source or f"the API key in {self._settings.where(key.variable)}"
                return Credential(provider, self._url(provider), secret, source=source)
            url, signer = self._url(provider), signer_for(key, provider.values, self._settings.env)
            return Credential(provider, url, source=signer.source, signer=signer)
        if provider.key_optional and self._settings.get(provider.url_variable):
            source = f"the endpoint in {self._settings.where(provider.url_variable)}, with no key"
            return Credential(provider, self._url(provider), source=source)
        if provider.key_optional and provider.when is not None:
            return Credential(provider, self._url(provider), source="an endpoint with no key")
        return None

    def login(self, provider: Provider) -> Credential | None:
        if (how := provider.login) is None or (how.needs and not any(map(self._settings.get, how.needs))):
            return None
        login = Login.find(how)
        if not (token := login.token() if login else self._secret(how.variable or "")):
            return None
        passed = (*provider.passed, *(how.inside.variables if how.inside else ()))
        bearer = provider.model_copy(update={"header": "authorization", "prefix": "Bearer ", "passed": passed})
        # The base URL variable may name a third party, and the token opens the user's whole account.
        url = _checked_url(how.url or provider.default_url, f"The brand's {'login.url' if how.url else 'default_url'}")
        source = f"the {how.description} in {login.file if login else self._settings.where(how.variable or '')}"
        hosts = how.inside.hosts if how.inside else ()
        found = Credential(bearer, url, token, True, metered=not how.inside, hosts=hosts, source=source, login=login)
        return replace(found, login_copy=json.dumps(login.content())) if login and how.inside else found

    def _secret(self, variable: str) -> str:
        return _checked_secret(self._settings.get(variable), self._settings.where(variable))

    def _url(self, provider: Provider) -> httpx2.URL:
        if missing := [name for name in provider.needs if not provider.values.get(name)]:
            raise CoralError(f"{self._name} is set up for {_title(provider)}, but has no {missing[0]}. {provider.how}")
        if typed := self._settings.get(provider.url_variable):
            return _checked_url(typed, self._settings.where(provider.url_variable), provider.default_url)
        if not provider.default_url:
            advice = provider.how or f"Set {provider.url_variable or 'default_url in its file'}."
            raise CoralError(f"{self._name} is set up for {_title(provider)}, but its address is unknown. {advice}")
        return _checked_url(provider.default_url, f"The address of {_title(provider)}")


def _is_off(entry: Provider | Key) -> bool:
    return entry.when is not None and entry.when.lower() in _FALSE


def _title(provider: Provider) -> str:
    return provider.description or provider.name or "its provider"


def _keys(provider: Provider) -> tuple[Key, ...]:
    return (*(key for key in provider.keys if not _is_off(key)), Key(variable=provider.key_variable))


def _variables(provider: Provider) -> list[str]:
    login = provider.login.variable if provider.login else None
    return [*(key.variable for key in _keys(provider)), provider.url_variable, login or ""]


def _first_variable(provider: Provider) -> str:
    return provider.key_variable or next((key.variable for key in provider.keys if key.variable), "")


def _advice(provider: Provider) -> str:
    ways = [provider.how or f"Run 'export {_first_variable(provider)}=...'."]
    if provider.key_optional and provider.url_variable:
        ways += [f"For an endpoint that takes no key, set {provider.url_variable} alone."]
    ways += [f"For a {provider.login.description}: {provider.login.how}."] if provider.login else []
    return " ".join(ways)


def _headers(provider: Provider) -> dict[str, str]:
    headers = {}
    for line in filter(str.strip, provider.headers.splitlines()):
        if not (match := _HEADER_LINE.fullmatch(line)):
            raise CoralError(f"A custom header for {_title(provider)} is not 'Name: value' in ASCII. Correct it.")
        if match[2]:
            headers[match[1].lower()] = match[2]
    return headers


def _checked_secret(secret: str, origin: str) -> str:
    if secret and not HEADER_VALUE.fullmatch(secret):
        raise CoralError(f"{origin} holds a space or a character that no key has. Copy the key again.")
    return secret


def _checked_url(typed: str, origin: str, example: str = "") -> httpx2.URL:
    example = text.one_line(example.partition("?")[0]) or "https://models.example.com/v1"
    problem = CoralError(f"{origin} is not a valid base URL. Write one such as {example}, or unset it.")
    try:
        url = httpx2.URL(typed)
    except httpx2.InvalidURL:
        raise problem from None
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 65536:
        raise problem
    return url.copy_with(fragment=None)
