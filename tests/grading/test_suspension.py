"""A suspended server blames nobody for the pause."""

import signal
import time
from pathlib import Path

import anyio
import pytest

from coral_mcp.concurrency import in_thread
from tests.support.live import connect
from tests.support.runs import coral, eventually, started, write_task

pytestmark = pytest.mark.anyio

PAUSE = 5
IDLE = 3
GRADER = """
def grade(submission):
    return submission.run(["sh", "main.sh"]).seconds
"""


def is_running(process):
    def command(folder):
        try:
            return (folder / "cmdline").read_bytes()
        except OSError:
            return b""

    return any(command(folder) == process for folder in Path("/proc").glob("[0-9]*"))


def client(invitation):
    return connect(**{key: invitation[key] for key in ("name", "url", "token", "workspace")})


async def test_a_pause_counts_against_no_candidate_agent_or_budget(tmp_path):
    settings = {"grader": {"timeout": 4, "timed": True}, "heartbeats": {"check_in": {"every": IDLE}}}
    task = write_task(tmp_path / "task", grade=GRADER, seed={"main.sh": ""}, direction="minimize", **settings)
    with started("serve", task, "--sandbox", "process", cwd=tmp_path) as server, server.store() as store:
        invitations = [await in_thread(server.invite, name) for name in ("ann", "idle")]
        async with client(invitations[0]) as ann, client(invitations[1]):
            await ann.submit(files=[{"path": "main.sh", "content": "sleep 1.0731"}], wait_seconds=0)
            await in_thread(eventually, lambda: is_running(b"sleep\x001.0731\0"))
            server.process.send_signal(signal.SIGSTOP)
            stopped = time.time()
            try:
                await anyio.sleep(PAUSE)
            finally:
                server.process.send_signal(signal.SIGCONT)
            result = await ann.data("read_attempt", attempt="a1")
        assert result["status"] == "regressed"
        assert result["score"] < PAUSE - 1

        (reminder,) = await in_thread(eventually, lambda: store.notices.waiting("idle"))
        assert not stopped < reminder.created < store.agents.get("idle").connected + IDLE + PAUSE - 0.5
        await in_thread(eventually, lambda: len(store.history.periods()) > 1)
        assert store.settings.elapsed() <= time.time() - store.settings.running_since - PAUSE + 0.5

        # As if the server had been killed an hour before the operator's next command.
        server.kill()
        store.db.execute("UPDATE periods SET started = started - 3600, ended = ended - 3600")
        store.db.execute("UPDATE events SET created = created - 3600")
        store.db.execute("UPDATE settings SET value = value - 3600 WHERE key = 'alive'")
        await in_thread(coral, "void", server.folder, "a1", cwd=tmp_path)
        assert store.settings.elapsed(live=False) < 600
