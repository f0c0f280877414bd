"""Every page and the report on a phone, and the pages of a stream whose rounds were really played."""

import json
import re
from types import SimpleNamespace

import pytest

from coral_mcp.concurrency import in_thread
from tests.support.browser import visit
from tests.support.live import live_run
from tests.support.pool import pool_run, write_stream
from tests.support.runs import solution, started
from tests.support.stored_runs import cli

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
async def page(browser):
    page = await browser.new_page(viewport={"width": WIDTH, "height": 740})
    page.on("dialog", lambda dialog: dialog.accept())
    return page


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
    with started("dashboard", pool.live.run.path, cwd=folder) as server:
        await in_thread(server.wait_for, "until Ctrl-C")
        yield SimpleNamespace(path=pool.live.run.path, link=server.output.split()[0])


@pytest.fixture
async def on_stream(page, stream):
    """Shows the stopped stream's dashboard, unless it is already open."""
    if not page.url.startswith(stream.link.partition("#")[0]):
        await page.goto(stream.link)
        await expect(page.locator("main")).to_be_visible()


def status(run_dir):
    return json.loads(cli("status", run_dir, "--json").stdout)


async def expect_usable(page, name):
    await expect(page.locator(":is(.chart[data-chart], .plot):not(.js-plotly-plot)")).to_have_count(0)
    assert await page.evaluate(OFF_SCREEN) == [], name
    assert re.findall(r"\d\.\d{11,}", await page.locator("main").inner_text()) == [], name


async def expect_usable_report(browser, run_dir, folder):
    """It must also load nothing but itself."""
    cli("report", run_dir, "--output", report := folder / "report.html")
    async with await browser.new_page(viewport={"width": WIDTH, "height": 740}) as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        await page.goto(report.as_uri())
        await expect_usable(page, "report")
    assert requested == [report.as_uri()]


async def test_a_run_fits_a_phone_with_short_scores_that_tell_records_apart(browser, page, tmp_path):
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
        await expect_usable_report(browser, live.run.path, tmp_path)


@pytest.mark.full
async def test_a_stream_fits_a_phone(browser, page, on_stream, stream, tmp_path):
    for address in (
        *("coevolution", "overview", "meetings", "meeting?id=r1", "meeting?id=d2", "attempts?view=answers"),
        *("attempts", "attempts?task=q0", "lineage?task=q0", "agents", "agent?name=a", "analysis"),
    ):
        await visit(page, f"#/{address}")
        await expect_usable(page, address)
    await expect_usable_report(browser, stream.path, tmp_path)


async def test_debate_rounds_and_votes_are_labelled(page, on_stream):
    await visit(page, "#/meeting?id=r1")
    titles = ["Solve alone", "Debate, round 1", "Debate, round 2", "The leader decides"]
    await expect(page.locator("main h2")).to_contain_text(titles)
    await expect(page.get_by_text("Voted for draft")).to_contain_text("by b")
    await visit(page, "#/meeting?id=d2")
    await expect(page.get_by_text("Kept strategy 1: strategy of")).to_have_count(3)


@pytest.mark.full
async def test_a_search_on_a_stream_keeps_the_problem(page, on_stream):
    await visit(page, "#/attempts?task=q1")
    await page.get_by_label("Search").fill("debate")
    await page.keyboard.press("Enter")
    await expect(page.locator("main tr td:nth-child(2)")).to_have_text(["q1"])
    await expect(page.locator("h1")).to_have_text("Attempts at q1")


@pytest.mark.full
async def test_after_a_void_every_page_of_a_stream_agrees_with_status(page, on_stream, stream):
    answer = json.loads(cli("leaderboard", stream.path, "--json").stdout)["attempts"][0]["id"]
    await visit(page, f"#/attempt?id={answer}")
    await page.get_by_role("button", name="Void").click()
    await expect(page.locator("#summary .badge")).to_have_text(["void"])
    found = status(stream.path)
    assert found["competence"]["stream"]["reward"] == 0.5
    await visit(page, "#/overview")
    await expect(page.locator("#cards .big").first).to_have_text("0.500")
    for address in ("coevolution", "meetings", "meeting?id=r1"):
        await visit(page, f"#/{address}")
        await expect(page.locator("main")).to_contain_text(f"{answer} void is worth 0.00")


@pytest.mark.full
async def test_after_a_void_of_a_teams_record_every_page_agrees_with_status(page, tmp_path):
    draft = {"files": [{"path": "solution.py", "content": solution(8)}]}
    rules = {"round_every": 2, "structure": "generator-critic", "dreams": False, "lifecycle": False}
    async with pool_run(tmp_path, script=lambda asked: draft, rules=rules) as pool:
        for score in (4, 5):
            await pool.members["a"].score(score)
        await pool.until(pool.open_meeting)
        await pool.play(lambda: pool.meeting(1).ended)
        assert pool.live.run.attempt("a3").score == 8
        await page.goto(pool.live.run.dashboard_url())
        await expect(page.locator("#cards .big").first).to_have_text("8")
        await visit(page, "#/attempt?id=a3")
        await page.get_by_role("button", name="Void").click()
        await expect(page.locator("#summary .badge")).to_have_text(["void"])
        found = status(pool.live.run.path)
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
