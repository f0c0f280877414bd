"""A `Credential` holds all that the host needs to send requests to one provider. Its secrets stay on the host."""

import ipaddress
import re
import secrets
import ssl
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2

from coral_mcp.errors import CoralError
from coral_mcp.gateway.cli_settings.host import HostSettings, vertex_host
from coral_mcp.gateway.prices import Prices
from coral_mcp.gateway.providers import Provider
from coral_mcp.gateway.tokens import Login, Signer

# A model may think for minutes between two bytes, and the CLI has a time-out of its own.
_TIMEOUT = httpx2.Timeout(None, connect=30)
KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_SEGMENT = r"[A-Za-z0-9_:@-][A-Za-z0-9_:@.-]*"
# Bedrock's model can be an ARN, in which one slash is escaped.
_BEDROCK_SEGMENT = r"[A-Za-z0-9](?:[A-Za-z0-9_:.-]|%3[Aa]|(?:%2[Ff]|/)(?=[A-Za-z0-9]))*"
_SIGNATURE = re.compile(rb"(?<=Signature=)[0-9a-f]{64}")
_LOCATION = re.compile(rb"/locations/([a-z0-9-]+)/")
_LOCAL_SERVERS = ("ollama", "lmstudio", "vllm", "sglang", "llama.cpp", "llamacpp")
_LOCAL_PORTS = (11434, 1234)  # Ollama's and LM Studio's.


@dataclass(frozen=True)
class Connection:
    """The proxy and certificates that the bare CLI would use, beyond the shell variables that httpx reads itself."""

    proxy: str = field(default="", repr=False)
    """From a CLI's settings file."""
    authorities: str = ""
    certificate: str = ""
    key: str = ""
    passphrase: str = field(default="", repr=False)

    @classmethod
    def of(cls, provider: Provider, url: httpx2.URL, settings: HostSettings) -> "Connection":
        names = (f"{url.scheme}_proxy", f"{url.scheme}_proxy".upper())
        proxy = next((settings.get(name) for name in names if name in settings.files), "")
        if proxy_bypass_environment(url.netloc.decode(), {"no": settings.get("no_proxy") or settings.get("NO_PROXY")}):
            proxy = ""
        identity = provider.certificate, provider.certificate_key, provider.passphrase
        return cls(proxy, settings.get("NODE_EXTRA_CA_CERTS"), *identity)

    def client(self, url: httpx2.URL) -> httpx2.AsyncClient:
        """Blocks while it loads certificates."""
        try:
            context = self._context()
            # A proxy cannot reach this machine's loopback, and naming a transport leaves proxies out.
            if is_loopback(url.host):
                return httpx2.AsyncClient(timeout=_TIMEOUT, transport=httpx2.AsyncHTTPTransport(verify=context))
            return httpx2.AsyncClient(timeout=_TIMEOUT, verify=context, proxy=self.proxy or None)
        except OSError as error:
            advice = "Check SSL_CERT_FILE and SSL_CERT_DIR."
            raise CoralError(f"Cannot load this machine's CA certificates: {error.strerror}. {advice}") from None
        except (ValueError, ImportError, httpx2.InvalidURL):
            advice = "Set HTTPS_PROXY and ALL_PROXY to an http:// or https:// address, or unset them."
            raise CoralError(f"Cannot use this machine's proxy settings for {url.host}. {advice}") from None

    def _context(self) -> ssl.SSLContext:
        context = httpx2.create_ssl_context()
        if self.authorities:
            with suppress(OSError):  # Node ignores an unreadable file too.
                context.load_verify_locations(self.authorities)
        if self.certificate:
            try:
                context.load_cert_chain(self.certificate, self.key or None, lambda: self.passphrase)
            except OSError as error:
                advice = "Check that file, its key and the key's passphrase."
                raise CoralError(
                    f"Cannot load the certificate {self.certificate}: {error.strerror}. {advice}"
                ) from None
        return context


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Credential:
    provider: Provider
    """Rendered, with the header and prefix of the key that was found."""
    url: httpx2.URL = field(repr=False)
    key: str = field(default="", repr=False)
    """Empty with a signer, and for an endpoint that takes none."""
    subscription: bool = False
    metered: bool = True
    """Whether requests pass through the gateway. False for a login that is copied into the sandbox."""
    hosts: tuple[str, ...] = ()
    """The hosts that a login inside the sandbox must reach through the egress proxy."""
    source: str = ""
    """Where it was found, in words."""
    login: Login | None = None
    login_copy: str = field(default="", repr=False)
    """The content of a login file that has to be copied into the sandbox."""
    signer: Signer | None = None
    extra_headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    env: Mapping[str, str] = field(default_factory=dict)
    """The user's variables that the CLI gets too."""
    unused: tuple[str, ...] = ()
    """Settings that name another key or provider, but have lower precedence."""
    model: str = ""
    """The model that it was chosen for, as requests name it."""
    connection: Connection = field(default_factory=Connection)
    _login_tokens: set[str] = field(default_factory=set, repr=False, compare=False)

    async def headers(self, url: httpx2.URL | None = None, body: bytes = b"") -> dict[str, str]:
        """The authentication headers for one POST, in lower case. Raises `CoralError` if a token cannot be renewed."""
        name, prefix = self.provider.header.lower(), self.provider.prefix
        if self.signer:
            own = await self.signer.headers(name, prefix, url or self.url, body)
            return {**own, **self.extra_headers} | {name: own[name]}
        if self.login:
            own = await self.login.headers()
            self._login_tokens.add(own["authorization"].split()[-1])
            return {**self.extra_headers, **own}
        return ({name: prefix + self.key} if self.key else {}) | dict(self.extra_headers)

    def invalidate_if_refused(self, reply: httpx2.Response) -> bool:
        """Invalidate the cached token if this reply refuses it. Return whether it did."""
        if self.signer is None or not self.signer.is_refusal(reply):
            return False
        self.signer.invalidate()
        return True

    def address(self, target: bytes) -> httpx2.URL:
        """The base URL with a request's path and query. A parameter of the base URL replaces the request's."""
        (base, _, own), (path, _, asked) = self.url.raw_path.partition(b"?"), target.partition(b"?")
        names = {each.partition(b"=")[0] for each in own.split(b"&")}
        query = b"&".join(filter(None, (*(it for it in asked.split(b"&") if it.partition(b"=")[0] not in names), own)))
        url = self.url.copy_with(raw_path=base.rstrip(b"/") + path + (b"?" + query if query else b""))
        # On Vertex AI each model can have a location of its own, and each location has its own host.
        if (location := _LOCATION.search(path)) and url.host == vertex_host(self.provider.values.get("region", "")):
            return url.copy_with(host=vertex_host(location[1].decode()))
        return url

    def allows(self, target: bytes) -> bool:
        segment = _BEDROCK_SEGMENT if self.provider.wire == "bedrock" else _SEGMENT
        paths = "|".join(re.escape(path).replace(r"\*", segment) for path in self.provider.paths)
        return bool(re.fullmatch(rf"(?:{paths})(?:\?[A-Za-z0-9_=&.-]*)?".encode(), target))

    @property
    def key_headers(self) -> frozenset[bytes]:
        """The headers in which a CLI may send its placeholder key. None of them is forwarded."""
        return frozenset(name.lower().encode() for name in (*KEY_HEADERS, self.provider.header))

    def has_placeholder(self, placeholder: str, headers: Iterable[tuple[bytes, bytes]]) -> bool:
        sent = (value for name, value in headers if name.lower() in self.key_headers)
        forms = [(prefix + placeholder).encode() for prefix in ("", "Bearer ", self.provider.prefix)]
        return any(secrets.compare_digest(value, form) for value in sent for form in forms)

    def redact(self, data: bytes) -> bytes:
        """Replace every secret with `[key]`. Some endpoints quote the headers that they refused."""
        values = (*self.extra_headers.values(), *(it for name, it in self.url.params.items() if name != "api-version"))
        known = {self.key, self.url.password, *self._login_tokens, *(self.signer.secrets if self.signer else ())}
        known |= {*values, *(value.rpartition(" ")[2] for value in values)}
        # A short dummy key, such as 'x', is not a secret, and replacing it would garble the reply.
        for secret in sorted((each for each in known if len(each) >= 8), key=len, reverse=True):
            data = data.replace(secret.encode(), b"[key]").replace(secret.replace("/", r"\/").encode(), b"[key]")
        return _SIGNATURE.sub(b"[key]", data)

    def prices(self, typed: Mapping[str, str]) -> Prices:
        price = self.provider.price or ("0,0" if self.is_free else "")
        return Prices(typed, self.origin + self.url.path, self.provider.prices, {self.model: price} if price else {})

    @property
    def is_free(self) -> bool:
        """Whether the model runs on the user's own server. A loopback address alone could be a paid proxy."""
        own = self.provider.name in _LOCAL_SERVERS or (self.is_local and self.url.port in _LOCAL_PORTS)
        # Ollama forwards requests for its paid cloud models.
        return own and self.url.scheme == "http" and not self.model.endswith(("-cloud", ":cloud"))

    @property
    def account(self) -> str:
        """Who is billed, in words."""
        provider = f", for {self.provider.description}" if self.provider.description and not self.subscription else ""
        return f"{self.source}{provider}, at {self.origin}" if self.metered else self.source

    @property
    def unused_note(self) -> str:
        return f"{'; '.join(f'{each} is not used' for each in self.unused)}." if self.unused else ""

    @property
    def is_local(self) -> bool:
        return is_loopback(self.url.host)

    @property
    def origin(self) -> str:
        """The endpoint, without any part that could hold a secret."""
        return f"{self.url.scheme}://{self.url.netloc.decode()}"

    def client(self) -> httpx2.AsyncClient:
        """Blocks while it loads certificates."""
        return self.connection.client(self.url)
