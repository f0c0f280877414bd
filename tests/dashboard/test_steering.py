"""The dashboard's forms and links, in real Chromium on a live run."""

from datetime import datetime, timedelta, timezone

import anyio
import pytest

from tests.dashboard.test_browser import watching
from tests.support.browser import visit
from tests.support.live import live_run
from tests.support.stored_runs import cli

expect = pytest.importorskip("playwright.async_api", reason="The playwright package is not installed.").expect
pytestmark = pytest.mark.anyio

ZONE = "Asia/Kathmandu"
FRAGILE = """
from coral_mcp.grader import GraderError

def grade(submission):
    if (score := submission.call("solution:run")) < 0:
        raise GraderError("The grader broke.")
    return score
"""


@pytest.fixture(scope="module")
async def live(tmp_path_factory):
    async with live_run(tmp_path_factory.mktemp("steering"), grade=FRAGILE, budget={"max_time": 3000}) as live:
        yield live


@pytest.fixture(scope="module")
async def page(browser, live):
    async with watching(browser, live.run, timezone_id=ZONE) as page:
        yield page


async def test_the_clocks_tick_while_nothing_happens(page):
    await visit(page, "#/overview?still")
    for words in ("of running time", "left"):
        clock = page.locator("#cards").get_by_text(words)
        await expect(clock).not_to_have_text(await clock.inner_text())


async def test_times_are_in_the_zone_of_the_browser(page, live):
    await visit(page, "#/attempt?id=a0")
    there = datetime.fromtimestamp(live.run.attempt("a0").submitted, timezone(timedelta(hours=5, minutes=45)))
    await expect(page.locator("#summary")).to_contain_text(f"{there:%H:%M:%S}")


async def test_a_cut_token_leaves_the_good_one_and_the_bare_address_says_how_to_get_in(page, live):
    for cut in (live.run.dashboard_url()[:-9], live.run.dashboard_url().split("=")[0] + "="):
        await page.goto("about:blank")
        await page.goto(cut)
        await expect(page.locator("#cards")).to_be_visible()
    assert (await page.goto(live.url.removesuffix("mcp"))).status == 200
    await expect(page.locator("main")).to_contain_text("coral-mcp dashboard")
    await page.get_by_role("link", name="go to the dashboard").click()
    await expect(page.locator("#cards")).to_be_visible()


async def test_a_double_click_on_pause_pauses(page, live):
    await live.join("dot")
    await visit(page, "#/agent?name=dot")
    await page.locator("#about tr button").hover()
    await page.mouse.down()
    await page.mouse.up()
    await expect(page.locator("#about tr button")).to_have_text("Resume")
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await expect(page.get_by_role("button", name="Resume")).to_be_enabled()
    await page.get_by_label("Message").fill("Actions are done in order, so a resume would come before this")
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator("#toast")).to_have_text("Sent to dot.")
    assert live.run.views.agent("dot").state == "paused"


async def test_a_form_stays_locked_during_a_send_and_keeps_what_is_typed_meanwhile(page, live):
    eve, release = await live.join("eve"), anyio.Event()

    async def delay(route):
        await release.wait()
        await route.continue_()

    await visit(page, "#/agent?name=eve")
    await page.route("**/actions/say", delay, times=1)
    await page.get_by_label("Message").fill("First")
    await page.get_by_role("button", name="Send").click()
    await page.get_by_label("Message").press_sequentially("Second")
    await eve.score(1.5, title="Updates the page")
    await expect(page.locator("#best")).to_contain_text("Updates the page")
    await page.locator("#say").evaluate("form => form.requestSubmit()")
    release.set()
    await expect(page.locator("#toast")).to_have_text("Sent to eve.")
    await expect(page.get_by_label("Message")).to_have_value("Second")
    notices = (await eve.data("read_leaderboard"))["notices"]
    assert ["First" in each["text"] for each in notices if each["kind"] == "message"] == [True]


async def test_a_message_to_a_removed_agent_is_refused_and_kept(page, live):
    await live.join("gone")
    await visit(page, "#/agents")
    await page.get_by_label("To", exact=True).select_option("gone")
    await page.get_by_label("Message").fill("Hello")
    live.run.remove_agents("gone")
    await expect(page.locator("#agents")).to_contain_text("removed")
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator("#toast.failed")).to_contain_text("gone was removed")
    await expect(page.get_by_label("Message")).to_have_value("Hello")
    assert "gone was removed" in cli("say", live.run.path, "gone", "Hello", code=1).stderr


async def test_a_void_names_the_descendants_and_offers_to_void_them(page, live):
    ann = await live.join("ann")
    trick, child, grandchild = [(await ann.score(score))["id"] for score in (7, 8, 9)]
    await visit(page, f"#/attempt?id={trick}")
    await expect(page.locator("#strike .id")).to_have_text([child, grandchild])
    await page.get_by_role("button", name="Void").click()
    await expect(page.locator("#toast")).to_contain_text(f"still ranked: {child}, {grandchild}")
    await page.get_by_role("button", name="Void 2 descendants").click()
    await expect(page.locator("#toast")).to_have_text(f"Struck out: {child}, {grandchild}.")
    await expect(page.locator("#strike")).to_have_count(0)


async def test_analysis_links_to_attempts_and_notes(page, live):
    bob = await live.join("bob")
    best = (await bob.score(20, title="Twenty"))["id"]
    await bob.call("write_note", title="Go large", body="Larger is better.")
    await (await live.join("reader")).call("read_note", note="n1")
    await visit(page, "#/analysis")
    await page.get_by_role("link", name=best, exact=True).first.click()
    await expect(page.locator("h1")).to_contain_text("Twenty")
    await page.go_back()
    await page.get_by_role("link", name="Go large").click()
    await expect(page.locator("main")).to_contain_text("Larger is better.")


async def test_a_paused_run_links_to_the_cause(page, live):
    cat = await live.join("cat")
    for _ in range(5):
        await cat.score(-1)
    await page.locator("#paused .id").click()
    await expect(page.locator("#summary details[open]")).to_contain_text("The grader broke.")
    await page.get_by_role("button", name="Resume the run").click()
    await expect(page.locator("#paused")).to_have_count(0)
