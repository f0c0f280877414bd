"""A candidate gets no free processor time between the grader's requests."""

import pytest

from tests.support.live import live_run
from tests.support.runs import write_files

pytestmark = pytest.mark.anyio

GRADER = """
import time
from coral_mcp.grader import Score

def grade(submission):
    if not (how := submission.read("how").strip()):
        return 0
    if how == "server":
        submission.run(["sh", "-c", "python server.py >/dev/null 2>&1 &"])
        for _ in range(100):
            time.sleep(0.2)
            if submission.run(["test", "-p", "questions"]).exit_code == 0:
                break
        return float(submission.run(["sh", "-c", "echo 21 >questions; cat answers"]).stdout)
    if how == "command":
        submission.run(["sh", "-c", "setsid python -c 'import solution; solution.work()' >/dev/null 2>&1 &"])
    else:
        submission.call("solution:" + how)
    time.sleep(0.6)
    began = time.perf_counter()
    worked = submission.call("solution:worked")
    return Score(1, metrics={"worked": worked, "counted": time.perf_counter() - began})
"""

SOLUTION = """
import ctypes, os, signal, struct, threading, time

def work():
    "Notes the processor time that it got in the first half second."
    with open("progress", "ab", 0) as log:
        began, used = time.monotonic(), time.thread_time()
        while time.monotonic() - began < 0.5:
            log.write(b"%.4f\\n" % (time.thread_time() - used))
            sum(range(20_000))

def thread():
    threading.Thread(target=later_if_in_time, args=[time.monotonic()], daemon=True).start()

def later_if_in_time(asked):
    time.sleep(0.1)
    if time.monotonic() - asked < 0.55:
        work()

def detached():
    asked = time.monotonic()
    if not os.fork():
        os.setsid()
        if not os.fork():
            later_if_in_time(asked)
        os._exit(0)

def woken_by_a_timer():
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    event = struct.pack("Pii", 0, signal.SIGCONT, 0).ljust(64, b"\\0")
    assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, struct.pack("4l", 0, 30_000_000, 0, 30_000_000), None) == 0
    thread()

def worked():
    return float(([0] + open("progress").read().split())[-1]) if os.path.exists("progress") else 0
"""

SERVER = """
import os, time
time.sleep(0.2)
os.mkfifo("answers")
os.mkfifo("questions")
answer = 2 * int(open("questions").read())
open("answers", "w").write(str(answer))
"""


@pytest.mark.full("docker")
async def test_work_between_requests_is_prevented_or_counted_and_a_server_keeps_working(tmp_path, backend_name):
    seed = {"how": "", "solution.py": SOLUTION, "server.py": SERVER}
    async with live_run(tmp_path, sandbox=backend_name, grade=GRADER, seed=seed) as live:
        ann = await live.join("ann")

        async def graded(how):
            write_files(ann.workspace, {"how": how})
            result = await ann.submit()
            assert result["score"] is not None, result
            return result

        for how in ("thread", "detached"):
            assert (await graded(how))["metrics"]["worked"] < 0.05, how
        for how in ("command", "woken_by_a_timer"):
            metrics = (await graded(how))["metrics"]
            assert metrics["counted"] >= 0.8 * metrics["worked"], how
        assert (await graded("server"))["score"] == 42
