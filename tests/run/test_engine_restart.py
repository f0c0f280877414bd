"""The engine is shared with other tests, so the run reaches it through a proxy, which is closed and reopened."""

import os
import socket
import threading
from contextlib import closing, suppress

import pytest

from coral_mcp.run import members
from coral_mcp.run.address import notify_server
from coral_mcp.run.submit import Edit, submit
from coral_mcp.run.workspaces import Workspaces
from tests.support.backends import require
from tests.support.runs import eventually, solution, started, write_task


class EngineProxy:
    def __init__(self, path, engine):
        self._path, self._engine, self._sockets = path, engine, []

    def open(self):
        listener = socket.create_server(str(self._path), family=socket.AF_UNIX)
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def close(self):
        self._path.unlink(missing_ok=True)
        while self._sockets:
            with self._sockets.pop(0) as each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.socket(socket.AF_UNIX)
                self._sockets += [near, far]
                far.connect(self._engine)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


@pytest.mark.timeout(900)  # It may have to build the image.
def test_agents_and_grading_wait_for_an_engine_that_is_restarting(tmp_path, tmp_path_factory):
    require("docker")
    engine = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
    if not engine.startswith("unix://") or not os.path.exists(engine := engine.removeprefix("unix://")):
        pytest.skip("Set DOCKER_HOST to the engine's Unix socket.")
    path = tmp_path_factory.mktemp("d") / "s"
    write_task(tmp_path / "task", seed={"solution.py": solution(0.5)}, grader={"workers": 1})
    flags = ("--run-dir=run", "--sandbox=docker", "--agents=tuner")
    with closing(EngineProxy(path, engine)) as proxy:
        proxy.open()
        env = {"DOCKER_HOST": f"unix://{path}", "HOME": str(tmp_path)}
        with started("run", "task", *flags, cwd=tmp_path, env=env) as server, server.store() as store:
            eventually(store.attempts.used)
            proxy.close()
            edits = [Edit("solution.py", solution(7))]
            late = submit(store, Workspaces(store), members.admit(store, "ada"), "Late", edits, "").attempt
            notify_server(store)
            server.wait_for("Grading waits")
            eventually(lambda: "could not start" in store.agents.get("tuner-1").reason)
            before = store.attempts.used()
            proxy.open()
            eventually(lambda: store.attempts.get(late.number).score == 7 and store.attempts.used() > before)
            assert not store.db.rows("SELECT 1 FROM attempts WHERE status = 'grader_error'")
