"""Finds a brand's key and model endpoint on the host. Neither ever enters a sandbox."""

import ipaddress
import os
import re
from dataclasses import dataclass, field

import httpx2

from coral_mcp.agents.brands import CredentialSpec
from coral_mcp.errors import CoralError

# A model may think for minutes between two bytes, and the CLI has a time-out of its own.
_TIMEOUT = httpx2.Timeout(None, connect=30)


@dataclass(frozen=True)
class Credential:
    spec: CredentialSpec
    url: httpx2.URL
    key: str = field(repr=False)
    """Empty for an endpoint that takes none."""
    subscription: bool = False
    metered: bool = True
    """Whether its traffic passes the gateway. If not, it is a login inside the sandbox, and needs no gateway."""
    hosts: tuple[str, ...] = ()
    """Those that a login inside the sandbox must reach through the egress proxy."""

    async def headers(self) -> dict[str, str]:
        """Ask for each request, since a login is renewed as it runs out. Raises `CoralError` if that fails."""
        return {self.spec.header.lower(): self.spec.prefix + self.key} if self.key else {}

    @property
    def origin(self) -> str:
        """The endpoint, without any part that could hold a secret."""
        return f"{self.url.scheme}://{self.url.netloc.decode()}"

    def client(self) -> httpx2.AsyncClient:
        """Honours the host's proxy and CA settings. Blocks while it loads certificates."""
        try:
            # A proxy cannot reach this machine's loopback, and naming a transport leaves proxies out.
            transport = httpx2.AsyncHTTPTransport() if _is_loopback(self.url.host) else None
            return httpx2.AsyncClient(timeout=_TIMEOUT, transport=transport)
        except OSError as error:
            advice = "Check SSL_CERT_FILE and SSL_CERT_DIR."
            raise CoralError(f"Cannot load this machine's CA certificates: {error.strerror}. {advice}") from None
        except (ValueError, ImportError, httpx2.InvalidURL):
            advice = "Set HTTPS_PROXY and ALL_PROXY to an http:// or https:// address, or unset them."
            raise CoralError(f"Cannot use this machine's proxy settings for {self.origin}. {advice}") from None


def find_credential(brand: str, spec: CredentialSpec) -> Credential:
    key = os.environ.get(spec.key_variable, "").strip()
    if not key:
        raise CoralError(
            f"{brand} needs an API key, and {spec.key_variable} is not set. "
            f"Run 'export {spec.key_variable}=...', or try '--agents tuner', which needs no key."
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise CoralError(f"{spec.key_variable} holds a space or a character that no key has. Copy the key again.")
    return Credential(spec, _base_url(spec), key)


def _base_url(spec: CredentialSpec) -> httpx2.URL:
    problem = CoralError(f"{spec.url_variable} is no base URL. Write one such as {spec.default_url}, or unset it.")
    try:
        url = httpx2.URL(os.environ.get(spec.url_variable, "").strip() or spec.default_url)
    except httpx2.InvalidURL:
        raise problem from None
    if url.scheme not in ("http", "https") or not url.host or url.query or not 0 < (url.port or 1) < 65536:
        raise problem
    return url


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
