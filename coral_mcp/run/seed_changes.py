"""Whether a task's seed is still the one that a run was started on."""

import hashlib
from dataclasses import replace
from pathlib import Path

from coral_mcp.errors import CoralError
from coral_mcp.run.source_files import SourceFiles
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.store import diff
from coral_mcp.store.agents import Agent
from coral_mcp.store.snapshots import Files, blob_id
from coral_mcp.store.store import Store
from coral_mcp.task.streams.load import Stream
from coral_mcp.task.task import TaskSource


def seed_has_changed(store: Store, source: TaskSource | Stream, in_use: bool) -> bool:
    """The edits of an agent whose workspace is the seed's folder are its work in this run, not a new seed.

    While the run is `in_use`, every edit in that workspace is taken to be the agent's."""
    if isinstance(source, Stream):
        tasks = set(store.problems.tasks_from(1))
        sources = [each.source for each in source.problems if each.source]
        return any(each.spec.name not in tasks or seed_has_changed(store, each, in_use) for each in sources)
    task = store.tasks.get(source.spec.name) if store.problems.count() else store.tasks.first()
    try:
        now = _seed_now(store, source)
    except CoralError:  # It could be read when the run began.
        return True
    changed = [
        source.seed / path for path in diff.changed(store.snapshots.files(store.attempts.get(task.seed).tree), now)
    ]
    if not changed or _digest(now) == store.settings.seed_as_left:
        return False
    agents_own = [path for agent, path in _working_in_seed(store, source) if in_use or _is_submitted(store, agent)]
    return not all(any(map(path.is_relative_to, agents_own)) for path in changed)


def note_seed_as_left(store: Store, source: TaskSource | Stream) -> None:
    """For when a client leaves, so that its unsubmitted work can be told from the user's later edits."""
    if isinstance(source, TaskSource) and _working_in_seed(store, source) and not seed_has_changed(store, source, True):
        store.settings.seed_as_left = _digest(_seed_now(store, source))


def _seed_now(store: Store, source: TaskSource) -> Files:
    stream = store.settings.stream
    hidden = {*source.hidden, *store.tasks.hidden(), store.folder.path, *([Path(stream["file"])] if stream else [])}
    include = source.spec.include if stream else (*store.tasks.first().spec.include, *source.spec.include)
    source = replace(source, spec=source.spec.model_copy(update={"include": include}))
    return SourceFiles(source, hidden).read(blob_id, source.seed).files


def _working_in_seed(store: Store, source: TaskSource) -> list[tuple[Agent, Path]]:
    workspaces = ((agent, store.agents.workspace(agent)) for agent in store.agents.all())
    lent = ((agent, each.path) for agent, each in workspaces if each.borrowed)
    return [
        (agent, path) for agent, path in lent if path.is_relative_to(source.seed) or source.seed.is_relative_to(path)
    ]


def _is_submitted(store: Store, agent: Agent) -> bool:
    """Whether its workspace holds just its latest submission or checkout."""
    workspace = store.agents.workspace(agent)
    parent = store.snapshots.files(store.attempts.get(workspace.parent).tree)
    workspaces = Workspaces(store)
    return workspaces.get(agent).exists() and workspaces.live_files(agent).files == parent


def _digest(files: Files) -> str:
    return hashlib.sha256(ascii(sorted(files.items())).encode()).hexdigest()
