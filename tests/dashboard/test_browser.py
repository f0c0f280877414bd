"""A live run in real Chromium. The agents are MCP clients that the tests drive."""

import json
import re
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.abc import SocketAttribute

from coral_mcp import Run
from coral_mcp.agents.status import AgentStatus
from coral_mcp.agents.transcript import TranscriptEntry
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.store.scores import FinalGrade
from tests.support.browser import visible_text, visit
from tests.support.live import live_run
from tests.support.runs import solution, write_files
from tests.support.stored_runs import cli

expect = pytest.importorskip("playwright.async_api", reason="The playwright package is not installed.").expect
pytestmark = pytest.mark.anyio

ECHO = """
from coral_mcp.grader import Score

def grade(submission):
    score, words, picture = submission.call("solution:run")
    metrics = {"size": score, words[:60]: 1}
    return Score(score, feedback=words, metrics=metrics, private={"said": words}, picture=picture)
"""


@asynccontextmanager
async def watching(browser, run, **options):
    async with await browser.new_context(**options) as context:
        page = await context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        await page.goto(run.dashboard_url())
        await expect(page.locator("#progress-chart .point").first).to_be_visible()
        yield page
        assert errors == []


@asynccontextmanager
async def trap():
    """A server that nothing should call."""
    calls = []

    async def note(stream):
        calls.append(stream)
        await stream.aclose()

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, task_group() as tasks:
        tasks.start_soon(listener.serve, note)
        yield f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}", calls
        tasks.cancel_scope.cancel()


def add_to_transcript(live, entry):
    """Only a spawned agent has a transcript, so this writes one for the outside client `ann`."""
    AgentStatus(live.store, live.run.views.agent("ann"), 0).transcript.add([entry])


async def test_the_operator_watches_an_attempt_arrive_reads_its_diff_and_steers(browser, tmp_path):
    async with live_run(tmp_path) as live, watching(browser, live.run) as page:
        assert "token" not in page.url
        assert await page.context.cookies() == []
        await page.evaluate("window.sameDocument = true")
        ann = await live.join("ann")
        await ann.score(7, title="Seven is larger")
        await expect(page.locator("#progress-chart .scatterlayer .point")).to_have_count(2)
        await page.select_option("#scale", "gap")
        await expect(page.locator("#progress-chart")).to_contain_text("Distance from")
        await page.locator("#leaders").get_by_text("Seven is larger").click()
        await expect(page.locator(".diff .added")).to_have_text("+    return 7")
        await expect(page.locator(".diff .removed mark")).to_have_text("1")

        await page.locator("#summary .who").first.click()
        await page.get_by_label("Message").fill("Try eight")
        add_to_transcript(live, TranscriptEntry("text", "Thinking aloud"))
        await expect(page.locator("#transcript")).to_contain_text("Thinking aloud")
        await ann.score(3, title="Arrives while typing")
        await expect(page.locator("#best")).to_contain_text("Arrives while typing")
        await page.keyboard.type(" next")
        await page.get_by_role("button", name="Send").click()
        await expect(page.locator("#toast")).to_have_text("Sent to ann.")
        assert "Try eight next" in str((await ann.call("read_task")).content)

        await page.get_by_role("button", name="Pause").click()
        await expect(page.locator("#about .badge")).to_have_text("paused")
        await page.get_by_role("button", name="Resume").click()
        await expect(page.locator("#about .badge")).to_have_text("outside")

        await page.locator("#best").get_by_text("Seven is larger").click()
        await page.get_by_label("Reason").fill("A trick")
        await page.get_by_role("button", name="Void").click()
        await expect(page.locator("#summary .badge")).to_have_text(["void"])
        assert live.run.leaderboard()[0].score == 3

        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator("#problem")).to_contain_text("The server has gone")
        assert await in_thread(live.run.wait, 60)
        assert await page.evaluate("window.sameDocument")


async def test_hostile_markup_is_inert_on_every_page_even_without_the_content_policy(browser, tmp_path):
    seed = {"solution.py": solution((1, "", ""))}
    async with trap() as (url, calls):
        tags = f'<a href="{url}">evil</a>\'"><img src={url} onerror=window.ran=1>'
        marked = f"{tags}<script>window.ran=1</script>\n\n![x]({url}/i) [y](javascript:window.ran=1) **bold**"
        svg = (
            '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="top.ran=1">'
            f'<script>fetch("{url}")</script><image href="{url}/p"/><style>@import "{url}/s";</style></svg>'
        )
        name = "<img src=x onerror=window.ran=1>.py"
        settings = {"objectives": {"size": "minimize"}, "references": {tags: 9}}
        async with live_run(tmp_path, grade=ECHO, seed=seed, **settings) as live:
            ann = await live.join("ann")
            write_files(ann.workspace, {name: marked})
            best = (await ann.score((5, tags, svg), title=tags))["id"]
            await ann.call("write_note", title=tags, body=marked)
            files = [{"path": name, "content": marked}]
            await ann.call("publish_skill", name="trick", description="evil", instructions=marked, files=files)
            await ann.call("send_message", to="operator", body=marked)
            add_to_transcript(live, TranscriptEntry("tool_call", marked, tool=tags))
            live.store.notices.add("ann", "heartbeat", tags, marked)
            async with watching(browser, live.run, bypass_csp=True) as page:
                for address in (
                    *("lineage", "overview", "pareto", "attempts?q=evil", "knowledge?q=evil", "note?id=n1", "agents"),
                    *("agent?name=ann", f"skill?name=trick&file={name}", "analysis", f"attempt?id={best}&file={name}"),
                ):
                    await visit(page, f"#/{address}")
                    if address in ("overview", "lineage", "pareto"):
                        point = page.locator(".scatterlayer .trace:has(.point) .point").first
                        await expect(point).to_be_visible()
                        await point.hover(force=True)
                        await expect(page.locator(".hovertext")).to_contain_text("<a href=")
                    if address != "analysis":
                        await expect(page.locator("main")).to_contain_text(tags)
                    live_markup = "main :is(script, [onerror], img:not(.picture), svg a, a[href^=javascript])"
                    assert await page.locator(live_markup).count() == 0, address
                    assert await page.get_by_role("link", name="evil", exact=True).count() == 0, address
                assert await page.locator(".picture").evaluate("img => img.decode().then(() => img.naturalWidth)") == 9
                assert await page.evaluate("window.ran") is None
        assert calls == []


async def test_every_list_can_be_read_to_its_end_and_lineage_and_trust_agree_with_status(
    browser, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    async with live_run(tmp_path, grader={"trial": {}}) as live, await browser.new_context() as context:
        store, ann, bob = live.store, await live.join("ann"), await live.join("bob")
        await ann.score(2)
        await bob.call("checkout_attempt", attempt="a1")
        await bob.score(3, trial=True)
        await bob.score(4, trial=True, parent="a1")
        await bob.score(50, title="Too good", parent="a3")
        await bob.score(9)
        await in_thread(live.run.void, "a4", reason="Cheats")
        for name in (ann, bob):
            await name.call("publish_skill", name="anneal", description="Cools.", instructions=name.name)
            await ann.call("use_skill", name="anneal")
        with store.transaction():
            for index in range(60):
                note = store.notes.create("ann", f"Finding {index}", "学习率太高")
                store.notices.add_message("ann", "operator", f"Letter {index}.")
            store.notes.supersede([store.notes.get(1)], note)
        page = await context.new_page()
        await page.goto(Run(store).dashboard_url())
        await expect(page.locator("#improving")).to_contain_text(re.compile(r"\ds ago\s+The last record was a5"))
        await expect(page.locator("#trust.warn")).to_contain_text("caveat")

        await visit(page, "#/knowledge?q=学习")
        await expect(page.locator(".hit")).to_have_count(50)
        await expect(page.locator("#skills")).to_contain_text("ann (v1), bob (v2)")
        await page.locator("#finder").get_by_text("Next").click()
        await expect(page.locator(".hit")).to_have_count(10)
        await expect(page.locator(".hit").last).to_contain_text("superseded by n60")
        await visit(page, "#/skill?name=anneal")
        await expect(page.locator("dl dd")).to_have_text([re.compile(rf"by {n} .* by ann\s*$") for n in ("ann", "bob")])
        await visit(page, "#/attempts?q=a4")
        await expect(page.locator("td.title")).to_have_text(["Too good"])
        await visit(page, "#/agents")
        await page.locator("#inbox").get_by_text("Next").click()
        await expect(page.locator("#inbox")).to_contain_text("Letter 0.")
        await visit(page, "#/lineage")
        await expect(page.locator("#built-on td")).to_have_text(["bob", "ann", "1", "0"])
        await expect(page.locator("#path td:nth-child(2)")).to_have_text(["9", "void", "trial", "2", "1"])
        await expect(page.locator("#path td:nth-child(3)")).to_have_text(["+7", "", "", "+1", ""])

        store.db.execute("UPDATE agents SET spawned = 1, state = 'finished'")
        store.settings.gaps = store.settings.limit_gaps
        store.db.execute("UPDATE attempts SET gaps = '[]'")
        store.scores.save_final(FinalGrade(5, "scored", 8.5))
        await visit(page, "#/overview")
        await expect(page.locator("#trust.good .big")).to_have_text("Yes")
        store.scores.save_final(FinalGrade(5, "scored", 1.5))
        await expect(page.locator("#trust.bad .big")).to_have_text("Held-out score collapsed")
    collapse = "The best attempt, a5, scored 9 in the search, but 1.5 held out."
    found = json.loads(cli("status", "run", "--json").stdout)
    assert (len(found["messages"]), found["trust"]["collapse"]) == (60, collapse)
    assert found["analysis"]["transfers"] == [{"agent": "bob", "built_on": "ann", "attempts": 1, "records": 0}]
    said = cli("status", "run").stdout
    assert (collapse in said, "The latest 10 of 60 messages" in said) == (True, True)
    assert "Letter 0." in cli("status", "run", "--messages").stdout
    assert "--limit lists more" in cli("leaderboard", "run", "-n", 2).stderr
    cli("report", "run")
    report = visible_text((tmp_path / "report.html").read_text())
    assert f"Can it be trusted? Held-out score collapsed. {collapse}" in report
    assert "a4 void bob Too good a5 9 +7 bob" in report
