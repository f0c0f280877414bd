"""The faults. Each says whether it hit anything, and leaves the run with all that it needs to recover."""

import signal
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from random import Random
from typing import Literal, get_args

import psutil

from benchmarks.faults import disk, processes
from benchmarks.faults.proxy import Moment
from benchmarks.faults.server import TUNERS
from benchmarks.faults.testbed import Testbed


@dataclass(frozen=True)
class Fault:
    name: str
    inject: Callable[[Testbed, Random], bool]
    weight: int
    is_kill: bool = True
    needs: Literal["disk", "engine"] | None = None


def kill_server(testbed: Testbed, random: Random) -> bool:
    testbed.server.check_alive()
    testbed.must_exit += processes.of_the_run()
    testbed.server.end(signal.SIGKILL)
    testbed.server.check_no_traceback()
    testbed.server.resume()
    return True


def kill_recovering_server(testbed: Testbed, random: Random) -> bool:
    """It follows a kill, since that is when there is something to recover. Importing is not worth a kill."""
    lock = testbed.server.folder / "lock"
    before = lock.stat().st_mtime_ns
    testbed.until(lambda: lock.stat().st_mtime_ns != before or testbed.server.ready, "the server to take the run")
    if random.random() < 0.3:
        testbed.until(lambda: testbed.server.ready, "the server to start")
    time.sleep(random.uniform(0, 0.5) ** 2 * 2)
    return kill_server(testbed, random)


def kill_grader(testbed: Testbed, random: Random) -> bool:
    return processes.kill(_one(testbed, random, lambda each: each.name() == "fault-grader"))


def kill_candidate(testbed: Testbed, random: Random) -> bool:
    victim = _one(testbed, random, lambda each: each.name() == "fault-candidate")
    before = time.time()
    if hit := processes.kill(victim):
        testbed.shared.ledger.candidate_kills.append((before, time.time()))
    return hit


def kill_agent(testbed: Testbed, random: Random) -> bool:
    """The agent's own process, or the relay that started it."""
    workspaces = {str(testbed.server.folder / "workspaces" / name) for name in TUNERS}
    agent = _one(testbed, random, lambda each: each.cwd() in workspaces)
    testbed.must_exit.append(agent)
    return processes.kill(random.choice((agent, agent.parent() or agent)))


def kill_engine(testbed: Testbed, random: Random) -> bool:
    return _restart_engine(testbed, signal.SIGKILL)


def stop_engine(testbed: Testbed, random: Random) -> bool:
    """As an upgrade does. It kills its containers while it still answers."""
    return _restart_engine(testbed, signal.SIGTERM)


def fill_disk(testbed: Testbed, random: Random) -> bool:
    with _full_disk(testbed, random):
        end = time.monotonic() + random.uniform(0.5, 2.5)
        testbed.until(lambda: time.monotonic() > end, "time to pass")
    return True


def restart_on_full_disk(testbed: Testbed, random: Random) -> bool:
    """Either may fail, but with a message, and at no cost to the run."""
    server = testbed.server
    with _full_disk(testbed, random):
        testbed.must_exit += processes.of_the_run()
        server.end(signal.SIGINT)
        server.check_no_traceback()
        server.resume()
        processes.until(lambda: server.ended or server.ready, "the server to start or give up")
        server.check_no_traceback()
    if server.ended:
        server.resume()
    return True


def cut_call(testbed: Testbed, random: Random) -> bool:
    before = testbed.proxy.cuts
    testbed.proxy.cut_next_call(random.choice(get_args(Moment)))
    testbed.until(lambda: testbed.proxy.cuts > before, "a call to cut")
    return True


def _one(testbed: Testbed, random: Random, wanted: Callable[[psutil.Process], bool]) -> psutil.Process:
    found: list[psutil.Process] = []
    testbed.until(lambda: found.extend(processes.descendants(wanted)) or found, "a victim")
    return found[int(random.random() * len(found))]  # One draw, however many there are.


def _restart_engine(testbed: Testbed, how: signal.Signals) -> bool:
    assert testbed.engine
    testbed.until(lambda: processes.descendants(lambda each: each.name() == "fault-candidate"), "a grading")
    testbed.must_exit += [each for each in processes.of_the_run() if each.pid != testbed.server.process.pid]
    hit = testbed.engine.end(how)
    testbed.engine.start()
    return hit


@contextmanager
def _full_disk(testbed: Testbed, random: Random) -> Iterator[None]:
    """Entered once a client has been refused for it."""
    folder = testbed.server.folder
    if random.random() < 0.7:  # Or the database could write for a while into room that its log already has.
        with closing(sqlite3.connect(folder / "run.db", timeout=30)) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    before = testbed.shared.storage_errors
    with disk.filled(folder.parent, random.randrange(12)):
        testbed.until(lambda: testbed.shared.storage_errors > before, "a write to fail")
        yield


SERVER = Fault("Server killed", kill_server, 16)
RECOVERING = Fault("Server killed again as it starts or recovers", kill_recovering_server, 10)
FAULTS = (
    SERVER,
    RECOVERING,
    Fault("Grader killed", kill_grader, 18),
    Fault("Candidate killed", kill_candidate, 18),
    Fault("Agent killed", kill_agent, 16),
    Fault("Docker engine killed", kill_engine, 7, needs="engine"),
    Fault("Docker engine restarted", stop_engine, 3, is_kill=False, needs="engine"),
    Fault("Disk filled", fill_disk, 5, is_kill=False, needs="disk"),
    Fault("Server stopped and started on a full disk", restart_on_full_disk, 2, is_kill=False, needs="disk"),
    Fault("Call cut", cut_call, 14, is_kill=False),
)
