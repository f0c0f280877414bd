"""One agent floods, against small limits, and a well-behaved one beside it still gets its attempt graded."""

import os
import shutil
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest

from coral_mcp.agents import quota, status
from coral_mcp.concurrency import task_group
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.sandbox import monitor
from coral_mcp.store.events import READS_PER_HOUR
from coral_mcp.store.rate_limits import LOW_DISK_BYTES_PER_HOUR
from tests.support.bench import STAND_IN
from tests.support.live import live_run
from tests.support.runs import eventually, write_files

pytestmark = pytest.mark.anyio
watched = pytest.mark.skipif(not monitor.supported(), reason="Process trees are read from Linux's /proc")

BRAND = """
    description: A stand-in
    command: python
    arguments: [cli.py]
    start: [new, "{{ prompt }}"]
    resume: ["{{ conversation }}", "{{ prompt }}"]
    finished_codes: [3]
    events: claude
"""
HOLD_40MB = "python -c 'import time; held = b\"x\" * (40 << 20); time.sleep(60)'"


def warnings(live):
    return [each.text for each in live.store.events.after(0, 10**6) if each.kind == "warning" and each.agent]


async def carries_on(live, polite=None):
    result = await (polite or await live.join("polite")).score(7)
    assert (result["status"], result["score"]) == ("improved", 7)


async def until(look):
    return await anyio.to_thread.run_sync(eventually, look, 90)


@asynccontextmanager
async def spawned(tmp_path, first, then="exit 3", **settings):
    """A run whose one spawned agent runs these shell scripts. An outside client keeps it open."""
    brand = write_files(tmp_path, {"flood.yaml": BRAND}) / "flood.yaml"
    seed = {"solution.py": "def run(): return 1", "cli.py": STAND_IN.read_text(), "turn.sh": then}
    seed["turn-1.sh"] = f"until [ -e go ]; do sleep 0.02; done\n{first}"
    async with live_run(tmp_path, seed=seed, options={"agents": str(brand)}, **settings) as live:
        await live.join("polite")
        (live.store.agents.own_folder("flood-1") / "go").touch()
        yield live


async def state_becomes(live, state):
    await until(lambda: live.store.agents.get("flood-1").state == state)
    return (live.store.agents.own_folder("flood-1") / "launches.jsonl").read_text().splitlines()


def raw_client(member):
    headers = {"Authorization": f"Bearer {member.token}"}
    return httpx2.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=120)


async def test_calls_past_the_rate_wait_and_too_many_at_once_are_refused(tmp_path):
    async with live_run(tmp_path, limits={"calls_per_second": 2, "calls_at_once": 2}) as live:
        polite, replies, hook = await live.join("polite"), [], live.url.replace("/mcp", "/notices")

        async def call(http):
            replies.append(await http.post(hook))

        async with raw_client(await live.join("flood")) as http, task_group() as flood:
            while not warnings(live):  # Use up the burst first. Calls that come all at once are refused before that.
                await call(http)
            for _ in range(60):
                flood.start_soon(call, http)
            await until(lambda: any(each.status_code == 429 for each in replies) and len(warnings(live)) == 2)
            await carries_on(live, polite)
            flood.cancel_scope.cancel()
        assert {each.status_code for each in replies} == {200, 429}
        assert all("limits.calls_at_once" in each.text for each in replies if each.status_code == 429)
        assert sum("limits.calls_per_second" in each for each in warnings(live)) == 1


async def test_what_an_agent_adds_to_the_run_is_bounded_even_by_refused_submissions(tmp_path):
    async with live_run(tmp_path, limits={"writes_per_hour": 3, "stored_per_hour": "1MB"}) as live:
        flood = await live.join("flood")
        async with raw_client(flood) as http:
            reply = await http.post(live.url, content=bytes(5 << 20))
        assert (reply.status_code, "in one request" in reply.text) == (413, True)
        for number in range(3):
            await flood.call("write_note", title=f"Note {number}", body="Much.")
        for tool, arguments in {
            "write_note": {"note": "n1", "body": "More."},
            "publish_skill": {"name": "more", "description": "More.", "instructions": "More."},
            "send_message": {"to": "operator", "body": "More."},
            "checkout_attempt": {"attempt": "a0"},
        }.items():
            assert "limits.writes_per_hour" in await flood.refused(tool, **arguments)
        session = live.run.agent("flood")
        with live.store.transaction():  # One commit, instead of one for each read.
            for _ in range(READS_PER_HOUR + 2000):
                assert "Much." in session.read_note("n1")
        assert READS_PER_HOUR <= live.store.db.value("SELECT count(*) FROM reads") < READS_PER_HOUR + 2000

        refusals = []
        for _ in range(6):  # The task has no trials, which it says only once the files are stored.
            write_files(flood.workspace, {"junk": os.urandom(400_000)})
            refusals.append(await flood.refused("submit_attempt", title="Junk", trial=True))
        assert ["limits.stored_per_hour" in each for each in refusals] == [False] * 2 + [True] * 4
        assert sum(each.stat().st_size for each in live.store.folder.snapshots.rglob("*")) < 1.2 * 2**20
        await carries_on(live)
        (flood.workspace / "junk").unlink()
        assert (await flood.score(9))["score"] == 9
        assert len(warnings(live)) == 3


async def test_at_the_disks_reserve_only_those_who_add_much_are_stopped(tmp_path):
    grow = "for n in $(seq 15); do head -c 600000 /dev/zero > junk-$n; sleep 0.5; done; exec sleep 600"
    async with spawned(tmp_path, grow, limits={"disk_reserve": "100000TB"}, agent_limits={"files": "10MB"}) as live:
        assert "limits.disk_reserve" in (await state_becomes(live, "finished"))[-1]
        large = await live.join("large")
        write_files(large.workspace, {"junk": bytes(LOW_DISK_BYTES_PER_HOUR + 1)})
        assert "limits.disk_reserve" in await large.refused("submit_attempt", title="Junk")
        await carries_on(live)


async def test_an_agent_past_its_quota_is_stopped_told_why_and_recovers(tmp_path):
    fill = 'head -c 700000 /dev/zero > junk; head -c 700000 /dev/zero > "$HOME/junk"; exec sleep 600'
    clear = 'sleep 0.3; rm junk "$HOME/junk"; exit 3'
    async with spawned(tmp_path, fill, clear, agent_limits={"files": "1MB"}) as live:
        await carries_on(live)
        _, second = await state_becomes(live, "finished")
        assert "agent_limits.files" in second
        assert ["agent_limits.files" in each for each in warnings(live)] == [True]


async def test_an_agent_that_goes_on_filling_the_disk_is_parked(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "STOPS", 2)  # The pauses between five stops would take half a minute.
    fill = "head -c 2000000 /dev/zero > junk-$(wc -l < launches.jsonl); exec sleep 600"
    async with spawned(tmp_path, fill, fill, agent_limits={"files": "1MB"}) as live:
        assert len(await state_becomes(live, "parked")) <= 2
        assert "agent_limits.files" in live.store.agents.get("flood-1").reason
        await carries_on(live)


async def test_an_agent_that_clears_up_after_each_stop_is_never_parked(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "IDLE_SHARE", 0)
    monkeypatch.setattr(quota, "BUSY_SHARE", 0)
    async with live_run(tmp_path, agent_limits={"files": "1MB"}) as live:
        junk = (await live.join("ann")).workspace / "junk"
        timing = status.Timing()
        disk_quota, backoff = quota.DiskQuota(live.store, Workspaces(live.store).get, "ann"), status.Backoff(timing)
        for _ in range(len(timing.back_off) + 2):
            junk.write_bytes(os.urandom(2 << 20))
            assert backoff.next_action(disk_quota.check()).state != "parked"
            junk.unlink()
            assert disk_quota.check() is None


async def test_endless_output_is_slowed_and_an_endless_line_is_cut(tmp_path):
    flood = "head -c 30000000 /dev/zero | tr '\\0' x; echo; yes | head -n 1000000; exit 3"
    async with spawned(tmp_path, flood, agent_limits={"output": "4200KB"}) as live:
        await until(lambda: any("agent_limits.output" in each for each in warnings(live)))
        await carries_on(live)
        assert live.store.agents.get("flood-1").state == "working"
        assert live.store.folder.transcript("flood-1").stat().st_size < 500_000


@watched
@pytest.mark.parametrize(
    ("limit", "flood"),
    [
        ({"processes": 20}, "for n in $(seq 30); do (setsid sleep 60 &); done; exec sleep 600"),
        ({"memory": "128MB"}, f"for n in 1 2 3 4; do {HOLD_40MB} & done; wait"),
    ],
    ids=["processes", "memory"],
)
async def test_an_agents_processes_are_limited_together(tmp_path, limit, flood):
    async with spawned(tmp_path, flood, agent_limits=limit) as live:
        _, second = await state_becomes(live, "finished")
        assert f"agent_limits.{next(iter(limit))}" in second
        assert len(warnings(live)) == 1
        await carries_on(live)


@watched
@pytest.mark.parametrize("sandbox", ["process", "bubblewrap"])
async def test_a_candidates_processes_are_limited_together_and_shared_pages_count_once(tmp_path, sandbox):
    if sandbox == "bubblewrap" and not shutil.which("bwrap"):
        pytest.skip("Needs bubblewrap")
    forking = """
        import os, time
        def run():
            shared = b"x" * ({shared} << 20)
            for _ in range({children}):
                if not os.fork():
                    own = b"x" * ({own} << 20)
                    time.sleep(60)
            time.sleep({seconds})
            return 3
    """
    async with live_run(tmp_path, sandbox=sandbox, limits={"memory": "128MB", "processes": 20}) as live:
        flood = await live.join("flood")
        for limit, children, own in (("memory", 4, 40), ("processes", 30, 0)):
            result = await flood.submit(forking.format(shared=0, children=children, own=own, seconds=60))
            assert result["status"] == "crashed"
            assert f"limits.{limit}" in result["feedback"]
        assert (await flood.submit(forking.format(shared=50, children=5, own=0, seconds=0.4)))["score"] == 3
        await carries_on(live)
