"""Supervision, with a real store, sandbox and relay around a stand-in CLI.

To show that a watchdog spares an agent, a test adds a control agent afterwards and waits until it fires for that one.
"""

from contextlib import AsyncExitStack
from dataclasses import replace

import anyio
import pytest

from coral_mcp.agents.context import Assignments
from coral_mcp.agents.status import AgentStatus
from coral_mcp.errors import SandboxError
from coral_mcp.run import members
from tests.support.bench import BRAND, BRIEF, BUSY, FINISH, SILENT, UNTIL_RELEASED, FlakyBackend
from tests.support.runs import eventually

pytestmark = pytest.mark.anyio


async def test_a_clean_exit_and_a_crash_both_resume_the_conversation(bench):
    bench.add("exit 0", "kill -9 $$")
    await bench.supervise()
    assert [each["conversation"] for each in bench.launches] == ["new", "talk-1", "talk-1"]
    assert "You ended your turn" in bench.launches[1]["prompt"]
    assert "restarted" in bench.launches[2]["prompt"]
    assert (bench.agent.state, bench.agent.reason) == ("finished", "All done")


async def test_exits_without_progress_back_off_and_park_only_that_agent(bench):
    bench.add(then="echo Out of credit >&2; exit 1")
    bench.add("exit 0", name="two")
    await bench.supervise()
    assert len(bench.launches) == 3
    assert bench.agent.state == "parked"
    assert bench.agent.reason.endswith("exited with code 1: Out of credit")
    assert [each.kind for each in bench.store.events.after(0) if "parked" in each.text] == ["warning"]
    assert bench.store.agents.get("two").state == "finished"


async def test_a_token_that_a_cli_prints_reaches_neither_events_nor_the_agents_reason(bench):
    workspace = bench.add(then="echo Refused $(cat token) >&2; exit 1")
    (workspace / "token").write_text(bench.agent.token)
    await bench.supervise()
    assert bench.agent.reason.endswith("Refused [token]"), bench.agent.reason
    assert not [each for each in bench.store.events.after(0) if bench.agent.token in each.text]


async def test_a_submission_is_progress_and_clears_the_count_of_failures(bench):
    bench.add("exit 0", "exit 0", UNTIL_RELEASED, "exit 0", "exit 0")
    async with bench.supervising():
        await bench.until_busy()
        bench.submit()
        bench.release()
        await bench.until_all_done()
    assert (len(bench.launches), bench.agent.state) == (6, "finished")


async def test_a_parked_agent_starts_again_with_its_conversation_when_the_run_resumes(bench):
    bench.add(*["exit 1"] * 3)
    await bench.supervise()
    assert bench.agent.state == "parked"
    members.restart_agents(bench.store)
    await bench.supervise()
    assert (bench.launches[3]["conversation"], bench.agent.state) == ("talk-1", "finished")


async def test_a_lost_conversation_starts_afresh_and_loses_no_notice(bench):
    bench.add()
    bench.store.agents.update("one", conversation="gone")
    bench.store.notices.add("one", "message", "operator", "Try annealing.")
    await bench.supervise()
    assert [each["conversation"] for each in bench.launches] == ["gone", "new"]
    assert bench.launches[1]["prompt"].count("Try annealing.") == 1
    assert not bench.store.notices.waiting("one")


async def test_an_overdue_heartbeat_interrupts_once_and_background_jobs_live_on(bench):
    background = "setsid sh -c 'echo $$ > new; mv new pid; exec sleep 600' > /dev/null 2>&1 &"
    bench.set_task(interrupt_after=0.05)
    workspace = bench.add(f"{background} {BUSY}", "kill -0 $(cat pid) && touch alive; exit 0")
    async with bench.supervising():
        await bench.until(conversation="talk-1")
        await anyio.to_thread.run_sync(eventually, (workspace / "pid").exists)
        bench.store.notices.add("one", "heartbeat", "check_in", BRIEF)
        await bench.until(state="finished")
    assert [each["prompt"].count(BRIEF) for each in bench.launches] == [0, 1, 0]
    assert bench.store.db.rows("SELECT via FROM notices") == [{"via": "prompt"}]
    assert (workspace / "alive").exists()


async def test_only_an_urgent_notice_interrupts_and_not_during_a_call_or_when_a_hook_can_deliver_it(bench):
    bench.set_timing(interrupt_after=0.01)
    bench.more_images["hooked"] = replace(bench.image, brand=BRAND.model_copy(update={"hook": True}))
    notices = {
        "one": ("heartbeat", "reflect", "Think."),
        "hooked": ("heartbeat", "reflect", "Think."),
        "messaged": ("message", "one", "Hello."),
        "control": ("message", "operator", "Change course."),
    }
    for name in notices:
        bench.add(BUSY, name=name, brand="hooked" if name == "hooked" else "stand-in")
    async with bench.supervising():
        with bench.presence.calling("one"):
            for name, notice in notices.items():
                await bench.until_busy(name=name)
                bench.store.notices.add(name, *notice)
            await bench.until("control", state="finished")
            assert [len(bench.launches_of(name)) for name in notices] == [1, 1, 1, 2]
            assert bench.news.count("interrupted for") == 1
        await bench.until(state="finished")
    assert "Change course." in bench.launches_of("control")[1]["prompt"]
    assert "Think." in bench.launches[1]["prompt"]


async def test_a_paused_run_has_no_agent_running_and_resumes_them_afterwards(bench):
    workspace = bench.add("mkfifo alive; exec sleep 600 >alive")
    async with bench.supervising():
        await bench.until(conversation="talk-1")
        await anyio.to_thread.run_sync(eventually, (workspace / "alive").exists)
        async with await anyio.open_file(workspace / "alive") as alive:
            bench.store.settings.set_state("paused")
            assert await alive.read() == ""
        await bench.until(state="waiting", reason="the run is paused")
        assert len(bench.launches) == 1
        bench.store.settings.set_state("running")
        await bench.until(state="finished")
    assert bench.launches[1]["conversation"] == "talk-1"


async def test_cancelling_marks_the_agent_stopped(bench):
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until(conversation="talk-1")
    assert bench.agent.state == "stopped"


async def test_an_agent_that_kills_its_relay_gets_a_new_sandbox(bench):
    bench.add("kill -9 $PPID; sleep 600")
    await bench.supervise()
    assert bench.agent.state == "finished"
    assert any("its sandbox ended with code 137" in each.text for each in bench.store.events.after(0))


async def test_a_missing_command_parks_the_agent_and_is_named(bench):
    bench.add()
    bench.set_brand(command="no-such-cli")
    await bench.supervise()
    assert bench.agent.state == "parked"
    assert "no-such-cli" in bench.agent.reason


async def test_the_brief_goes_to_the_home_as_text_and_not_to_the_workspace(bench):
    workspace = bench.add()
    before = {each.name for each in workspace.iterdir()}
    await bench.supervise()
    assert (bench.store.folder.home("one") / "notes/BRIEF.md").read_text() == BRIEF
    assert {each.name for each in workspace.iterdir()} - before == {"launches.jsonl"}


async def test_a_link_planted_in_the_home_leads_no_write_out_of_the_sandbox(bench):
    outside = bench.store.folder.path / "outside"
    outside.mkdir()
    bench.add(f"rm -r ~/notes; ln -s {outside} ~/notes")
    await bench.supervise()
    assert (bench.store.folder.home("one") / "notes").is_symlink()
    assert not list(outside.iterdir())


async def test_the_transcript_caps_each_line_and_leaves_out_the_token(bench):
    bench.add(then=f"echo $CORAL_TOKEN; head -c 9000000 /dev/zero | tr '\\0' x; echo; printf '\\377\\n'; {FINISH}")
    await bench.supervise()
    token, long, undecodable, last = (each["text"] for each in bench.transcript if each["kind"] == "text")
    assert (token, undecodable, last) == ("[token]", "\ufffd", "All done")
    assert len(long) < 21_000
    assert "characters cut" in long


async def test_a_heartbeat_in_a_prompt_that_the_model_never_answered_comes_again_after_a_restart(bench):
    bench.add(SILENT, "echo Understood")
    bench.store.notices.add("one", "heartbeat", "reflect", "Think.")
    async with bench.supervising():
        await bench.until(conversation="talk-1")
    # Nothing was tidied on the way out, so these rows are what a killed server leaves.
    assert bench.store.db.rows("SELECT via FROM notices") == [{"via": "launch"}]
    await bench.supervise()
    assert [each["prompt"].count("Think.") for each in bench.launches] == [1, 1, 0]


@pytest.mark.usefixtures("with_gateway")
async def test_silence_is_a_stall_unless_the_agent_waits_for_a_call_a_grade_or_its_model(bench):
    bench.set_task(stall_after=1)
    for name in ("calling", "graded", "thinking"):
        bench.add(BUSY, name=name)
    bench.submit(name="graded")

    def stalled():
        return {each.agent for each in bench.store.events.after(0) if "silent" in each.text}

    async with bench.supervising(), AsyncExitStack() as waits:
        waits.enter_context(bench.presence.calling("calling"))
        with bench.presence.calling("thinking"):
            for name in ("calling", "graded", "thinking"):
                await bench.until_busy(name=name)
            await waits.enter_async_context(bench.in_flight(200, name="thinking"))
        bench.add(BUSY)
        await bench.until(state="finished")
        assert stalled() == {"one"}
        await waits.aclose()
        bench.store.db.execute("UPDATE attempts SET status = 'tied'")
        bench.store.changes.announce(["attempts"])
        await bench.until_all_done()
    assert stalled() == {"one", "calling", "graded", "thinking"}
    assert bench.conversations[:2] == ["new", "talk-1"]
    assert "nothing was heard" in bench.launches[1]["prompt"]


async def test_an_agent_that_exits_without_ever_connecting_is_reported(bench):
    bench.add(then="echo I have no tools")
    await bench.supervise()
    assert bench.agent.state == "parked"
    assert "never connected to the MCP server" in bench.agent.reason


async def test_a_working_agent_is_stopped_only_if_it_has_not_connected(bench):
    bench.set_timing(connect=0.01)
    bench.add(f"({UNTIL_RELEASED}) > /dev/null; {BUSY}")
    async with bench.supervising():
        await bench.until(conversation="talk-1")
        bench.presence.touch("one")
        bench.release()
        await bench.until_busy()
        bench.add(then=BUSY, name="control")
        await bench.until("control", state="parked")
        assert (len(bench.launches), bench.agent.state) == (1, "working")
    assert "never connected to the MCP server" in bench.store.agents.get("control").reason


async def test_a_conversation_that_keeps_crashing_is_given_up_before_the_agent_is(bench):
    bench.set_timing(back_off=(0.01,) * 5)
    bench.add(*["exit 1"] * 4)
    await bench.supervise()
    assert bench.conversations == ["new", "talk-1", "talk-1", "talk-1", "new"]


async def test_a_sandbox_engine_that_is_away_parks_nobody(bench):
    bench.set_context(backend=FlakyBackend(bench.context.backend, start=[SandboxError("It does not answer.")] * 8))
    bench.add()
    await bench.supervise()
    assert (bench.agent.state, bench.news.count("does not answer")) == ("finished", 8)


async def test_an_error_in_one_runner_or_one_brand_stops_no_other_agent(bench):
    bench.set_context(brief=lambda agent: 1 / 0 if agent.name == "one" else BRIEF)
    bench.add()
    bench.add(name="two")
    bench.add(name="three", brand="no-such-brand")
    await bench.supervise()
    one, two, three = bench.store.agents.all()
    assert (one.state, two.state, three.state) == ("parked", "finished", "parked")
    assert "ZeroDivisionError" in one.reason
    assert "no agent brand 'no-such-brand'" in three.reason


async def test_agents_are_added_paused_resumed_and_removed_while_they_run(bench):
    bench.set_task()
    async with bench.supervising():
        workspace = bench.add(then="rm -f alive; mkfifo alive; echo busy; exec sleep 600 >alive")
        for times, order in enumerate((members.pause, members.remove), 1):
            await bench.until_busy(times)
            async with await anyio.open_file(workspace / "alive") as alive:
                order(bench.store, ["one"])
                assert await alive.read() == ""
            if order is members.pause:
                members.restart_agents(bench.store)
                assert bench.agent.state == "paused"
                members.resume(bench.store, ["ONE"])
    assert (bench.conversations, bench.agent.state) == (["new", "talk-1"], "removed")


async def test_resuming_an_agent_unparks_it(bench):
    bench.add(*["exit 1"] * 3)
    async with bench.supervising():
        await bench.until(state="parked")
        members.resume(bench.store, ["one"])
        await bench.until(state="finished")


@pytest.mark.usefixtures("with_gateway")
async def test_an_agent_is_excused_while_its_cli_waits_out_a_rate_limit(bench):
    excused = []

    class Recording(Assignments):
        def excuse(self, name, seconds):
            excused.append(name)

    bench.set_context(assignments=Recording())
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        await bench.request(429)
        await bench.eventually(lambda: excused)
    assert (excused[0], len(bench.launches)) == ("one", 1)


async def test_a_conversation_that_began_before_an_order_is_not_kept(bench):
    bench.add()
    outdated = AgentStatus(bench.store, bench.agent, bench.store.supervision.of("one").orders)
    bench.store.supervision.override_state("one", "starting")
    outdated.keep_conversation("about-the-last-problem")
    assert bench.agent.conversation is None
