"""The figures and lists that the dashboard, the commands and the report share."""

import html
import re

import anyio
import pytest

from coral_mcp import Run
from coral_mcp.analysis.trust import trust
from coral_mcp.run import corrections
from coral_mcp.store.scores import FinalGrade
from tests.support.browser import chromium
from tests.support.live import live_run
from tests.support.runs import GRADER, coral, coral_json, solution, write_task
from tests.support.stored_runs import add, run_of

pytestmark = pytest.mark.anyio


def plain(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup.partition("</main>")[0])).split())


async def test_every_list_can_be_read_to_its_end_and_lineage_and_trust_agree_with_status(tmp_path):
    async with live_run(tmp_path, grader={"trial": {}}) as live, chromium() as browser:
        from playwright.async_api import expect

        store, ann, bob = live.store, await live.join("ann"), await live.join("bob")
        await ann.score(2)
        await bob.call("checkout_attempt", attempt="a1")
        await bob.score(3, trial=True)
        await bob.score(4, trial=True, parent="a1")
        await bob.score(50, title="Too good", parent="a3")
        await bob.score(9)
        await anyio.to_thread.run_sync(corrections.void, store, ["a4"], "Cheats")
        for name in (ann, bob):
            await name.call("publish_skill", name="anneal", description="Cools.", instructions=name.name)
            await ann.call("use_skill", name="anneal")
        with store.transaction():
            for index in range(60):
                note = store.notes.create("ann", f"Finding {index}", "学习率太高")
                store.notices.add_message("ann", "operator", f"Letter {index}.")
            store.notes.supersede([store.notes.get(1)], note)
        page = await browser.new_page()
        await page.goto(Run(store).dashboard_url())
        await expect(page.locator("#improving")).to_contain_text(re.compile(r"\ds ago\s+The last record was a5"))
        await expect(page.locator("#trust.warn")).to_contain_text("caveat")

        async def visit(address):
            await page.evaluate("address => location.hash = address", address)

        await visit("#/knowledge?q=学习")
        await expect(page.locator(".hit")).to_have_count(50)
        await expect(page.locator("#skills")).to_contain_text("ann (v1), bob (v2)")
        await page.locator("#finder").get_by_text("Next").click()
        await expect(page.locator(".hit")).to_have_count(10)
        await expect(page.locator(".hit").last).to_contain_text("superseded by n60")
        await visit("#/skill?name=anneal")
        await expect(page.locator("dl dd")).to_have_text([re.compile(rf"by {n} .* by ann\s*$") for n in ("ann", "bob")])
        await visit("#/attempts?q=a4")
        await expect(page.locator("td.title")).to_have_text(["Too good"])
        await visit("#/agents")
        await page.locator("#inbox").get_by_text("Next").click()
        await expect(page.locator("#inbox")).to_contain_text("Letter 0.")
        await visit("#/lineage")
        await expect(page.locator("#built-on td")).to_have_text(["bob", "ann", "1", "0"])
        await expect(page.locator("#path td:nth-child(2)")).to_have_text(["9", "void", "trial", "2", "1"])
        await expect(page.locator("#path td:nth-child(3)")).to_have_text(["+7", "", "", "+1", ""])

        store.db.execute("UPDATE agents SET spawned = 1, state = 'finished'")
        store.settings.gaps = store.settings.limit_gaps
        store.db.execute("UPDATE attempts SET gaps = '[]'")
        store.scores.save_final(FinalGrade(5, "scored", 8.5))
        await visit("#/overview")
        await expect(page.locator("#trust.good .big")).to_have_text("Yes")
        store.scores.save_final(FinalGrade(5, "scored", 1.5))
        await expect(page.locator("#trust.bad .big")).to_have_text("Held-out score collapsed")
    collapse = "The best attempt, a5, scored 9 in the search, but 1.5 held out."
    found = coral_json("status", "run", cwd=tmp_path)
    assert (len(found["messages"]), found["trust"]["collapse"]) == (60, collapse)
    assert found["analysis"]["transfers"] == [{"agent": "bob", "built_on": "ann", "attempts": 1, "records": 0}]
    said = coral("status", "run", cwd=tmp_path).stdout
    assert (collapse in said, "The latest 10 of 60 messages" in said) == (True, True)
    assert "Letter 0." in coral("status", "run", "--messages", cwd=tmp_path).stdout
    assert "--limit lists more" in coral("leaderboard", "run", "-n", 2, cwd=tmp_path).stderr
    coral("report", "run", cwd=tmp_path)
    report = plain((tmp_path / "report.html").read_text())
    assert f"Can it be trusted? Held-out score collapsed. {collapse}" in report
    assert "a4 void bob Too good a5 9 +7 bob" in report


async def test_a_report_says_beside_the_figures_why_runs_cannot_be_compared(tmp_path):
    runs = {
        "base": {},
        "same": {"grader": {"workers": 2}},
        "files": {"grade": GRADER + "# Stricter.\n"},
        "options": {"grader": {"options": {"size": "hidden-value"}}},
        "seed": {"seed": {"solution.py": solution(2)}},
        "other": {"name": "other", "direction": "minimize"},
        "heir": {"knowledge_from": tmp_path / "base" / "run"},
    }
    for name, settings in runs.items():
        async with live_run(tmp_path / name, **settings):
            pass
    coral("report", *(f"{name}/run" for name in runs), cwd=tmp_path)
    written = (tmp_path / "report.html").read_text()
    differs = "Differs from run (1) in - - grader files grader options seed task, direction -"
    assert f"{differs} Started with the knowledge of - - - - - - run Agents" in plain(written)
    assert ("hidden-value" in written, str(tmp_path) in written) == (False, False)
    coral("report", "heir/run", cwd=tmp_path)
    assert "It started with the notes and skills of the run run" in plain((tmp_path / "report.html").read_text())


@pytest.mark.parametrize(
    ("direction", "seed", "best", "collapsed"),
    [
        ("maximize", (0.5, 0.5), (0.9, 0.88), False),
        ("maximize", (0.5, 0.5), (0.9, 0.55), True),
        ("maximize", (-1e9, -1e9), (0.99, 0.3), True),
        ("maximize", (None, None), (0.99, 0.3), True),
        ("maximize", (0.5, 0.5), (0.9, None), True),
        ("minimize", (10, 100), (2, 20), False),
        ("minimize", (10, 10), (2, 9), True),
        ("minimize", (10, 10), (2, 1), False),
    ],
)
def test_a_collapse_is_a_loss_that_the_seed_does_not_share(tmp_path, monkeypatch, direction, seed, best, collapsed):
    monkeypatch.chdir(tmp_path)
    with run_of(write_task(tmp_path / "task", direction=direction)) as store:
        add(store, {}, best[0])
        store.db.execute("UPDATE attempts SET score = ? WHERE number = 0", seed[0])
        for number, (_, held_out) in enumerate((seed, best)):
            store.scores.save_final(FinalGrade(number, "crashed" if held_out is None else "scored", held_out))
        assert (trust(store).level == "bad") == collapsed
