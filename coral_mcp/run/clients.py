"""The MCP clients that `invite` knows: the commands that connect each to a run, and its time-outs."""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from coral_mcp.errors import CoralError

_URL = re.compile(r"(?P<site>https?://(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?)(?P<path>/[\w./~%-]*)?", re.A | re.I)
FIRST_PROMPT = "Call the coral tool read_task, and work as it says until it tells you to stop."

TIMEOUT_HEADER = "Coral-Tool-Timeout"
"""An optional request header: after how many seconds the client gives up on a tool call."""
USUAL_TIMEOUT = 60
"""The TypeScript SDK's default, and so that of most clients that have no setting for it."""
LONGEST_TIMEOUT = 300
"""Node's `fetch` and the Python SDK give up on a silent response after this long, whatever a client's setting says."""
_CONFIGURED_TIMEOUT = 600
_PYTHON_SDK = "mcp"


@dataclass(frozen=True)
class Client:
    label: str
    skills: str
    """The folder, relative to its working folder, in which it finds skills."""
    lines: Callable[[str, str], list[str]]
    """What to paste, given the URL and the token."""
    timeout: int = USUAL_TIMEOUT
    """For a tool call, in seconds, if nobody has set one."""


def _server(url: str, token: str, **more: object) -> dict[str, object]:
    return {**more, "url": url, "headers": {"Authorization": f"Bearer {token}"}}


def _server_without_timeout(url: str, token: str, **more: object) -> dict[str, object]:
    """For a client with no time-out setting: a header tells the server to answer in time."""
    headers = {"Authorization": f"Bearer {token}", TIMEOUT_HEADER: str(USUAL_TIMEOUT)}
    return _server(url, token, **more) | {"headers": headers}


def _claude_code(url: str, token: str) -> list[str]:
    server = json.dumps(_server(url, token, type="http", timeout=_CONFIGURED_TIMEOUT * 1000))
    return [shlex.join(["claude", "mcp", "add-json", "coral", server]), shlex.join(["claude", FIRST_PROMPT])]


def _codex(url: str, token: str) -> list[str]:
    # `codex mcp add` is global, so two agents on one machine would overwrite each other.
    settings = [f'url="{url}"', 'bearer_token_env_var="CORAL_TOKEN"', f"tool_timeout_sec={_CONFIGURED_TIMEOUT}"]
    # Keep the tools direct: a call from one of Codex's scripts would be cut short by the script's time limit.
    settings.append('omit_tools_from=["deferred","code_mode"]')
    flags = [word for setting in settings for word in ("-c", f"mcp_servers.coral.{setting}")]
    return [f"CORAL_TOKEN={token} " + shlex.join(["codex", *flags, FIRST_PROMPT])]


def _gemini(url: str, token: str) -> list[str]:
    add = ["gemini", "mcp", "add", "--transport", "http", "coral", url, "--header", f"Authorization: Bearer {token}"]
    # Whatever its setting says, Gemini CLI drops an HTTP request that gets no response for a minute.
    add += ["--header", f"{TIMEOUT_HEADER}: {USUAL_TIMEOUT}", "--timeout", str(_CONFIGURED_TIMEOUT * 1000)]
    return [shlex.join(add), shlex.join(["gemini", "-i", FIRST_PROMPT])]


def _opencode(url: str, token: str) -> list[str]:
    server = _server(url, token, type="remote", oauth=False, timeout=_CONFIGURED_TIMEOUT * 1000)
    config = json.dumps({"mcp": {"coral": server}})
    return [f"OPENCODE_CONFIG_CONTENT={shlex.quote(config)} " + shlex.join(["opencode", "--prompt", FIRST_PROMPT])]


def _cursor(url: str, token: str) -> list[str]:
    config = json.dumps({"mcpServers": {"coral": _server_without_timeout(url, token)}})
    return ["# Save this as .cursor/mcp.json there, or merge it into that file, and open the folder in Cursor:", config]


def _json(url: str, token: str) -> list[str]:
    return [json.dumps({"mcpServers": {"coral": _server_without_timeout(url, token, type="http")}})]


CLIENTS = {
    "claude-code": Client("Claude Code", ".claude/skills", _claude_code, timeout=300),
    "codex": Client("Codex", ".agents/skills", _codex),
    "gemini": Client("Gemini CLI", ".gemini/skills", _gemini, timeout=600),
    "opencode": Client("OpenCode", ".opencode/skills", _opencode),
    "cursor": Client("Cursor", ".cursor/skills", _cursor),
    "json": Client("Any other client", ".agents/skills", _json),
}


def public_url(given: str) -> str:
    """Check and normalize a `--public-url`. Without a path, it gets `/mcp`."""
    found = _URL.fullmatch(given.strip())
    if not found:
        raise CoralError("Write it as https://HOST[:PORT][/PATH], with no spaces, user name or query.")
    return found["site"].lower() + ((found["path"] or "").rstrip("/") or "/mcp")


def invitation(url: str, token: str, workspace: Path | None, client: str | None) -> str:
    """The lines to paste, for one client or for all. `workspace` is None for a client on another machine."""
    lines = [f"cd {shlex.quote(str(workspace))}"] if workspace else []
    if client:
        return "\n".join(lines + CLIENTS[client].lines(url, token))
    for each in CLIENTS.values():
        lines += ["", f"# {each.label}", *each.lines(url, token)]
    return "\n".join(lines).lstrip()


def brand_of(client_name: str) -> str | None:
    """Recognize a client by the name in its MCP handshake."""
    return next(
        (brand for brand in CLIENTS if brand.partition("-")[0] in client_name.lower() and brand != "json"), None
    )


def default_timeout(client_name: str) -> int:
    """The tool time-out, in seconds, of a client that was not configured by `invite`."""
    return LONGEST_TIMEOUT if client_name == _PYTHON_SDK else CLIENTS[brand_of(client_name) or "json"].timeout
