"""Supervision, with a real store, sandbox and relay around a stand-in CLI."""

from contextlib import nullcontext
from dataclasses import replace

import anyio
import pytest

from coral_mcp.agents import runner, status, watchdogs
from coral_mcp.agents.status import AgentStatus
from coral_mcp.errors import SandboxError
from coral_mcp.run import members
from tests.support.bench import BRAND, BRIEF, BUSY, FINISH, SILENT, UNTIL_RELEASED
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


async def test_a_submission_is_progress_and_clears_the_setbacks(bench, monkeypatch):
    bench.add(*["exit 0"] * 5)
    workspace = bench.store.agents.workspace(bench.agent).path

    def counts():  # One attempt, made in the third turn.
        return {"one": int((workspace / "launches.jsonl").exists() and len(bench.launches) >= 3)}

    monkeypatch.setattr(bench.store.attempts, "count_by_agent", counts)
    await bench.supervise()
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


async def test_an_agent_is_not_interrupted_while_it_waits_in_a_call_or_for_a_mere_message(bench):
    bench.set_task(interrupt_after=0.01)
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until(conversation="talk-1")
        bench.store.notices.add("one", "message", "two", "Hello.")
        await anyio.sleep(0.2)
        with bench.presence.calling("one"):
            bench.store.notices.add("one", "heartbeat", "reflect", "Think.")
            await anyio.sleep(0.2)
            assert (len(bench.launches), bench.agent.state) == (1, "working")
        await bench.until(state="finished")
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
    bench.kit = replace(bench.kit, brand=BRAND.model_copy(update={"command": "no-such-cli"}))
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


async def test_an_operators_message_is_as_urgent_as_a_heartbeat(bench):
    bench.set_task(interrupt_after=0.01)
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        bench.store.notices.add("one", "message", "operator", "Change course.")
        await bench.until(state="finished")
    assert "Change course." in bench.launches[1]["prompt"]


@pytest.mark.parametrize("hook", [True, False])
async def test_a_long_command_is_cut_short_for_a_heartbeat_only_without_a_hook(bench, monkeypatch, hook):
    monkeypatch.setattr(watchdogs, "INTERRUPT_AFTER", 0.01)
    bench.kit = replace(bench.kit, brand=BRAND.model_copy(update={"hook": hook}))
    bench.add("echo busy; sleep 1; touch completed")
    bench.store.notices.add("one", "heartbeat", "pivot", "Turn.")
    async with bench.supervising():
        await bench.until_busy()
        bench.store.notices.add("one", "heartbeat", "reflect", "Think.")
        await bench.until(state="finished")
    assert (bench.store.agents.workspace(bench.agent).path / "completed").exists() == hook


async def test_a_heartbeat_in_a_prompt_that_the_model_never_answered_comes_again_after_a_restart(bench):
    bench.add(SILENT, "echo Understood")
    bench.store.notices.add("one", "heartbeat", "reflect", "Think.")
    async with bench.supervising():
        await bench.until(conversation="talk-1")
    # Nothing was tidied on the way out, so these rows are what a killed server leaves.
    assert bench.store.db.rows("SELECT via FROM notices") == [{"via": "launch"}]
    await bench.supervise()
    assert [each["prompt"].count("Think.") for each in bench.launches] == [1, 1, 0]


async def test_silence_is_a_stall_and_the_conversation_is_resumed(bench):
    bench.set_task(stall_after=1)
    bench.add(BUSY)
    await bench.supervise()
    assert bench.conversations == ["new", "talk-1"]
    assert "nothing was heard" in bench.launches[1]["prompt"]


@pytest.mark.parametrize("wait", ["grade", "call", "model"])
async def test_waiting_is_no_stall(bench, wait):
    bench.set_task(stall_after=0.7)
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until(state="working")
        waits = {"call": bench.presence.calling("one"), "model": bench.stations["one"].traffic.request()}
        with waits.get(wait) or nullcontext(bench.submit()):
            await anyio.sleep(1.2)
            assert "silent" not in bench.news
        bench.store.db.execute("UPDATE attempts SET status = 'tied'")
        bench.store.changes.announce(["attempts"])
        await bench.until(state="finished")
    assert "silent" in bench.news


@pytest.mark.parametrize(("turn", "patience"), [(BUSY, 0.01), ("echo I have no tools", 60)])
async def test_an_agent_that_never_connects_is_noticed(bench, monkeypatch, turn, patience):
    monkeypatch.setattr(watchdogs, "CONNECT_SECONDS", patience)
    bench.add(then=turn)
    await bench.supervise()
    assert bench.agent.state == "parked"
    assert "never connected to the MCP server" in bench.agent.reason


async def test_an_agent_that_connects_is_left_alone(bench, monkeypatch):
    monkeypatch.setattr(watchdogs, "CONNECT_SECONDS", 0.01)
    bench.add(f"({UNTIL_RELEASED}) > /dev/null; echo busy; sleep 0.2")
    async with bench.supervising():
        await bench.until(conversation="talk-1")
        bench.presence.touch("one")
        bench.release()
        await bench.until(state="finished")
    assert "never connected" not in bench.news


async def test_a_conversation_that_keeps_crashing_is_given_up_before_the_agent_is(bench, monkeypatch):
    monkeypatch.setattr(status, "FRESH_AFTER", 2)
    bench.add("exit 1", "exit 1")
    await bench.supervise()
    assert bench.conversations == ["new", "talk-1", "new"]


async def test_a_sandbox_engine_that_is_away_parks_nobody(bench, monkeypatch):
    failures, start = iter(range(8)), bench.site.backend.start

    def flaky(spec):
        if next(failures, None) is not None:
            raise SandboxError("The engine does not answer.")
        return start(spec)

    monkeypatch.setattr(bench.site.backend, "start", flaky)
    bench.add()
    await bench.supervise()
    assert (bench.agent.state, bench.news.count("does not answer")) == ("finished", 8)


async def test_a_fault_in_one_minder_or_one_brand_stops_no_other_agent(bench, monkeypatch):
    open_station = runner.open_station
    monkeypatch.setattr(runner, "open_station", lambda *given: 1 / 0 if given[1] == "one" else open_station(*given))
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


async def test_an_agent_is_excused_while_its_cli_sits_out_a_rate_limit(bench, monkeypatch):
    excused = []
    monkeypatch.setattr(bench.site.duty, "delayed", lambda name, seconds: excused.append(name))
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        bench.reply(429)
        await bench.eventually(lambda: excused)
    assert (excused[0], len(bench.launches)) == ("one", 1)


async def test_a_conversation_that_began_before_an_order_is_not_kept(bench):
    bench.add()
    roll = AgentStatus(bench.store, bench.agent, bench.store.supervision.of("one").orders)
    bench.store.supervision.order("one", "starting")
    roll.keep_conversation("about-the-last-problem")
    assert bench.agent.conversation is None
