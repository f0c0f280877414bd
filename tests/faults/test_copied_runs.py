"""A run folder can be copied, moved, or read from a disk that cannot be written."""

import json
import os
import shutil
import subprocess

import httpx2
import pytest

from tests.support.backends import require
from tests.support.live import connect
from tests.support.released import unpack
from tests.support.runs import COMMAND, environment, invoke, invoke_json, started, write_task

pytestmark = pytest.mark.anyio

WAITS_FOR_ITS_GATE = """
    import os, time

    def run():
        open("mine.txt", "w").write("7")
        while not os.path.exists(os.environ["CORAL_DATA_GATE"] + "/open"):
            time.sleep(0.05)
        return int(open("mine.txt").read())
"""
REPORTS_ITS_START = """
    import time

    from coral_mcp.grader import Score

    def grade(submission):
        began = time.time()
        return Score(submission.call("solution:run"), metrics={"began": began})
"""


@pytest.mark.parametrize("sandbox", ["docker", pytest.param("process", marks=pytest.mark.full)])
@pytest.mark.full("docker")
async def test_resuming_a_copy_leaves_the_originals_sandboxes_and_port_alone(sandbox, tmp_path):
    require(sandbox)
    (gate := tmp_path / "gate").mkdir()
    write_task(tmp_path / "task", grade=REPORTS_ITS_START, data={"gate": str(gate)}, grader={"workers": 1})
    with started("serve", "task", "--run-dir", "original", "--sandbox", sandbox, cwd=tmp_path) as original:
        async with connect(**original.invite("ada")) as ada:
            shutil.copytree(tmp_path / "original", tmp_path / "copy", symlinks=True)
            assert (await ada.submit(WAITS_FOR_ITS_GATE, wait_seconds=1))["status"] == "pending"
            with started("resume", "copy", cwd=tmp_path) as copy:
                assert copy.url != original.url
            (gate / "open").touch()
            graded = await ada.data("read_attempt", attempt="a1")
    assert graded["score"] == 7
    assert graded["metrics"]["began"] < (tmp_path / "copy" / "lock").stat().st_mtime, "It was graded again."
    assert invoke_json("leaderboard", tmp_path / "copy")["attempts"][0]["id"] == "a0"


def test_a_moved_run_keeps_the_address_that_its_clients_have(tmp_path):
    write_task(tmp_path / "task")
    with started("serve", "task", "--run-dir", "here", "--sandbox", "process", cwd=tmp_path) as server:
        url = server.invite("ada")["url"]
    (tmp_path / "here").rename(tmp_path / "there")
    with started("resume", "there", cwd=tmp_path) as server:
        assert server.url == url


def on_a_read_only_disk(run, *command):
    require("bubblewrap")
    return ["bwrap", "--dev-bind", "/", "/", "--ro-bind", run, run, "--die-with-parent", *command]


def each_of(lines, run):
    """Run the commands in one process, and give each one's exit code and output."""
    script = """if True:
        import json, shlex, sys
        from click.testing import CliRunner
        from coral_mcp.cli import main
        results = [CliRunner().invoke(main, shlex.split(line), catch_exceptions=False) for line in sys.argv[1:]]
        print(json.dumps([[each.exit_code, each.output] for each in results]))
    """
    command = on_a_read_only_disk(run, COMMAND[0], "-c", script, *(line.replace("RUN", run.name) for line in lines))
    done = subprocess.run(command, cwd=run.parent, env=environment(), capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return dict(zip(lines, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize("state", ["killed", "killed, and copied without the index of its log", "stopped"])
def test_every_reading_command_works_on_a_read_only_disk(state, tmp_path):
    run = unpack("cases", tmp_path)
    if state == "stopped":
        invoke("status", run)
    elif state != "killed":
        (run / "run.db-shm").unlink()
    if os.geteuid() == 0:  # A disk from another machine has other users' files.
        subprocess.run(["chown", "-R", "4321", run], check=True)
    write_task(tmp_path / "task")
    expected = {
        "status RUN": "Tune LIMIT 500.0 -> 567.3",
        "leaderboard RUN --view recent": "a3",
        "show RUN a3": "grams > 760",
        "notes RUN n1": "still too small",
        "skills RUN fit": "Plot the errors first.",
        "logs RUN": "Tune LIMIT",
        "agents RUN": "tuner-1",
        "report RUN": "report.html",
        "export RUN -o best": "best",
        "export RUN a3 --as patch -o -": "+    return grams > 760",
        "export RUN --as skills -o skills": "skills",
        "serve task --knowledge-from RUN --target 1 --sandbox process": "Inherited 1 note and 1 skill",
    }
    for line, (code, output) in each_of(list(expected), run).items():
        assert (code, expected[line] in output) == (0, True), (line, output)


def test_a_command_that_writes_says_that_the_run_is_read_only(tmp_path):
    lines = ["resume RUN", "void RUN a1 --reason why", "say RUN hello", "invite RUN --name bob", "agents pause RUN ada"]
    for line, (code, output) in each_of([*lines, "agents add RUN tuner"], unpack("cases", tmp_path)).items():
        assert (code, "copy it to a writable folder" in output) == (1, True), (line, output)


def test_the_dashboard_serves_a_run_on_a_read_only_disk(tmp_path):
    run = unpack("cases", tmp_path)
    command = on_a_read_only_disk(run, *COMMAND, "dashboard", run)
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            address, token = server.stdout.readline().strip().split("#token=")
            headers = {"Authorization": f"Bearer {token}"}
            page = httpx2.get(f"{address}api/pages/attempts", headers=headers, trust_env=False, timeout=60)
            assert (page.status_code, "Tune LIMIT" in page.text) == (200, True), page.text
        finally:
            server.terminate()
