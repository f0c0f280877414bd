"""One run with its population, and what it means for it to have recovered."""

import shutil
import signal
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import psutil
from anyio.from_thread import start_blocking_portal

from benchmarks.faults import checks, disk, processes
from benchmarks.faults.clients import SharedState, Worker
from benchmarks.faults.engine import Engine, own_engine
from benchmarks.faults.ledger import Ledger
from benchmarks.faults.processes import CheckFailed
from benchmarks.faults.proxy import CuttingProxy
from benchmarks.faults.server import TUNERS, Server

CLIENTS = ("ada", "bob")
LAST_ATTEMPTS = 10


@dataclass
class Testbed:
    server: Server
    engine: Engine | None
    proxy: CuttingProxy
    shared: SharedState
    workers: list[Future[None]]
    must_exit: list[psutil.Process] = field(default_factory=list)
    """Processes that a fault has orphaned, and that must exit by themselves."""
    checked: float = 0

    def value(self, sql: str, *values: object) -> Any:
        with checks.reading(self.server.folder) as db:
            return db.execute(sql, values).fetchone()[0]

    def until(self, condition: Callable[[], object], what: str) -> None:
        """The server and the clients must stay up meanwhile."""

        def watch() -> object:
            self.server.check_alive()
            for each in filter(Future.done, self.workers):
                each.result()
            return condition()

        try:
            processes.until(watch, what)
        except CheckFailed as error:
            raise CheckFailed(f"{error}\nThe latest refusals: {set(self.shared.refusals[-5:]) or 'none'}") from None

    def recover(self) -> None:
        """Wait until every agent has submitted again and all that was pending is graded, then check the run."""
        self.until(lambda: self.server.ready, "the server to start")
        last = self.value("SELECT max(number) FROM attempts")
        active = "SELECT count(DISTINCT +agent) FROM attempts WHERE number > ?"
        self.until(lambda: self.value(active, last) == len(TUNERS + CLIENTS), "every agent to submit again")
        pending = "SELECT count(*) FROM attempts WHERE status = 'pending' AND regrade_turn IS NULL AND number <= ?"
        self.until(lambda: not self.value(pending, last), f"the attempts up to a{last} to be graded")
        processes.check_gone(self.must_exit)
        self.must_exit.clear()
        began = time.time()
        self._check(last, self.checked - 5)
        self.checked = began

    def finish(self) -> int:
        """Stop, resume with a limit that is near, and check all of what is left. Returns the number of attempts."""
        self._stop()
        limit = self.value("SELECT sum(counted) FROM attempts") + LAST_ATTEMPTS
        self.server.resume(f"--max-attempts={limit}")
        processes.until(lambda: self.server.ended, "the run to end at its limit")
        self._stop()
        if (used := self.value("SELECT sum(counted) FROM attempts")) != limit:
            raise CheckFailed(f"The run ended after {used} attempts, of {limit}.")
        self._check(self.value("SELECT max(number) FROM attempts"), 0)
        return int(used)

    def _stop(self) -> None:
        self.server.end(signal.SIGINT)
        if code := self.server.process.returncode:
            raise CheckFailed(f"The server stopped with code {code}:\n{self.server.output[-3000:]}")
        processes.check_gone(processes.of_the_run())
        if self.engine and (left := self.engine.containers()):
            raise CheckFailed(f"Containers were left: {', '.join(left)}")

    def _check(self, graded_up_to: int, since: float) -> None:
        self.server.check_no_traceback()
        try:
            found = checks.problems(self.server.folder, self.shared.ledger, graded_up_to, since)
        except sqlite3.DatabaseError as error:
            raise CheckFailed(f"The database cannot be read: {error}") from None
        if found:
            raise CheckFailed("\n".join(f"{check}: {line}" for check, lines in found.items() for line in lines))


@contextmanager
def open_testbed(work: Path, sandbox: str, confined: bool, random: Random) -> Iterator[Testbed]:
    """If anything is raised, a copy of the run folder is left in `work`."""
    with ExitStack() as stack:
        (small := work / "disk").mkdir(parents=True)
        engine = None
        if confined:
            stack.enter_context(disk.mounted(small))
        if sandbox == "docker":
            stack.callback(shutil.rmtree, work / "engine", ignore_errors=True)
            engine = stack.enter_context(own_engine(work / "engine"))
        server = Server(small / "run", work, sandbox, engine.host if engine else "unix:///nonexistent")
        stack.push(lambda failure, *_: _clean_up(server, work / "run" if failure else None))
        proxy = CuttingProxy(server.port)
        stack.callback(proxy.close)
        testbed = Testbed(server, engine, proxy, SharedState(proxy.url, Ledger()), [])
        testbed.until(lambda: server.ready, "the server to start")
        portal = stack.enter_context(start_blocking_portal())
        for name in CLIENTS:
            worker = Worker(testbed.shared, name, *server.invite(name), str(random.random()))
            testbed.workers.append(portal.start_task_soon(worker.work))
            stack.callback(testbed.workers[-1].cancel)
        testbed.recover()
        yield testbed


def _clean_up(server: Server, copy: Path | None) -> None:
    server.end(signal.SIGKILL)
    for each in processes.of_the_run():
        processes.kill(each)
    if copy and server.folder.exists():
        shutil.copytree(server.folder, copy, symlinks=True)
