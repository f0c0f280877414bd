import pytest

from coral_mcp.analysis import lineage, progress
from coral_mcp.analysis.progress import timeline
from coral_mcp.dashboard import rendering
from coral_mcp.store.spend import Charge, Tokens
from tests.support.live import live_run

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
async def test_the_charts_tell_the_run_as_it_was_and_keep_every_record_when_thinned(
    tmp_path, monkeypatch, direction, sign
):
    async with live_run(tmp_path, direction=direction) as live:
        store, ann, bob = live.store, await live.join("ann"), await live.join("bob")
        await ann.score(1 + sign * 6)  # a1, a record by 6
        store.spend.add_reported("ann", "outside", Charge("model", Tokens(), 0.25))
        await ann.score(1 + sign * 2)  # a2
        await bob.call("checkout_attempt", attempt="a1")
        await bob.score(1 + sign * 8)  # a3, a record by 2, on a1
        await bob.score(1 + sign * 3)  # a4
        await bob.score("1 / 0")  # a5, with no score
        task = store.tasks.first()

        chart, story = progress.progress(store, task)
        whole = timeline(store)
        for column in ("number", "agent", "score", "record", "best", "count", "seconds", "cost"):
            assert [point[column] for point in chart["points"]] == pytest.approx(whole[column][:5], abs=0.002)
        assert (chart["end"]["count"], chart["end"]["cost"]) == (5, 0.25)
        assert (story.records, story.attempts_since, story.records_on_peers) == (2, 2, [(("bob", "ann"), 1)])
        assert [(step.number, step.gain, step.share) for step in story.largest_gains] == [(1, 6, 0.75), (3, 2, 0.25)]

        tree = lineage.lineage(store, task)
        assert [(link.attempt.number, link.gain, link.taken_from) for link in tree.path] == [
            (3, 2, "ann"),
            (1, 6, None),
            (0, None, None),
        ]
        assert [node["place"] for node in tree.chart["nodes"]] == [(0, 0), (1, 0), (2, 1), (2, 0), (3, 0), (4, 0)]

        monkeypatch.setattr(progress, "SAMPLED_POINTS", 0)
        monkeypatch.setattr(progress, "LATEST_POINTS", 1)
        thinned, _ = progress.progress(store, task)
        assert thinned["points"] == [point for point in chart["points"] if point["record"]]
        assert thinned["scored"] == 5


def test_a_note_keeps_its_markdown_and_loses_what_could_run_or_load():
    shown = rendering.markdown("**b** <i>x</i> ![p](http://127.0.0.1/p) [j](javascript:1) [d](data:,1) [t](#token=1)")
    assert "<strong>b</strong> &lt;i&gt;" in shown
    assert "<img" not in shown
    assert shown.count("href=") == shown.count('href="http://127.0.0.1/p" rel="noopener noreferrer"') == 1
