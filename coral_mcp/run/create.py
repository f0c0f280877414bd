"""Makes a run folder from a task."""

import secrets
from dataclasses import asdict, replace
from pathlib import Path

from coral_mcp import locations, text
from coral_mcp.errors import CoralError
from coral_mcp.run.inherit import inherit
from coral_mcp.store.attempts import SEED
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.live_folder import Bounds
from coral_mcp.store.origin import find_origin
from coral_mcp.store.paths import check_no_clash
from coral_mcp.store.seed import read_seed
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task
from coral_mcp.task.datasets import obtain
from coral_mcp.task.load import TaskSource
from coral_mcp.task.spec import TaskSpec


def create_run(
    source: TaskSource, run_dir: Path | None = None, overlay: Path | None = None, knowledge_from: Path | None = None
) -> RunFolder:
    """The seed is left pending. The files of `overlay` are laid over it."""
    if run_dir and any(run_dir.resolve().is_relative_to(folder) for folder in source.hidden):
        raise CoralError(f"{run_dir} is inside the grader's folder, which the run copies. Choose another --run-dir.")
    earlier = RunFolder.find(knowledge_from) if knowledge_from else None
    folder = RunFolder.new(source.spec.name, run_dir)
    try:
        with Store(folder) as store, store.transaction():
            store.settings.set(id=secrets.token_hex(8), operator_token=f"coral-operator-{secrets.token_hex(20)}")
            store.settings.set(sharing=_sharing(source.spec))
            add_task(store, source, overlay)
            if earlier:
                inherit(store, earlier)
    except BaseException:
        folder.discard()
        raise
    return folder


def add_task(store: Store, source: TaskSource, overlay: Path | None = None) -> Task:
    datasets = obtain(source.spec.grader)
    hidden, bounds = (*source.hidden, *datasets.files.values(), store.folder.path), bounds_of(source.spec)
    scans = [read_seed(store.snapshots, each, bounds, hidden) for each in (source.seed, overlay) if each]
    files = {path: entry for scan in scans for path, entry in scan.files.items()}
    check_no_clash(scans[-1].files, files)
    tree = store.snapshots.add_tree(files)
    bundled = source.seed.is_relative_to(locations.bundled("tasks"))
    origin = None if bundled else find_origin(source.seed, scans[0].files)
    with store.transaction():
        number = store.attempts.next_number()
        task = store.tasks.add(_without_runs(source), number, datasets)
        title = f"The seed with {text.one_line(overlay.name, 100)} laid over it" if overlay else "The seed"
        commit = store.snapshots.commit(f"a{number}", tree, None, SEED, title)
        store.attempts.add(number, task=task.name, agent=SEED, title=title, parent=None, tree=tree, commit=commit)
        if origin:
            store.settings.set(origins=store.settings.get("origins", {}) | {task.name: asdict(origin)})
        for note in (*source.notes, *datasets.warnings):
            store.events.add("warning", note)
        if left_out := [each for scan in scans for each in scan.left_out]:
            store.events.add("warning", f"Left out of the seed: {text.one_line(', '.join(left_out), 1000)}")
    return task


def _without_runs(source: TaskSource) -> TaskSource:
    """An earlier run that lies beside an evaluator is no part of it, and holds tokens."""
    parts = {name: part for name, part in source.grader_parts.items() if not RunFolder(part).database.is_file()}
    return replace(source, grader_parts=parts)


def _sharing(spec: TaskSpec) -> dict[str, bool]:
    chosen = spec.sharing
    return {"messages": chosen.notes and chosen.knowledge} | chosen.model_dump(exclude_none=True)


def bounds_of(spec: TaskSpec) -> Bounds:
    return Bounds(spec.limits.snapshot_size, spec.limits.snapshot_files)
