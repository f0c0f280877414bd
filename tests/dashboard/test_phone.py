"""Every page and the report on a phone, and the pages of a stream whose rounds were really played."""

import re
from contextlib import asynccontextmanager

import anyio
import pytest

from coral_mcp import Run
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.server.http import serve_dashboard
from coral_mcp.store.store import Store
from tests.dashboard.test_browser import visit
from tests.support.browser import chromium
from tests.support.live import live_run
from tests.support.pool import pool_run, write_stream
from tests.support.runs import coral, coral_json, solution

expect = pytest.importorskip("playwright.async_api", reason="The playwright package is not installed.").expect
pytestmark = pytest.mark.anyio

WIDTH = 360
# A matrix may scroll sideways, as code does.
OFF_SCREEN = f"""() => [...document.querySelectorAll("html, a, button, input, select, textarea, td")]
  .filter((each) => each.checkVisibility() && !each.closest(".map, .member, .long"))
  .filter((each) => each.getBoundingClientRect().left + (each.scrollWidth || each.offsetWidth) > {WIDTH + 1})
  .map((each) => each.outerHTML.slice(0, 100))"""
SCORES = (1.9709143112345678, 2.1234567891234567, 2.6359830841234567, 2.6359830849876543)


@pytest.fixture(scope="module")
async def page():
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": WIDTH, "height": 740})
        page.on("dialog", lambda dialog: dialog.accept())
        yield page


@pytest.fixture(scope="module")
async def stream(tmp_path_factory):
    """r1 is a debate that never agrees, in which the leader picks the right answer. A dream follows it."""

    def script(asked):
        if asked.phase == "decide":
            return {"choice": re.findall(r"Draft ([A-C])", asked.prompt.split("4242")[0])[-1]}
        answer = {"answer": {"a": "1", "b": "4242", "c": "3"}[asked.agent]}
        return {"solve": answer, "rebut": answer}.get(asked.phase, {})

    folder, rules = tmp_path_factory.mktemp("stream"), {"structure": "debate", "debate_rounds": 2}
    async with pool_run(folder, script=script, rules=rules, task=write_stream(folder, 2)) as pool:
        await pool.play_to_the_end()
    with Store(pool.live.store.folder) as store:
        yield store


@asynccontextmanager
async def browsing(page, store):
    """A stopped run's dashboard."""
    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        async with task_group() as tasks:
            tasks.start_soon(serve_dashboard, Run(store), 0, send.send_nowait)
            await page.goto(Run(store).dashboard_url(await receive.receive()))
            await expect(page.locator("main")).to_be_visible()
            yield
            await page.goto("about:blank")
            tasks.cancel_scope.cancel()


async def expect_usable(page, name):
    await expect(page.locator(":is(.chart[data-chart], .plot):not(.js-plotly-plot)")).to_have_count(0)
    assert await page.evaluate(OFF_SCREEN) == [], name
    assert re.findall(r"\d\.\d{11,}", await page.locator("main").inner_text()) == [], name


async def expect_usable_report(page, store, folder):
    await in_thread(coral, "report", store.folder.path, "--output", folder / "report.html", cwd=folder)
    await page.goto((folder / "report.html").as_uri())
    await expect_usable(page, "report")


async def test_a_run_fits_a_phone_with_short_scores_that_tell_records_apart(page, tmp_path):
    grade = "from coral_mcp.grader import Score\n\ndef grade(submission):\n"
    grade += "    score = submission.call('solution:run')\n    return Score(score, metrics={'size': score / 7})\n"
    async with live_run(tmp_path, grade=grade, objectives={"size": "minimize"}) as live:
        ann = await live.join("ann-with-a-long-name")
        for score in SCORES:
            await ann.score(
                f"float.fromhex({score.hex()!r})",
                title="Anneal the centres, then polish the radii with a linear program",
            )
        await ann.call("write_note", title="Annealing beats restarts on every seed", body="Try it.")
        await ann.call("publish_skill", name="polish-radii", description="Solves for the radii", instructions="Run it.")
        await page.goto(live.run.dashboard_url())
        shown = ["2.635983085", "2.635983084", "2.12346", "1.97091", "1"]
        await expect(page.locator("#leaders td.number")).to_have_text(shown)
        for address in (
            *("lineage", "overview", "attempts", "attempt?id=a2", "pareto", "knowledge", "note?id=n1", "agents"),
            *("skill?name=polish-radii", f"agent?name={ann.name}", "analysis"),
        ):
            await visit(page, f"#/{address}")
            await expect_usable(page, address)
        await expect_usable_report(page, live.store, tmp_path)


async def test_a_stream_fits_a_phone(page, stream, tmp_path):
    async with browsing(page, stream):
        for address in (
            *("coevolution", "overview", "meetings", "meeting?id=r1", "meeting?id=d2", "attempts?view=answers"),
            *("attempts", "attempts?task=q0", "lineage?task=q0", "agents", "agent?name=a", "analysis"),
        ):
            await visit(page, f"#/{address}")
            await expect_usable(page, address)
    await expect_usable_report(page, stream, tmp_path)


async def test_debate_rounds_and_votes_are_labelled(page, stream):
    async with browsing(page, stream):
        await visit(page, "#/meeting?id=r1")
        titles = ["Solve alone", "Debate, round 1", "Debate, round 2", "The leader decides"]
        await expect(page.locator("main h2")).to_contain_text(titles)
        await expect(page.get_by_text("Voted for draft")).to_contain_text("by b")
        await visit(page, "#/meeting?id=d2")
        await expect(page.get_by_text("Kept strategy 1: strategy of")).to_have_count(3)


async def test_a_search_on_a_stream_keeps_the_problem(page, stream):
    async with browsing(page, stream):
        await visit(page, "#/attempts?task=q1")
        await page.get_by_label("Search").fill("debate")
        await page.keyboard.press("Enter")
        await expect(page.locator("main tr td:nth-child(2)")).to_have_text(["q1"])
        await expect(page.locator("h1")).to_have_text("Attempts at q1")


async def test_after_a_void_every_page_of_a_stream_agrees_with_status(page, stream, tmp_path):
    answer = f"a{stream.meetings.get(1).attempt}"
    async with browsing(page, stream):
        await visit(page, f"#/attempt?id={answer}")
        await page.get_by_role("button", name="Void").click()
        await expect(page.locator("#summary .badge")).to_have_text(["void"])
        found = await in_thread(coral_json, "status", stream.folder.path, cwd=tmp_path)
        assert found["competence"]["stream"]["reward"] == 0.5
        await visit(page, "#/overview")
        await expect(page.locator("#cards .big").first).to_have_text("0.500")
        for address in ("coevolution", "meetings", "meeting?id=r1"):
            await visit(page, f"#/{address}")
            await expect(page.locator("main")).to_contain_text(f"{answer} void is worth 0.00")


async def test_after_a_void_of_a_teams_record_every_page_agrees_with_status(page, tmp_path):
    draft = {"files": [{"path": "solution.py", "content": solution(8)}]}
    rules = {"round_every": 2, "structure": "generator-critic", "dreams": False, "lifecycle": False}
    async with pool_run(tmp_path, script=lambda asked: draft, rules=rules) as pool:
        for score in (4, 5):
            await pool.members["a"].score(score)
        await pool.until(pool.open_meeting)
        await pool.play(lambda: pool.meeting(1).ended)
        assert pool.live.store.attempts.get(3).score == 8
        await page.goto(pool.live.run.dashboard_url())
        await expect(page.locator("#cards .big").first).to_have_text("8")
        await visit(page, "#/attempt?id=a3")
        await page.get_by_role("button", name="Void").click()
        await expect(page.locator("#summary .badge")).to_have_text(["void"])
        found = await in_thread(coral_json, "status", pool.live.store.folder.path, cwd=tmp_path)
        assert (found["best"]["id"], found["best"]["score"]) == ("a2", 5)
        await visit(page, "#/overview")
        await expect(page.locator("#cards .big").first).to_have_text("5")
        await expect(page.locator("#leaders a.id", has_text="a3")).to_have_count(0)
        reward = found["competence"]["rounds"]["structures"]["generator-critic"]["reward"]
        for address in ("meetings", "meeting?id=r1", "coevolution"):
            await visit(page, f"#/{address}")
            await expect(page.locator("main")).to_contain_text(f"a3 void had earned {reward:.2f}")
        mean = found["competence"]["rewards"][-1]["mean"]
        await expect(page.locator("main")).to_contain_text(f"{mean:.3f} on average")
