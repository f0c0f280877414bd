import socket

import pytest

from coral_mcp import Run, RunConfig
from tests.support.browser import rendered
from tests.support.live import live_run
from tests.support.pool import write_stream
from tests.support.runs import solution, write_task
from tests.support.stored_runs import cli

pytestmark = pytest.mark.anyio

GRADER = """
from coral_mcp.grader import Score

def grade(submission):
    value, picture = submission.call("solution:run")
    return Score(value, picture=picture, private={"answer": "only-for-the-operator"})
"""


async def test_a_report_compares_runs_draws_offline_and_keeps_agents_markup_inert(browser, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}/"
        hostile = f"</script><img id=planted src={url}><script>document.title='run'</script>"
        picture = f'<svg xmlns="http://www.w3.org/2000/svg"><image href="{url}" width="9" height="9"/></svg>'
        for name, value in (("alone", 2), ("together", 7)):
            seed = {"solution.py": solution((1, ""))}
            async with live_run(tmp_path / name, grade=GRADER, seed=seed, references={hostile: 9}) as live:
                ann = await live.join("ann")
                await ann.submit(solution((value, picture)) + f"# {hostile} {ann.token}", title=hostile)
                await ann.call("write_note", title=hostile, body=hostile)
        cli("report", tmp_path / "alone/run", tmp_path / "together/run", "-o", tmp_path / "report.html")
        page = await rendered(browser, tmp_path / "report.html")
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    assert "<title>toy: comparison</title>" in page
    assert "<tr><td>Best score</td><td>2</td><td>7</td></tr>" in page
    assert (page.count("plot js-plotly-plot"), page.count('<img src="data:image/svg+xml')) == (3, 2)
    assert ('<img id="planted"' in page, "&lt;img id=planted" in page) == (False, True)
    assert "Outside clients took part (ann)" in page
    written = (tmp_path / "report.html").read_text()
    assert [secret for secret in (ann.token, "only-for-the-operator", str(tmp_path)) if secret in written] == []


def test_a_report_replaces_an_earlier_one_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Run.create(write_task(tmp_path / "task")):
        (tmp_path / "mine.html").write_text("Mine.")
    for _ in range(2):
        cli("report")
    assert "is not a report" in cli("report", "-o", "mine.html", code=1).stderr
    assert (tmp_path / "mine.html").read_text() == "Mine."


def test_a_stream_that_was_never_served_has_a_status_and_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Run.create(write_stream(tmp_path), RunConfig(coevolve=True)):
        assert "riddles" in cli("status").stdout
        cli("report")
