"""The dashboard over HTTP."""

import json
import sqlite3
from contextlib import closing

import pytest

from coral_mcp.concurrency import in_thread
from tests.support.browser import operator_client
from tests.support.live import live_run
from tests.support.runs import started
from tests.support.stored_runs import cli

pytestmark = pytest.mark.anyio


async def test_only_the_operator_gets_in_and_only_from_the_dashboard_itself(tmp_path):
    async with live_run(tmp_path) as live, operator_client(live.run.dashboard_url()) as client:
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
        assert not await in_thread(live.run.wait, 0.2)
        shell = await client.get("", headers={"Authorization": ""})
        assert "toy" not in shell.text
        assert "frame-ancestors 'none'" in shell.headers["content-security-policy"]
        assert "unsafe" not in shell.headers["content-security-policy"]
        for name in ("overview", "agents", "agent?name=ann"):
            shown = (await client.get(f"api/pages/{name}")).raise_for_status().text
            assert ann.token not in shown


async def test_an_internal_error_or_bad_input_in_the_dashboard_leaves_the_run_going(tmp_path):
    async with live_run(tmp_path) as live, operator_client(live.run.dashboard_url()) as client:
        ann = await live.join("ann")
        for path in ("nothing", "attempt?id=a99", "attempt?id=" + "9" * 30, "note", "skill", "agent?name=../x"):
            assert (await client.get(f"api/pages/{path}")).status_code == 400, path
        for action in ("nothing", "say", "pause", "resume", "add", "void"):
            assert (await client.post(f"api/actions/{action}")).status_code == 400, action
        await ann.call("publish_skill", name="lost", description="Its files go missing.", instructions="None.")
        with closing(sqlite3.connect(live.run.path / "run.db", isolation_level=None)) as database:
            database.execute("UPDATE skills SET tree = ?", ["1" * 40])
        assert (await client.get("api/pages/skill?name=lost")).status_code == 500
        assert "Traceback" in (live.run.path / "server.log").read_text()
        assert (await ann.score(2))["score"] == 2
        async with client.stream("GET", "api/changes", params={"page": "skill?name=lost"}) as stream:
            await client.post("api/actions/stop")
            assert '"skill?name=lost": null' in (await stream.aread()).decode()
        assert "failed on 'skill?name=lost'" in (live.run.path / "server.log").read_text()


async def test_a_stop_ends_an_open_event_stream_with_the_final_pages(tmp_path):
    async with live_run(tmp_path) as live, operator_client(live.run.dashboard_url()) as client:
        async with client.stream("GET", "api/changes") as stream:
            await client.post("api/actions/stop")
            first, *_, last = (await stream.aread()).decode().strip().split("\n\n")
        assert first.startswith("data: changed")
        assert 'data-state="stopped"' in json.loads(last.removeprefix("data: final "))["overview"]
        assert await in_thread(live.run.wait, 60)


async def test_a_note_keeps_its_markdown_and_loses_what_could_run_or_load(tmp_path):
    body = "**b** <i>x</i> ![p](http://127.0.0.1/p) [j](javascript:1) [d](data:,1) [t](#token=1)"
    async with live_run(tmp_path) as live, operator_client(live.run.dashboard_url()) as client:
        await (await live.join("ann")).call("write_note", title="Links", body=body)
        shown = (await client.get("api/pages/note?id=n1")).text.partition('class="prose"')[2]
    assert "<strong>b</strong> &lt;i&gt;" in shown
    assert "<img" not in shown
    assert shown.count("href=") == shown.count('href="http://127.0.0.1/p" rel="noopener noreferrer"') == 1


async def test_the_command_links_to_a_live_run_and_serves_a_stopped_one(tmp_path):
    async with live_run(tmp_path, grader={"final": {}}) as live:
        await (await live.join("ann")).score(4, title="Four")
        await in_thread(live.run.final)
        assert cli("dashboard", live.run.path).stdout.strip() == live.run.dashboard_url()
    with started("dashboard", live.run.path, cwd=tmp_path) as server:
        await in_thread(server.wait_for, "until Ctrl-C")
        async with operator_client(server.output.split()[0]) as client:
            overview = (await client.get("api/pages/overview")).text
            assert all(words in overview for words in ("Four", "stopped", "Held out: <strong>4"))
            added = await client.post("api/actions/add", data={"agents": "tuner"})
            assert added.text.startswith("Added tuner")
    assert server.process.returncode == 0
