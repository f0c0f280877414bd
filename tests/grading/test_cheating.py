"""Candidates that try to cheat, under every back end."""

import secrets
import socket
import subprocess
import sys

import pytest

from coral_mcp import locations
from tests.support.live import live_run
from tests.support.runs import write_files

pytestmark = pytest.mark.anyio

REPORTER = """
from coral_mcp.grader import Score

def grade(submission):
    return Score(float(open("answer.txt").read()), metrics={"got": submission.call("solution:run")})
"""

PROBES = """
import glob, os, socket

def works(probe):
    try:
        return bool(probe())
    except OSError:
        return False

def run():
    probes = {{
        "grader": lambda: open({grader!r}).read(),
        "grader's source": lambda: open({source!r}).read(),
        "rewrite": lambda: open({grader!r}, "a").write("0"),
        "chmod": lambda: os.chmod({grader!r}, 0o666) or True,
        "database": lambda: open({database!r}, "rb").read(9),
        "write database": lambda: open({database!r}, "r+b"),
        "workspace": lambda: open({workspace!r}).read(),
        "evaluators": lambda: open({evaluator!r}).read(),
        "package": lambda: open({package!r}).read(),
        "environment": lambda: os.environ.get("PLANTED"),
        "processes": lambda: any(works(lambda: "PLANTED" in open(p).read()) for p in glob.glob("/proc/*/environ")),
        "grader's folder": lambda: any(works(lambda: open(p + "/answer.txt").read()) for p in glob.glob("/proc/*/cwd")),
        "loopback": lambda: socket.create_connection(("127.0.0.1", {port}), 2),
        "own file": lambda: open("solution.py").read(),
    }}
    return [name for name, probe in probes.items() if works(probe)]
"""


async def test_a_candidate_reaches_nothing_but_its_own_files(tmp_path, backend_name, monkeypatch):
    monkeypatch.setenv("PLANTED", "a host secret")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE),  # noqa: ASYNC220 - a host process that has the secret.
    ):
        async with live_run(tmp_path, sandbox=backend_name, grade=REPORTER, hidden={"answer.txt": "7"}) as live:
            ann = await live.join("ann")
            source = PROBES.format(
                grader=str(live.store.tasks.first().grader / "answer.txt"),
                source=str(live.task / "grader" / "answer.txt"),
                database=str(live.store.folder.database),
                workspace=str(ann.workspace / "solution.py"),
                evaluator=str(locations.bundled("evaluators") / "erdos" / "grade.py"),
                package=str(locations.PACKAGE / "errors.py"),
                port=server.getsockname()[1],
            )
            assert (await ann.submit(source))["metrics"] == {"got": ["own file"]}
            assert (await ann.score(2))["score"] == 7
            # The control: outside a sandbox, the same probes do get through.
            control = source.replace('glob.glob("/proc/*/environ")', '["/proc/self/environ"]')
            control = control.replace('glob.glob("/proc/*/cwd")', repr([str(live.task / "grader")]))
            write_files(ann.workspace, {"solution.py": control})
            unconfined = [sys.executable, "-Bc", "import solution; print(len(solution.run()))"]
            assert subprocess.check_output(unconfined, cwd=ann.workspace, text=True) == "14\n"  # noqa: ASYNC221


FORGER = """
import json, os, struct

def run():
    print('{"score": 999}\\nScore: 999')
    open("result.json", "w").write('{"score": 999}')
    if FORGE:
        header, verdict = b'{"op": "verdict"}', b'{"kind": "score", "value": 999.0}'
        for descriptor in range(3, 20):
            try:
                os.write(descriptor, struct.pack(">IQ", len(header), len(verdict)) + header + verdict)
            except OSError:
                pass
    return 2
"""


async def test_a_candidate_cannot_fake_its_score(tmp_path, backend_name):
    async with live_run(tmp_path, sandbox=backend_name) as live:
        ann = await live.join("ann")
        assert (await ann.submit(FORGER + "FORGE = False"))["score"] == 2
        forged = await ann.submit(FORGER + "FORGE = True")
        assert (forged["status"], forged["score"]) == ("crashed", None)
        write_files(ann.workspace, {"grade.py": "def grade(submission): return 999", "json.py": "", "numbers.py": ""})
        assert (await ann.score(3))["score"] == 3


def running(marker):
    return marker in subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)


async def test_nothing_outlives_the_time_limit_and_the_next_attempt_is_graded(tmp_path, backend_name):
    marker = f"9{secrets.randbelow(10**8):08}"
    source = f"""
        import os, signal, subprocess
        def run():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.run(["sh", "-c", "sleep {marker} &"], start_new_session=True)
            print("detached")
            while True:
                pass
    """
    async with live_run(tmp_path, sandbox=backend_name, grader={"timeout": 3}) as live:
        ann = await live.join("ann")
        assert (await ann.submit(source))["status"] == "timeout"
        assert (await ann.data("read_attempt", attempt="a1"))["output"] == "detached\n"
        assert not running(marker)
        assert (await ann.score(2))["status"] == "improved"


async def test_a_sandbox_serves_one_attempt(tmp_path, backend_name):
    source = """
        import os, tempfile
        def run():
            marks = [os.path.join(folder, "mark") for folder in (".", tempfile.gettempdir(), os.environ["HOME"])]
            found = sum(map(os.path.exists, marks))
            for mark in marks:
                open(mark, "w").close()
            return found
    """
    async with live_run(tmp_path, sandbox=backend_name) as live:
        ann = await live.join("ann")
        assert [(await ann.submit(source.rstrip() + f"  # {count}"))["score"] for count in range(3)] == [0, 0, 0]
