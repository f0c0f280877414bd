"""Where the host gets its packages: proxy, index and CA settings, in the form that uv and npm read."""

import configparser
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from coral_mcp import text
from coral_mcp.errors import SandboxError

_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_UV_FOR_PIP = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "find-links": "UV_FIND_LINKS",
}
_UV_OWN = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_INSECURE_HOST", "UV_FIND_LINKS", "UV_HTTP_")


def requirement_arguments(requirements: Iterable[str]) -> list[str]:
    """The end of uv's command line, in a fixed order, where nothing can be taken for an option."""
    cleaned = sorted({requirement.strip() for requirement in requirements})
    for requirement in cleaned:
        if not requirement[:1].isalnum() or not requirement.isprintable():
            raise SandboxError(
                f"'{text.one_line(requirement)}' is not a requirement. Name one package, as in 'numpy>=2'."
            )
    return ["--", *cleaned]


def proxies() -> dict[str, str]:
    found = {name: os.environ.get(name) or os.environ.get(name.upper()) for name in _PROXIES}
    return {spelling: value for name, value in found.items() if value for spelling in (name, name.upper())}


def for_uv() -> dict[str, str]:
    """uv ignores pip's settings, so translate them. Its own win."""
    pip = _pip_settings()
    settings = {variable: " ".join(pip[key].split()) for key, variable in _UV_FOR_PIP.items() if pip.get(key)}
    if links := settings.pop("UV_FIND_LINKS", None):
        # pip passes over a missing folder, where uv fails.
        usable = [link for link in links.split() if "://" in link or Path(link).exists()]
        settings |= {"UV_FIND_LINKS": ",".join(usable)} if usable else {}
    if "UV_EXTRA_INDEX_URL" in settings:
        settings["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # How pip chooses between indexes.
    if proxy := pip.get("proxy"):
        settings |= {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy}
    return settings | {name: value for name, value in os.environ.items() if name.startswith(_UV_OWN)}


def for_npm() -> dict[str, str]:
    registry = os.environ.get("npm_config_registry") or os.environ.get("NPM_CONFIG_REGISTRY")  # noqa: SIM112
    file = Path(os.environ.get("NPM_CONFIG_USERCONFIG") or Path.home() / ".npmrc")
    if not registry and file.is_file():
        pairs = (line.partition("=") for line in file.read_text(errors="replace").splitlines())
        registry = {key.strip(): value.strip().strip("\"'") for key, _, value in pairs}.get("registry")
    return {"npm_config_registry": registry} if registry else {}


def certificates() -> list[Path]:
    """The CA bundles that the host names, the one for Python packages first."""
    variables = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
    named = [_pip_settings().get("cert"), *map(os.environ.get, variables)]
    return [path for name in dict.fromkeys(named) if name and (path := Path(name).expanduser()).is_file()]


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(_pip_files(), encoding="utf-8")
    except (configparser.Error, UnicodeError) as error:
        raise SandboxError(f"pip's settings cannot be read: {error}. Put that file right.") from error
    pairs = [pair for section in ("global", "install") if parser.has_section(section) for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value for key, value in pairs}


def _pip_files() -> list[Path]:
    """In pip's order: the later wins."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    home = Path.home()
    folders = [Path("/etc/xdg/pip"), Path("/etc"), home / ".pip", home / "Library/Application Support/pip"]
    folders += [Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config") / "pip", Path(sys.prefix)]
    return [folder / "pip.conf" for folder in folders] + ([Path(chosen)] if chosen else [])
