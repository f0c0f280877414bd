"""Reading a peer's live workspace, or an attempt's files."""

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.run.sight import Sight
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.store import diff, paths
from coral_mcp.store.agents import Agent
from coral_mcp.store.diff import Side
from coral_mcp.store.snapshots import LINK
from coral_mcp.store.store import Store

MAX_SHOWN = 4 * 1024 * 1024


def read_peer(
    store: Store,
    workspaces: Workspaces,
    reader: Agent,
    agent: str,
    attempt: str,
    path: str,
    compare: bool,
    *,
    first_page: bool = True,
) -> str:
    sight = Sight(store, reader)
    if bool(agent) == bool(attempt):
        peers = ", ".join(sight.peers()) or "none yet"
        raise Refused(f"Give either agent or attempt. Your peers: {peers}.")
    under = "" if path.strip() in ("", ".", "./") else paths.clean_path(path)
    if agent:
        peer = sight.workspace_of(agent)
        label, theirs = f"{peer.name}'s workspace", workspaces.live_files(peer)
        if first_page:
            store.events.add_read(reader.name, "workspace", peer.name)
    else:
        found = sight.attempt(attempt)
        label, theirs = found.id, Side.stored(store.snapshots, found.tree)
        if first_page:
            store.events.add_read(reader.name, "attempt", found.id)
    if compare:
        changes = diff.unified(workspaces.live_files(reader), theirs, under)
        return f"From your workspace (-) to {label} (+):\n{changes}" if changes else f"Your workspace matches {label}."
    return _file(theirs, under) if under in theirs.files else _folder(theirs, under, label)


def _file(side: Side, path: str) -> str:
    entry = side.files[path]
    if entry.size > MAX_SHOWN or b"\0" in (data := side.read(path)):
        return f"{path} is binary or too large to show ({text.size(entry.size)}). checkout_attempt can bring it."
    content = data.decode(errors="replace")
    return f"{path} is a link to {content}" if entry.mode == LINK else content or f"{path} is empty."


def _folder(side: Side, under: str, label: str) -> str:
    prefix = f"{under}/" if under else ""
    lines = [
        f"{path} ({text.size(entry.size)})" for path, entry in sorted(side.files.items()) if path.startswith(prefix)
    ]
    if under and not lines:
        raise Refused(f"There is no '{under}' in {label}. Leave path out to list its files.")
    return "\n".join([f"{text.plural(len(lines), 'file')} in {label}:", *lines])
