"""A full context, hand-overs and the warm-up."""

import pytest

from coral_mcp.errors import Refused
from coral_mcp.run import inbox
from coral_mcp.run.knowledge import write_note
from coral_mcp.run.scope import scope_of
from coral_mcp.store.settings import Sharing
from tests.support.bench import BRIEF, BUSY, UNTIL_RELEASED

pytestmark = pytest.mark.anyio


def note(bench, title, body="Some text.", name="one", hand_over=False):
    return write_note(bench.store, scope_of(bench.store, bench.store.agents.get(name)), title, body, "", [], hand_over)


async def asked(bench):
    await bench.store.changes.until(lambda: bench.store.notices.waiting("one"), "notices:one")
    (notice,) = bench.store.notices.take("one", "result")
    assert notice.name == "hand_over"
    return notice.text


@pytest.mark.parametrize("knowledge", [True, False])
async def test_a_full_context_starts_afresh_with_the_agents_own_work_and_persona(bench, knowledge):
    bench.add("echo Too much to hold >&2; exit 1")
    bench.add(name="two")
    bench.store.agents.update("one", persona="A {{ sceptic }}.")
    for name in ("one", "two"):
        bench.submit(f"Attempt of {name}", name)
        note(bench, f"Note of {name}", name=name)
    bench.store.settings.sharing = Sharing(knowledge=knowledge)
    await bench.supervise()
    assert bench.conversations == ["new", "new"]
    prompt = bench.launches[1]["prompt"]
    assert ("Attempt of one" in prompt, "Note of one" in prompt, "of two" in prompt) == (True, knowledge, False)
    instructions = (bench.store.folder.home("one") / "notes/BRIEF.md").read_text()
    assert instructions.startswith(BRIEF)
    assert "A {{ sceptic }}." in instructions


@pytest.mark.usefixtures("with_gateway")
async def test_past_the_threshold_an_agent_starts_afresh_from_its_note_even_if_notes_are_unshared(bench):
    bench.set_task(hand_over={"after_tokens": 1000})
    bench.store.settings.sharing = Sharing(notes=False)
    bench.add(BUSY, UNTIL_RELEASED)
    async with bench.supervising():
        await bench.until_busy()
        await bench.request(200, tokens=1000)
        assert "write_note" in await asked(bench)
        note(bench, "Handling overflow")
        assert bench.store.supervision.of("one").hand_over_entry is None
        bench.store.notices.add("one", "message", "two", "Sent at the last moment.")
        with bench.store.transaction():
            note(bench, "Where I am", BRIEF, hand_over=True)
            bench.store.notices.take("one", "result")
        await bench.until_busy(2)
        await bench.request(200, tokens=5000)  # Too soon for another.
        bench.release()
        await bench.until_all_done()
    assert bench.conversations == ["new", "new", "talk-2"]
    assert BRIEF in bench.launches[1]["prompt"]
    assert "Sent at the last moment." in bench.launches[1]["prompt"]
    assert bench.store.supervision.of("one").hand_over_asked is None


async def test_a_hand_over_survives_a_restart(bench):
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        bench.context.inbox("one").request_hand_over()
        await asked(bench)
    note(bench, "Handover", "Next, try annealing.", hand_over=True)
    await bench.supervise()
    assert bench.conversations == ["new", "new"]
    assert "Next, try annealing." in bench.launches[1]["prompt"]


async def test_an_agent_that_never_writes_its_note_starts_afresh_all_the_same(bench, monkeypatch):
    monkeypatch.setattr(inbox, "HAND_OVER_SECONDS", 0.05)
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        bench.context.inbox("one").request_hand_over()
        await asked(bench)
        await bench.until_all_done()
    assert bench.conversations == ["new", "new"]
    assert "handed over with no note" in bench.news


async def test_without_notes_the_hand_over_is_a_file_in_the_home(bench):
    bench.store.settings.sharing = Sharing(knowledge=False)
    bench.add(UNTIL_RELEASED)
    async with bench.supervising():
        await bench.until_busy()
        bench.context.inbox("one").request_hand_over()
        assert "HANDOVER.md" in await asked(bench)
        bench.release()
        await bench.until_all_done()
    assert bench.conversations == ["new", "new"]
    assert "HANDOVER.md" in bench.launches[1]["prompt"]


async def test_a_warm_up_ends_on_time_and_the_agent_is_told(bench):
    bench.set_task(warm_up=1, interrupt_after=0.01)
    bench.add(BUSY)
    await bench.supervise()
    assert "you are warming up" in bench.launches[0]["prompt"]
    assert "The warm-up is over" in bench.launches[1]["prompt"]
    bench.context.inbox("one").require_warmed_up()


async def test_ending_a_turn_ends_the_warm_up_only_with_a_note_and_never_parks(bench):
    bench.set_task(warm_up="2h")
    bench.add(*["exit 0"] * 4, UNTIL_RELEASED)
    async with bench.supervising():
        await bench.until_busy()
        with pytest.raises(Refused, match=r"can submit in (2h|1h59m)\."):
            bench.context.inbox("one").require_warmed_up()
        note(bench, "What I found")
        bench.release()
        await bench.until_all_done()
    assert ["The warm-up is over" in each["prompt"] for each in bench.launches] == [False] * 5 + [True]
    bench.context.inbox("one").require_warmed_up()
