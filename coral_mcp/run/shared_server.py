"""Finds or starts the one server that all stdio clients of a task share."""

import fcntl
import hashlib
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import anyio

from coral_mcp import locations, text
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.run import budget
from coral_mcp.run.create import create_run
from coral_mcp.run.strategy import configure, strategy_of
from coral_mcp.run.task_changes import note_seed_as_left, seed_has_changed
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.settings import StopReason
from coral_mcp.store.store import Store
from coral_mcp.task.streams.load import Stream
from coral_mcp.task.task import Task


class SharedServer:
    """The server is a process of its own, so it outlives the client that started it."""

    def __init__(
        self,
        source: Task | Stream,
        run_dir: Path | None,
        flags: list[str],
        knowledge_from: Path | None = None,
        coevolution: Mapping[str, Any] | None = None,
    ) -> None:
        self.warning = ""
        self._source = source
        self._flags = flags
        self._knowledge_from = knowledge_from
        self._process: subprocess.Popen[bytes] | None = None
        # Clients of a bundled task meet only in one working folder; those of the user's own, wherever they start.
        bundled = any(source.file.is_relative_to(locations.bundled(each)) for each in ("tasks", "streams"))
        meeting = run_dir.resolve() if run_dir else (source.file, Path.cwd() if bundled else None)
        self._pointer = locations.cache() / "stdio" / _digest(str(meeting))
        self._pointer.parent.mkdir(parents=True, exist_ok=True)
        with self._one_at_a_time():
            self.folder = self._existing(source, run_dir) or self._create(source, run_dir)
            self._pointer.write_text(str(self.folder.path))
            self._presence = self.folder.clients_lock.open("a")
            fcntl.flock(self._presence, fcntl.LOCK_SH)
            if not self.folder.is_held():  # The bridge lists the tools before the server has started.
                with Store(self.folder) as store:
                    configure(store, coevolution)
            self._start()

    def leave(self, store: Store) -> None:
        with suppress(CoralError):  # A seed that cannot be read is refused at the next start.
            note_seed_as_left(store, self._source)

    def revive(self) -> None:
        """Start the server again if it was killed. Raises if it was stopped on purpose, or cannot start."""
        with self._one_at_a_time():
            if self.folder.is_held():
                return
            with Store(self.folder) as store:
                state, reason = store.settings.state, store.settings.reason
            if state == "stopped":
                advice = f"The operator can read {self.folder.server_log}, and carry on with 'coral-mcp resume'."
                raise CoralError(f"The run has stopped: {reason}. {advice}")
            self._start()

    def _existing(self, source: Task | Stream, run_dir: Path | None) -> RunFolder | None:
        """A live run of this task, or else the last one that stdio clients made, if it is on the task as it is now."""
        if run_dir:
            chosen = RunFolder(run_dir.resolve())
            if not chosen.database.is_file():
                return None
            with Store(chosen) as store:  # It refuses a newer format, before a lock file is made there.
                if _is_of(store, source) and seed_has_changed(store, source, _in_use(store)):
                    advice = "For a run on the seed as it is now, give --run-dir a new folder."
                    self.warning = f"The seed has changed, and {chosen.path} keeps the one it began with. {advice}"
            return chosen
        last = RunFolder(Path(self._pointer.read_text() or "/"))
        live = [each for each in (last, *RunFolder.all()) if each.database.is_file() and each.is_held()]
        for folder in (*live, *([last] if last.database.is_file() else [])):
            with Store(folder) as store:
                if _is_of(store, source) and _is_current(store, source):
                    return folder
        return None

    def _create(self, source: Task | Stream, run_dir: Path | None) -> RunFolder:
        folder = create_run(source, run_dir, knowledge_from=self._knowledge_from)
        with Store(folder) as store:
            store.settings.task_digest = _task_digest(source)
        return folder

    def _start(self) -> None:
        if self.folder.is_held():
            return
        command = [
            sys.executable,
            "-P",
            "-m",
            "coral_mcp",
            "resume",
            str(self.folder.path),
            "--for-stdio",
            *self._flags,
        ]
        with self.folder.server_log.open("ab") as log:
            self._process = process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, start_new_session=True
            )
        threading.Thread(target=process.wait, daemon=True).start()
        assert process.stdout is not None
        with process.stdout:  # It writes a line once it listens. Until it is ready, connections wait.
            if not process.stdout.readline():
                raise CoralError(
                    f"The server did not start: {text.cut(self.folder.server_log.read_text()[-2000:], 2000)}"
                )

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        with self._pointer.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _is_of(store: Store, source: Task | Stream) -> bool:
    return strategy_of(store).source_file() == source.file


def _is_current(store: Store, source: Task | Stream) -> bool:
    """A run in use is joined whatever has become of the grader, since the operator can regrade it."""
    in_use = _in_use(store)
    same_task = in_use or store.settings.task_digest == _task_digest(source)
    return same_task and not seed_has_changed(store, source, in_use)


def _in_use(store: Store) -> bool:
    """False also for a server that only lingers after its last client."""
    if not store.folder.is_held():
        return False
    if store.settings.invited or store.settings.spawning or not store.settings.task_digest:
        return True
    with store.folder.clients_lock.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return store.settings.state != "finishing"  # Then the server itself has the lock.
    return False


def _task_digest(source: Task | Stream) -> str:
    if isinstance(source, Stream):
        return _digest(str([_task_digest(each.source) if each.source else each for each in source.problems]))
    parts = (*source.grader_folders, *source.grader_parts.values())
    graders = (file for part in parts for file in (part, *sorted(part.rglob("*"))))
    stamps = [(str(file), file.stat().st_mtime_ns) for file in graders if file.is_file() and file.suffix != ".pyc"]
    return _digest(f"{source.spec.model_dump_json()}{stamps}")


def _digest(content: str) -> str:
    return hashlib.sha256(content.encode(errors="replace")).hexdigest()[:32]


# Ends a server that clients started over standard streams, once the last of them has left.


LINGER_SECONDS = 5
"""A client that is only restarting finds the server still there."""


async def finish_when_all_leave(store: Store) -> None:
    """Then it keeps the lock, so a client that comes while the server ends waits, and starts a new one."""
    with store.folder.clients_lock.open("a") as lock:
        while True:
            await _until_free(store)
            await anyio.sleep(LINGER_SECONDS)
            await store.changes.until(lambda: not store.attempts.pending(), "attempts")
            if await in_thread(lambda: store.settings.invited):
                return  # Someone may be connected over HTTP, and only the operator knows.
            if _take(lock):
                await in_thread(budget.finish, store, StopReason.NO_CLIENTS)
                await anyio.sleep_forever()


async def _until_free(store: Store) -> None:
    free = threading.Event()

    def wait() -> None:
        with store.folder.clients_lock.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        free.set()
        store.changes.announce(["clients"])

    # A daemon thread, since a wait for a lock cannot be cancelled and must not keep the process alive.
    threading.Thread(target=wait, daemon=True).start()
    await store.changes.until(free.is_set, "clients")


def _take(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
