"""One method for each thing that can be exported."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from coral_mcp import text
from coral_mcp.analysis.stream import refuse_best
from coral_mcp.errors import CoralError
from coral_mcp.grading.protected import graded_files
from coral_mcp.run.export import lineage, table
from coral_mcp.run.export.places import check_free, free_name, new_folder, write_new_file
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.coevolved import stream_name
from coral_mcp.store.patch import git_patch
from coral_mcp.store.redaction import RedactedSnapshots, redact
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import slug
from coral_mcp.store.write_files import write_files

Stream = Callable[[bytes], None]


@dataclass(frozen=True)
class Request:
    kind: str
    attempt: str | None = None
    """By default the best."""
    output: Path | None = None
    stream: Stream | None = None
    """Receives the content, instead of a file at `output`."""
    private: bool = False
    branch: str | None = None
    repo: Path | None = None


@dataclass(frozen=True)
class Exported:
    what: str
    path: Path | None
    attempt: Attempt | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    command: str | None = None
    """What the user may want to run next."""
    warnings: tuple[str, ...] = ()


def export(store: Store, request: Request) -> Exported:
    exporter = _Exporter(store, request)
    done: Exported = getattr(exporter, request.kind)()
    warnings = list(done.warnings)
    if done.attempt and done.attempt.merit is None:
        warnings.append(f"{done.attempt.id} is not on the leaderboard: its status is {done.attempt.status}.")
    if exporter.snapshots.altered:
        warnings.append("A file held a token, which was removed from the export.")
    return replace(done, warnings=tuple(warnings))


class _Exporter:
    """One public method for each kind of export."""

    def __init__(self, store: Store, request: Request) -> None:
        self._store, self._request = store, request
        self.snapshots = RedactedSnapshots(store.folder.snapshots)

    def folder(self) -> Exported:
        attempt = self._attempt()
        with new_folder(self._output_path(attempt.id)) as folder:
            write_files(self.snapshots, folder, graded_files(self._store, attempt))
        return Exported(_describe(attempt), folder, attempt)

    def patch(self) -> Exported:
        attempt = self._attempt()
        seed = self.snapshots.files(self._store.attempts.get(self._store.tasks.get(attempt.task).seed).tree)
        if (files := graded_files(self._store, attempt)) == seed:
            raise CoralError(f"{attempt.id} has the seed's files, so there is no patch. Name another attempt.")
        chunks = git_patch(self.snapshots, seed, files)
        path = self._write_file(attempt.id, ".patch", chunks)
        # Below the top of a repository, git apply silently skips every file unless it is told the folder.
        origin = lineage.origin_of(self._store, attempt.task)
        under = [f"--directory={origin.prefix}"] if origin and origin.prefix else []
        command = shlex.join(["git", *(["-C", origin.repository] if origin else []), "apply", *under, str(path)])
        return Exported(_describe(attempt), path, attempt, command=command if path else None)

    def branch(self) -> Exported:
        attempt = self._attempt()
        written = lineage.export_branch(self._store, self.snapshots, attempt, self._request.branch, self._request.repo)
        listed = text.one_line(", ".join(written.left_out), 1000)
        warning = f"Not on the branch, since the repository ignores them or has files there that no agent saw: {listed}"
        command = shlex.join(["git", "-C", written.repository, "switch", written.branch])
        what = f"{_describe(attempt)} as the branch {written.branch}"
        return Exported(what, Path(written.repository), attempt, asdict(written), command, (warning,) if listed else ())

    def picture(self) -> Exported:
        attempt = self._attempt()
        if not (picture := self._store.attempts.details(attempt.number).picture):
            raise CoralError(f"{attempt.id} has no picture. A grader draws one with Score(picture=).")
        path = self._write_file(attempt.id, ".svg", [redact(picture).encode()])
        return Exported(f"the picture of {attempt.id}", path, attempt)

    def csv(self) -> Exported:
        lines = table.csv_lines(self._store, self._request.private)
        return Exported("every attempt", self._write_file("attempts", ".csv", lines))

    def jsonl(self) -> Exported:
        lines = table.json_lines(self._store, self._request.private)
        return Exported("every attempt", self._write_file("attempts", ".jsonl", lines))

    def notes(self) -> Exported:
        if not (notes := sorted(self._store.notes.listed(), key=lambda note: note.number)):
            raise CoralError("The run has no notes, so there is nothing to export.")
        pages = (redact(text.printable(f"{self._store.notes.markdown(note)}\n")).encode() for note in notes)
        path = self._write_file("notes", ".md", pages)
        return Exported(text.plural(len(notes), "note"), path, facts={"notes": [note.id for note in notes]})

    def skills(self) -> Exported:
        """The folder may hold other skills, as the one that a CLI reads does."""
        if not (skills := self._store.skills.latest()):
            raise CoralError("The run has no skills, so there is nothing to export.")
        root = self._output_path("skills")
        for skill in skills:
            check_free(root / skill.name)
        for skill in skills:
            with new_folder(root / skill.name) as folder:
                write_files(self.snapshots, folder, self.snapshots.files(skill.tree))
        names = [skill.name for skill in skills]
        return Exported(text.plural(len(skills), "skill"), root.resolve(), facts={"skills": names})

    def _attempt(self) -> Attempt:
        if self._request.attempt and self._request.attempt.lower() != "best":
            return self._store.attempts.named(self._request.attempt)
        refuse_best(self._store, "export")
        if best := self._store.attempts.best(self._store.tasks.first().name):
            return best
        raise CoralError("No attempt has a score, so there is no best. Name one, as in 'coral-mcp export a0'.")

    def _output_path(self, label: str, suffix: str = "") -> Path:
        name = stream_name(self._store) or self._store.tasks.first().name
        return self._request.output or Path(free_name(f"{slug(name)}-{label}", suffix))

    def _write_file(self, label: str, suffix: str, chunks: Iterable[bytes]) -> Path | None:
        if stream := self._request.stream:
            for chunk in chunks:
                stream(chunk)
            return None
        write_new_file(path := self._output_path(label, suffix), chunks)
        return path.resolve()


def _describe(attempt: Attempt) -> str:
    result = attempt.status if attempt.score is None else f"score {text.score(attempt.score)}"
    return f"{attempt.id} ({result}, by {attempt.agent})"
