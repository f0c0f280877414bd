"""Where the host gets its packages: proxy, index and CA settings, in the form that each tool reads."""

import base64
import configparser
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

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
_GO_AND_RUSTUP = (
    "GOPROXY",
    "GOSUMDB",
    "GONOSUMDB",
    "GOPRIVATE",
    "GONOPROXY",
    "RUSTUP_DIST_SERVER",
    "RUSTUP_UPDATE_ROOT",
)
PROJECT_ARGUMENT = "--requirements=requirements.txt"
"""For uv, in a folder with the files of `ProjectRecipe.python`."""


def describe(arguments: list[str], *, project: bool) -> str:
    """What uv installs, given the result of `requirement_arguments`."""
    return ", ".join(["the project's Python dependencies"] * project + arguments[1:])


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
    """uv ignores pip's settings, so translate them. uv's own settings take precedence."""
    pip = _pip_settings()
    settings = {variable: " ".join(pip[key].split()) for key, variable in _UV_FOR_PIP.items() if pip.get(key)}
    if links := settings.pop("UV_FIND_LINKS", None):
        # pip skips a missing folder, where uv fails.
        usable = [link for link in links.split() if "://" in link or Path(link).exists()]
        settings |= {"UV_FIND_LINKS": ",".join(usable)} if usable else {}
    if "UV_EXTRA_INDEX_URL" in settings:
        settings["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # How pip chooses between indexes.
    if proxy := pip.get("proxy"):
        settings |= {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy}
    return settings | {name: value for name, value in os.environ.items() if name.startswith(_UV_OWN)}


def for_npm() -> dict[str, str]:
    registry = _npm_settings().get("registry")
    return {"npm_config_registry": registry} if registry else {}


def npmrc() -> str:
    """Scoped registries, and the logins for private ones. The login for npmjs is left out: it can publish."""
    settings = _npm_settings()
    registries = {key: value for key, value in settings.items() if key.rpartition(":")[2] == "registry"}
    hosts = {urlsplit(url).netloc.rpartition("@")[2] for url in registries.values()}
    private = tuple(f"//{host}/" for host in hosts if ".npmjs." not in host)
    lines = [f"{key}={value}" for key, value in settings.items() if key.startswith(private)]
    for key, url in registries.items():
        lines += [f"{key}={without_login(url)}"] if key != "registry" else []
        if login := urlsplit(url).netloc.rpartition("@")[0]:
            place = without_login(url).partition(":")[2].rstrip("/")
            lines.append(f"{place}/:_auth={base64.b64encode(unquote_to_bytes(login)).decode()}")
    return "\n".join(lines)


def without_login(url: str) -> str:
    return re.sub(r"//[^/]*@", "//", url, count=1)


def for_go_and_rustup() -> dict[str, str]:
    folder = "Library/Application Support" if sys.platform == "darwin" else ".config"
    settings = _pairs(Path(os.environ.get("GOENV") or Path.home() / folder / "go/env")) | dict(os.environ)
    return {name: settings[name] for name in _GO_AND_RUSTUP if settings.get(name)}


def cargo_config() -> str:
    """Cargo's mirrors and registries, as TOML. Sources that are folders of the host are left out."""
    file = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo") / "config.toml"
    try:
        config = tomllib.loads(file.read_text("utf-8"))
    except (OSError, ValueError):
        return ""
    tables = {name: config[name] for name in ("source", "registries") if isinstance(config.get(name), dict)}
    sources = tables.get("source", {}).values()
    if any(key in source for source in sources for key in ("directory", "local-registry")):
        del tables["source"]
    return "\n".join(_dotted(tables, ""))


def _dotted(table: Mapping[str, object], prefix: str) -> Iterator[str]:
    for key, value in table.items():
        name = prefix + json.dumps(key)
        yield from _dotted(value, f"{name}.") if isinstance(value, dict) else [f"{name} = {json.dumps(value)}"]


def _npm_settings() -> dict[str, str]:
    prefix = "npm_config_"
    variables = {name.lower(): value for name, value in sorted(os.environ.items()) if value}
    chosen = {name.removeprefix(prefix): value for name, value in variables.items() if name.startswith(prefix)}
    written = _pairs(Path(chosen.get("userconfig") or Path.home() / ".npmrc"))
    variable = re.compile(r"\$\{(\w+)\??\}")
    return {key: variable.sub(lambda name: os.environ.get(name[1], ""), each) for key, each in written.items()} | chosen


def _pairs(file: Path) -> dict[str, str]:
    lines = file.read_text(errors="replace").splitlines() if os.path.isfile(file) else []
    pairs = (line.partition("=") for line in lines if not line.lstrip().startswith(("#", ";")))
    return {key.strip(): value.strip().strip("\"'") for key, _, value in pairs}


def certificates() -> list[Path]:
    """The CA bundles that the host names, the one for Python packages first."""
    variables = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
    named = [_pip_settings().get("cert"), *map(os.environ.get, variables), _npm_settings().get("cafile")]
    return [path for name in dict.fromkeys(named) if name and (path := Path(name).expanduser()).is_file()]


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(_pip_files(), encoding="utf-8")
    except (configparser.Error, UnicodeError) as error:
        raise SandboxError(f"pip's settings cannot be read: {error}. Fix that file.") from error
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
