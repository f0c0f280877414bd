import signal
import subprocess
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest

from coral_mcp.analysis.views import Views
from coral_mcp.concurrency import in_thread
from coral_mcp.server import http
from coral_mcp.store.scores import FinalGrade
from coral_mcp.store.store import Store
from tests.support.live import live_run
from tests.support.runs import COMMAND, coral, environment

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def operator(address):
    base, token = address.split("#token=")
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(base_url=base, headers=headers, trust_env=False, verify=False, timeout=60) as client:
        yield client


async def test_only_the_operator_gets_in_and_only_from_the_dashboard_itself(tmp_path):
    async with live_run(tmp_path) as live, operator(live.run.dashboard_url()) as client:
        ann = await live.join("ann")
        strangers = [
            ({"Authorization": f"Bearer {ann.token}"}, 401),
            ({"Authorization": ""}, 401),
            ({"Authorization": "Bearer é".encode()}, 401),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Host": "rebound.invalid"}, 403),
        ]
        for headers, refusal in strangers:
            for method, path in (("GET", "api/pages/overview"), ("GET", "api/changes"), ("POST", "api/actions/stop")):
                assert (await client.request(method, path, headers=headers)).status_code == refusal
        assert (await client.get("api/actions/stop")).is_client_error
        assert not live.store.settings.stop_requested
        shell = await client.get("", headers={"Authorization": ""})
        assert "toy" not in shell.text
        assert "frame-ancestors 'none'" in shell.headers["content-security-policy"]
        assert "unsafe" not in shell.headers["content-security-policy"]
        for name in ("overview", "agents", "agent?name=ann"):
            shown = (await client.get(f"api/pages/{name}")).raise_for_status().text
            assert ann.token not in shown


async def test_a_fault_or_bad_input_in_the_dashboard_leaves_the_run_going(tmp_path, monkeypatch):
    async with live_run(tmp_path) as live, operator(live.run.dashboard_url()) as client:
        ann = await live.join("ann")
        for path in ("nothing", "attempt?id=a99", "attempt?id=" + "9" * 30, "note", "skill", "agent?name=../x"):
            assert (await client.get(f"api/pages/{path}")).status_code == 400, path
        for action in ("nothing", "say", "pause", "resume", "add", "void"):
            assert (await client.post(f"api/actions/{action}")).status_code == 400, action
        monkeypatch.setattr(Views, "progress", lambda store, task: 1 / 0)
        assert (await client.get("api/pages/overview")).status_code == 500
        assert "ZeroDivisionError" in live.store.folder.server_log.read_text()
        assert (await ann.score(2))["score"] == 2


async def test_an_open_event_stream_does_not_hold_up_a_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(http, "LAST_REPLIES_SECONDS", 3600)
    async with live_run(tmp_path) as live, operator(live.run.dashboard_url()) as client:
        async with client.stream("GET", "api/changes") as stream:
            await client.post("api/actions/stop")
            assert (await stream.aread()).startswith(b"data: changed")
        with anyio.fail_after(60):
            await live.store.changes.until(lambda: live.store.settings.state == "stopped", "run")


async def test_the_command_links_to_a_live_run_and_serves_a_stopped_one(tmp_path):
    async with live_run(tmp_path) as live:
        best = await (await live.join("ann")).score(4, title="Four")
        printed = await in_thread(coral, "dashboard", tmp_path / "run", cwd=tmp_path)
        assert printed.stdout.strip() == live.run.dashboard_url()
    with Store(live.store.folder) as store:
        store.scores.ask_for_finals([number := store.attempts.named(best["id"]).number])
        store.scores.save_final(FinalGrade(number, "scored", 3.25))
    command = [*COMMAND, "dashboard", str(tmp_path / "run")]
    with await in_thread(subprocess.Popen, command, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            async with operator(server.stdout.readline().strip()) as client:
                overview = (await client.get("api/pages/overview")).text
                assert all(words in overview for words in ("Four", "stopped", "Held out: <strong>3.25"))
                added = await client.post("api/actions/add", data={"agents": "tuner"})
                assert added.text.startswith("Added tuner")
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
