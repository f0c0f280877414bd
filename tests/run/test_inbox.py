"""Heartbeats and messages, as a client gets them."""

import anyio
import pytest

from coral_mcp.run.inbox import Inbox
from tests.support.live import heartbeats, live_run
from tests.support.runs import coral_json

pytestmark = pytest.mark.anyio


async def due_at(agent, values, name):
    return [count for count, value in enumerate(values, 1) if name in heartbeats(await agent.score(value))]


async def test_pivot_fires_at_five_and_ten_and_tiny_gains_do_not_put_it_off(tmp_path):
    async with live_run(tmp_path, heartbeats={"pivot": {"min_gain": 0.01}}) as live:
        ann = await live.join("ann")
        assert await due_at(ann, [1 + count / 10_000 for count in range(1, 12)], "pivot") == [5, 10]
        assert await due_at(ann, [0.1, 0.2, 2, 0.3, "None", 0.4, 0.5, 0.6], "pivot") == [8]


async def test_consolidate_goes_to_whoever_submitted_the_tenth_and_duplicates_make_none_due(tmp_path):
    async with live_run(tmp_path) as live:
        ann, bob = await live.join("ann"), await live.join("bob")
        assert await due_at(ann, range(2, 11), "consolidate") == []
        assert heartbeats(await bob.score(10)) == []
        assert heartbeats(await bob.score(11)) == ["reflect", "consolidate"]
        assert heartbeats(await ann.data("read_leaderboard")) == []


async def test_a_task_can_retime_reword_remove_and_add_and_its_text_stays_text(tmp_path):
    words = "Mind {braces}, {{ this }}, {% that %} and ${HOME}."
    chosen = {"reflect": False, "pivot": {"every": 1, "prompt": words}, "profile": {"every": 2, "prompt": "Profile."}}
    async with live_run(tmp_path, heartbeats=chosen, description=words) as live:
        ann = await live.join("ann")
        assert words in await ann.text("read_task")
        assert (await ann.score(0))["notices"] == [{"kind": "heartbeat", "name": "pivot", "text": words}]
        assert heartbeats(await ann.score(2)) == ["profile"]


async def test_check_in_comes_once_on_the_next_result_of_any_tool(tmp_path):
    async with live_run(tmp_path, heartbeats={"check_in": {"every": "0.2s"}}) as live:
        ann = await live.join("ann")
        await live.store.changes.until(lambda: live.store.notices.waiting("ann"), "notices:ann")
        await anyio.sleep(0.6)
        assert (await ann.text("search_knowledge")).count("[heartbeat: check_in]") == 1


async def test_a_grades_heartbeats_wait_for_the_call_that_reports_it(tmp_path):
    async with live_run(tmp_path) as live:
        ann, elsewhere = await live.join("ann"), []

        async def chatter():
            while True:
                elsewhere.extend(heartbeats(await ann.data("read_leaderboard")))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chatter)
            assert await due_at(ann, range(2, 7), "reflect") == [1, 2, 3, 4, 5]
            tasks.cancel_scope.cancel()
        assert elsewhere == []


async def test_an_agent_sets_only_its_own_heartbeats_within_what_the_task_allows(tmp_path):
    async with live_run(tmp_path, heartbeats={"pivot": {"locked": True}}, limits={"own_heartbeats": 1}) as live:
        ann, bob = await live.join("ann"), await live.join("bob")
        await ann.call("set_heartbeat", name="reflect", every=2)
        assert "plot: after each of your attempts" in await ann.text(
            "set_heartbeat", name="plot", every=1, prompt="Plot."
        )
        assert [heartbeats(await ann.score(value)) for value in (2, 3)] == [["plot"], ["reflect", "plot"]]
        assert heartbeats(await bob.score(4)) == ["reflect"]
        assert "does not let you" in await ann.refused("set_heartbeat", name="pivot", every=6)
        assert "does not let you" in await ann.refused("set_heartbeat", name="consolidate", every=20)
        assert "from 1 to 10" in await ann.refused("set_heartbeat", name="reflect", every=10**6)
        assert "limits.own_heartbeats" in await ann.refused("set_heartbeat", name="more", every=1, prompt="More.")
        for name in ("plot", "reflect"):
            await ann.call("set_heartbeat", name=name, every=0)
        assert heartbeats(await ann.score(5)) == ["reflect"]


async def test_a_message_reaches_just_its_recipients_once(tmp_path):
    async with live_run(tmp_path) as live:
        ann, bob, eve = [await live.join(name) for name in ("ann", "bob", "eve")]
        for to in ("bob", "all", "operator"):
            await ann.call("send_message", to=to, body=f"For {to}.")
        got = [
            [each["text"] for each in (await agent.data("read_leaderboard"))["notices"]]
            for agent in (ann, bob, eve, bob)
        ]
        assert got == [[], ["For bob.", "For all."], ["For all."], []]
        assert [each["body"] for each in coral_json("status", "run", cwd=tmp_path)["messages"]] == ["For operator."]
        assert "Did you mean 'bob'?" in await ann.refused("send_message", to="bobb", body="Hello")


@pytest.mark.parametrize("marked", [{"title": "Where I am", "hand_over": True}, {"title": "Hand-over of Ann"}])
async def test_only_a_note_marked_as_the_hand_over_is_taken_for_it(tmp_path, marked):
    async with live_run(tmp_path) as live:
        ann, inbox = await live.join("ann"), Inbox(live.store, "ann")
        inbox.take_for_prompt(warm_up=True)
        inbox.request_hand_over()
        assert "hand_over: true" in await ann.text("write_note", title="Handling overflow", body="Before.")
        await ann.call("write_note", **marked, body="Next, try annealing.")
        await ann.call("write_note", title="Handling overflow", body="After.")
        await inbox.wait_for_hand_over(0)
        inbox.start_afresh()
        assert live.store.supervision.hand_over_note("ann").body == "Next, try annealing."
