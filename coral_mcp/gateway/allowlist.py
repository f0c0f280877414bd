"""Which hosts and addresses an agent may reach. Nothing here touches the network."""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from coral_mcp import text
from coral_mcp.errors import CoralError

Address = IPv4Address | IPv6Address

WEB_PORTS = (80, 443)
_AUTHORITY = re.compile(r"(?:\[(?P<six>[0-9A-Fa-f:.]+)\]|(?P<name>[^\s:/\[\]@]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_LOCAL_NAME = re.compile(r"[^.]*|.*\.(localhost|local|localdomain|internal|lan|home|corp|intranet|arpa)")
_NAT64 = ip_network("64:ff9b::/96")
_UNICAST = ip_network("2000::/3")
# Tunnels to IPv4, ranges that some Python versions call global, and Azure's service for its own machines.
_NOT_PUBLIC = tuple(
    map(ip_network, ("2001::/23", "2002::/16", "3fff::/20", "192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32"))
)


@dataclass(frozen=True)
class Target:
    host: str
    """A name in lower case, or an address in its usual spelling."""
    port: int | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host

    @property
    def address(self) -> Address | None:
        try:
            return ip_address(self.host)
        except ValueError:
            return None


def parse_target(authority: str) -> Target | None:
    if not (match := _AUTHORITY.fullmatch(authority)):
        return None
    port = int(match["port"]) if match["port"] else None
    with suppress(ValueError, OSError):
        host = str(_unwrapped(IPv6Address(match["six"]))) if match["six"] else _host(match["name"])
        if port is None or 0 < port < 65536:
            return Target(host, port)
    return None


def _host(name: str) -> str:
    name = name.encode("idna").decode().lower().removesuffix(".")
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError(name)
    # Resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses.
    return socket.inet_ntoa(socket.inet_aton(name)) if _NUMBER.fullmatch(name.rpartition(".")[2]) else name


def _unwrapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def is_public(address: Address) -> bool:
    address = _unwrapped(address)
    if address in _NAT64:
        address = IPv4Address(int(address) & 0xFFFFFFFF)
    if address.version == 6 and address not in _UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in each for each in _NOT_PUBLIC)


@dataclass(frozen=True)
class HostPattern:
    target: Target
    wildcard: bool

    def __str__(self) -> str:
        return "*." * self.wildcard + str(self.target)

    def matches(self, target: Target) -> bool:
        host = target.host.endswith(f".{self.target.host}") if self.wildcard else target.host == self.target.host
        return host and self.target.port in (None, target.port)


def parse_pattern(typed: str) -> HostPattern:
    wildcard = typed.strip().startswith("*.")
    target = parse_target(typed.strip().removeprefix("*."))
    if target is None or (wildcard and target.address):
        raise CoralError(
            f"'{text.one_line(typed, 80)}' is not a valid host to allow. Write it like example.org, *.example.org, "
            "example.org:8080 or [2001:db8::1]:80, with no scheme or path. For any public host, use --web."
        )
    return HostPattern(target, wildcard)


@dataclass(frozen=True)
class Allowlist:
    patterns: tuple[HostPattern, ...] = ()
    web: bool = False

    def plus(self, typed: Iterable[str]) -> "Allowlist":
        return Allowlist(tuple(dict.fromkeys((*self.patterns, *map(parse_pattern, typed)))), self.web)

    def lists(self, target: Target) -> bool:
        """Whether the target is allowed. Check this before resolving it, since a DNS query can itself leak data."""
        return (self.web and target.port in WEB_PORTS) or any(each.matches(target) for each in self.patterns)

    def admits(self, target: Target, address: Address) -> bool:
        """Whether a listed target may be reached at one of its addresses."""
        address = _unwrapped(address)
        if is_public(address) or self._lists_exactly(Target(str(address), target.port)):
            return True
        # Clouds serve credentials at link-local addresses, so an allowed name must not resolve to one.
        return self._lists_exactly(target) and not address.is_link_local

    def admits_unresolved(self, target: Target) -> bool:
        """Whether a listed name may be left for the host's proxy to look up."""
        return self._lists_exactly(target) or not _LOCAL_NAME.fullmatch(target.host)

    def _lists_exactly(self, target: Target) -> bool:
        return any(each.matches(target) for each in self.patterns if not each.wildcard)
