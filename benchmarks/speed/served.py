"""A run that the real command serves, in a process of its own."""

import itertools
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed import synthetic
from coral_mcp.run import members
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support.live import connect
from tests.support.runs import started, write_task

_values = itertools.count(2)


@dataclass(frozen=True)
class Served:
    store: Store
    pid: int

    def invitation(self, name):
        agent = members.admit(self.store, name)
        workspace = str(self.store.agents.workspace(agent).path)
        return {"name": name, "url": self.store.settings.url, "token": agent.token, "workspace": workspace}

    def join(self, name):
        return connect(**self.invitation(name))

    def cpu_seconds(self):
        """Of the server's own process, without its sandboxes."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def resident_bytes(self):
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def _command(folder, *arguments):
    with started(*arguments, cwd=folder) as server, Store(RunFolder(server.folder)) as store:
        yield Served(store, server.process.pid)


def new_run(folder, sandbox, **settings):
    """Its score is whatever `solution:run` returns."""
    return _command(folder, "serve", write_task(folder / "task", **settings), "--sandbox", sandbox)


@contextmanager
def large_run(folder, sandbox, attempts, notes, **settings):
    with new_run(folder, sandbox, **settings) as small:
        for name in synthetic.AGENTS:
            small.invitation(name)
    with Store(small.store.folder) as store:
        synthetic.fill(store, attempts, notes)
    with _command(folder, "resume", store.folder.path) as large:
        yield large


async def submit_to_score(member):
    """Seconds, for a workspace in which one file has changed."""
    began = time.perf_counter()
    result = await member.score(-next(_values))
    assert result["score"] is not None, result
    assert not result["duplicate"], result
    return time.perf_counter() - began


async def submit_to_acknowledgement(member):
    """Seconds, and the attempt's id."""
    began = time.perf_counter()
    result = await member.score(-next(_values), wait_seconds=0)
    assert not result["duplicate"], result
    return time.perf_counter() - began, result["id"]
