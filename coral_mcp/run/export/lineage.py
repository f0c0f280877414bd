"""An attempt and its ancestors, as a branch."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.grading.protected import graded_files
from coral_mcp.run.export.places import free_name
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.branch import Step, branch_exists, has_commit, write_branch
from coral_mcp.store.origin import Origin, find_origin
from coral_mcp.store.redaction import redact
from coral_mcp.store.snapshots import Snapshots
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import slug


@dataclass(frozen=True)
class Written:
    repository: str
    branch: str
    commit: str
    base: str | None
    left_out: list[str]


def origin_of(store: Store, task: str) -> Origin | None:
    recorded = store.settings.origins.get(task)
    return Origin(**recorded) if recorded else None


def export_branch(store: Store, snapshots: Snapshots, attempt: Attempt, name: str | None, repo: Path | None) -> Written:
    origin, run = _destination(store, attempt.task, repo), slug(store.folder.path.name)
    name = name or free_name(f"coral/{run}-{attempt.id}", taken=lambda each: branch_exists(origin.repository, each))
    lineage = [attempt]
    while (parent := lineage[-1].parent) is not None:
        lineage.append(store.attempts.get(parent))
    steps = [
        Step(partial(graded_files, store, each), each.agent, each.submitted, _message(each, run))
        for each in reversed(lineage)
    ]
    branch = write_branch(snapshots, origin, name, steps)
    return Written(origin.repository, name, branch.commit, origin.commit, branch.left_out)


def _destination(store: Store, task: str, repo: Path | None) -> Origin:
    origin = origin_of(store, task)
    if repo is not None:
        if not repo.is_dir() or (chosen := find_origin(repo, {})) is None:
            raise CoralError(f"{repo} is not a folder in a git repository. Check the path, or run 'git init' there.")
        if origin and origin.commit and has_commit(chosen.repository, origin.commit):
            return replace(origin, repository=chosen.repository)
        return replace(chosen, deleted=[])
    if origin is None:
        raise CoralError("The seed came from no git repository of yours. Name one with --repo, or use --as patch.")
    if origin.commit and not has_commit(origin.repository, origin.commit):
        advice = "Fetch it, or give --repo the seed's folder to build on what is checked out."
        raise CoralError(f"{origin.repository} no longer has {origin.commit[:12]}, which the seed came from. {advice}")
    return origin


def _message(attempt: Attempt, run: str) -> str:
    title = "The seed, as the run found it" if attempt.parent is None else text.one_line(redact(attempt.title))
    trailers = {"Run": run, "Attempt": attempt.id, "Status": attempt.status, "Score": text.score(attempt.score)}
    return f"{title}\n\n" + "".join(f"Coral-{key}: {value}\n" for key, value in trailers.items())
