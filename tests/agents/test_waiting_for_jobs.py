"""What holds an agent between two turns, and what wakes it. The CLI is a stand-in, and its jobs are real."""

import json
import shlex

import pytest

from coral_mcp.agents.context import Assignments
from coral_mcp.run import control
from tests.support.bench import BUSY

pytestmark = pytest.mark.anyio

_TOOL_CALL = {"type": "assistant", "message": {"content": [{"type": "tool_use", "name": "Bash", "input": {}}]}}
ACTS = f"echo {shlex.quote(json.dumps(_TOOL_CALL))}"
UNTIL_RELEASED = "until [ -e released ]; do sleep 0.05; done"
SPIN = "python -c 'while True: pass'"


def command(line):
    """Run it as the real CLIs do: with Bash, in a session of its own."""
    return f"{ACTS}; setsid bash -c {shlex.quote(line)}"


def waits(bench):
    return bench.news.count("waiting: for its background job")


async def test_a_server_holds_an_agent_once_even_if_it_is_started_again(bench):
    bench.set_task(heartbeats={"check_in": {"every": 1}})
    bench.add(command("sleep 600 &"), ACTS, command("sleep 600 &"))
    await bench.supervise()
    assert (bench.agent.state, waits(bench)) == ("finished", 1)
    assert "Still running after 1s: `sleep 600`" in bench.launches[1]["prompt"]


async def test_a_job_that_keeps_computing_is_waited_for_again_after_check_in(bench):
    bench.set_task(heartbeats={"check_in": {"every": 1}})
    bench.add(command(f"{SPIN} &"), "true")
    await bench.supervise()
    assert (bench.agent.state, waits(bench)) == ("finished", 2)


async def test_the_operator_wakes_a_waiting_agent_and_it_can_wait_again(bench):
    bench.add(command(f"({UNTIL_RELEASED}; exit 7) &"), "true")
    async with bench.supervising():
        await bench.eventually(lambda: waits(bench) == 1)
        bench.store.notices.add("one", "heartbeat", "reflect", "This can wait.")
        control.say(bench.store, "one", "How is it going?")
        await bench.eventually(lambda: waits(bench) == 2)
        bench.release()
        await bench.until_all_done()
    prompts = [each["prompt"] for each in bench.launches]
    assert "How is it going?" in prompts[1]
    assert "exited with code 7" in prompts[2]


async def test_a_new_assignment_wakes_a_waiting_agent(bench):
    assigned = {}

    class Scripted(Assignments):
        def current(self, name):
            return assigned.get(name)

    bench.set_context(assignments=Scripted())
    bench.add(command("sleep 600 &"))
    async with bench.supervising():
        await bench.eventually(lambda: waits(bench))
        assigned["one"] = 1
        bench.store.changes.announce(["steps:one"])
        await bench.until_all_done()
    assert len(bench.launches) == 2


async def test_an_agent_that_waits_for_a_job_is_neither_stalled_nor_restarted(bench):
    bench.set_task(stall_after=0.5)
    bench.add(command("sleep 600 &"))
    async with bench.supervising():
        with bench.presence.calling("one"):  # So that a slow start is not a stall either.
            await bench.eventually(lambda: waits(bench))
        bench.add(then=BUSY, name="control")
        await bench.eventually(lambda: "silent" in bench.news)
        assert (len(bench.launches), bench.agent.state) == (1, "waiting")
    assert {each.agent for each in bench.store.events.after(0) if "silent" in each.text} == {"control"}


async def test_a_helper_of_the_cli_is_not_waited_for(bench):
    helper = "sleep 600 > /dev/null 2>&1 &"
    bench.add(f"setsid {helper}", f"{command('true')}; {helper}")
    await bench.supervise()
    assert (bench.agent.state, waits(bench)) == ("finished", 0)


async def test_a_job_keeps_the_egress_proxy_between_turns_but_not_the_server(bench):
    ask = "import os, socket, sys; c = socket.create_connection(('127.0.0.1', int(os.environ[sys.argv[1]].split(':')[2]"
    ask += ".split('/')[0]))); c.sendall(b'CONNECT a.invalid:443 HTTP/1.1\\r\\nhost: a\\r\\n\\r\\n'); print(c.recv(12))"
    job = f"{UNTIL_RELEASED}; for to in HTTPS_PROXY CORAL_URL; do python ask.py $to > $to; done"
    workspace = bench.add(command(f"({job}) &"))
    (workspace / "ask.py").write_text(ask)
    async with bench.supervising():
        await bench.eventually(lambda: waits(bench))
        bench.release()
        await bench.until_all_done()
    assert "HTTP/1.1 403" in (workspace / "HTTPS_PROXY").read_text()
    assert "HTTP" not in (workspace / "CORAL_URL").read_text()


async def test_a_command_keeps_its_input_streams_and_exit_code(bench):
    plain = command(
        'echo "$CORAL_JOB_LOG" > log; read line; echo "out $line"; yes | head -c 300000; echo err >&2; exit 9'
    )
    workspace = bench.add(f"{plain} < in > out 2> err; echo $? > code; exit 3")
    (workspace / "in").write_text("a b\n")
    await bench.supervise()
    left = {name: (workspace / name).read_text() for name in ("log", "out", "err", "code")}
    assert "coral-jobs" in left["log"]
    assert (left["out"], left["err"], left["code"]) == ("out a b\n" + "y\n" * 150_000, "err\n", "9\n")


async def test_pausing_the_run_ends_the_wait(bench):
    bench.add(command("sleep 600 &"), BUSY)
    async with bench.supervising():
        await bench.eventually(lambda: waits(bench))
        bench.store.settings.set_state("paused")
        await bench.until(reason="the run is paused")
