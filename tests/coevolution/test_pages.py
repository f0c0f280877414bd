"""The pages and the report of a co-evolving stream."""

import pytest

from coral_mcp import Run
from coral_mcp.dashboard import pages
from coral_mcp.dashboard.report import write_report
from coral_mcp.errors import CoralError
from coral_mcp.run.create import create_run
from coral_mcp.store.store import Store
from tests.support import evolved
from tests.support.browser import chromium, rendered

HOSTILE = "'\"><img id=planted>"
SHOWN = [
    ("overview", {}, ("0.500", "4 of 5", "task=p4")),
    ("coevolution", {}, ('heat h9">0.90', "0.15 now", "Given to", "merged into bob", "rolling reward 0.875")),
    ("meetings", {}, ("id=r1", "id=d4", "nobody answered")),
    ("meeting", {"id": "d4"}, ("Why did it fail?", "+Drafted.", "missed", "$6.00", "median at 0.50")),
    ("meeting", {"id": "r3"}, ("voting", "id=a5", "id=d4")),
    ("agent", {"name": "bob"}, ("insight i1",)),
    ("agent", {"name": "ann"}, ("id=a1", "id=a8")),
    ("attempts", {}, ("id=a1", "id=a6", "id=a8")),
    ("attempts", {"view": "answers"}, ("id=r1", "0.25")),
    ("attempts", {"task": "p3", "view": "best"}, ("at p3", "id=a6")),
    ("attempt", {"id": "a3"}, ("task=p2", "id=r2")),
    ("lineage", {"task": "p2"}, ("Lineage of", "id=a3")),
    ("analysis", {}, ("Mean reward in routes",)),
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with evolved.full_stream(tmp_path_factory.mktemp("stream"), HOSTILE) as store:
        yield store


@pytest.mark.parametrize(("name", "query", "expected"), SHOWN)
def test_a_page_covers_the_whole_stream_and_agents_text_stays_text(store, name, query, expected):
    page = pages.render(Run(store).views, name, query)
    assert [words for words in (*expected, "Co-evolution") if words not in page] == []
    assert "<img id=planted" not in page


def test_pages_stand_an_empty_stream_and_refuse_what_is_not_there(tmp_path):
    with evolved.empty_stream(tmp_path) as store:
        for name in ("overview", "coevolution", "meetings", "attempts", "lineage", "pareto", "agents", "analysis"):
            assert "<strong>quiz</strong>" in pages.render(Run(store).views, name, {})
        for name, query in (("meeting", {}), ("meeting", {"id": "r" + "9" * 30}), ("attempts", {"task": "p2"})):
            with pytest.raises(CoralError):
                pages.render(Run(store).views, name, query)


def test_a_run_that_does_not_co_evolve_has_no_such_page_and_can_share_a_report(store, tmp_path):
    with Store(create_run(evolved.source(tmp_path, 1), tmp_path / "run")) as plain:
        assert "Co-evolution" not in pages.render(Run(plain).views, "overview", {})
        with pytest.raises(CoralError, match="no such page"):
            pages.render(Run(plain).views, "coevolution", {})
    write_report([Run(plain), Run(store)], tmp_path / "report.html")
    assert "These runs are of different tasks" in (tmp_path / "report.html").read_text()


@pytest.mark.anyio
async def test_a_report_compares_streams_and_draws_their_pools(store, tmp_path):
    with evolved.empty_stream(tmp_path, dreams=False) as other:
        write_report([Run(store), Run(other)], tmp_path / "report.html")
    async with chromium() as browser:
        page = await rendered(browser, tmp_path / "report.html")
    expected = ("<td>Mean reward</td><td>0.500</td><td>-</td>", "no dreams", "0.90 (2)", "Who taught whom", "└ ann-2")
    assert [words for words in (*expected, "<td>d4</td>", "&lt;img id=planted") if words not in page] == []
    assert (page.count("plot js-plotly-plot"), '<img id="planted"' in page) == (4, False)
    assert [secret for secret in ("hidden-42", str(tmp_path), "Why did it fail?") if secret in page] == []
