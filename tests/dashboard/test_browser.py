"""A live run in real Chromium. The agents are MCP clients that the tests drive."""

from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.abc import SocketAttribute

from coral_mcp import Run
from coral_mcp.agents.status import AgentStatus
from coral_mcp.agents.transcript import TranscriptEntry
from coral_mcp.concurrency import task_group
from tests.support.browser import chromium
from tests.support.live import live_run
from tests.support.runs import solution, write_files

expect = pytest.importorskip("playwright.async_api", reason="The playwright package is not installed.").expect
pytestmark = pytest.mark.anyio

ECHO = """
from coral_mcp.grader import Score

def grade(submission):
    score, words, picture = submission.call("solution:run")
    metrics = {"size": score, words[:60]: 1}
    return Score(score, feedback=words, metrics=metrics, private={"said": words}, picture=picture)
"""


@pytest.fixture(scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@asynccontextmanager
async def watching(browser, store, **options):
    async with await browser.new_context(**options) as context:
        page = await context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        await page.goto(Run(store).dashboard_url())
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


async def visit(page, address):
    await page.evaluate("address => { document.querySelector('main').remove(); location.hash = address }", address)
    await expect(page.locator("main")).to_be_visible()


async def test_the_operator_watches_an_attempt_arrive_reads_its_diff_and_steers(browser, tmp_path):
    async with live_run(tmp_path) as live, watching(browser, live.store) as page:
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
        AgentStatus(live.store, live.store.agents.get("ann"), 0).transcript.add(
            [TranscriptEntry("text", "Thinking aloud")]
        )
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
        assert live.store.attempts.best("toy").score == 3

        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator("#problem")).to_contain_text("The server has gone")
        assert await live.store.changes.until(lambda: live.store.settings.state == "stopped", "run")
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
            AgentStatus(live.store, live.store.agents.get("ann"), 0).transcript.add(
                [TranscriptEntry("tool_call", marked, tool=tags)]
            )
            live.store.notices.add("ann", "heartbeat", tags, marked)
            async with watching(browser, live.store, bypass_csp=True) as page:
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
