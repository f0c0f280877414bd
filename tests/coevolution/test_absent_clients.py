"""An outside client takes part in co-evolution only while it is there."""

import anyio
import pytest
from mcp import Client, StdioServerParameters

from tests.support.live import Member, connect
from tests.support.pool import pool_run
from tests.support.runs import COMMAND, environment

pytestmark = pytest.mark.anyio


async def test_a_stdio_client_that_has_left_is_not_waited_for_picked_or_taught_until_it_returns(tmp_path):
    rules = {"plateau": 1, "verify_within": 1, "routing": "broadcast", "lifecycle": False}
    async with pool_run(tmp_path, "a", rules=rules) as pool:
        ann = pool.members["a"]
        flags = ["serve", "--stdio", str(pool.live.task), "--run-dir", str(pool.run.path), "--name", "z"]
        bridge = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *flags], env=environment())

        async def next_dream(score):
            while not pool.open_meeting():
                count = len(pool.outcomes())
                await ann.score(score - count)
                await pool.until(lambda count=count: len(pool.outcomes()) > count)
            return pool.open_meeting()

        async with Client(bridge) as client:
            await Member(client, "z", "", tmp_path).call("read_task")
            assert "z" in (await next_dream(0)).team
        await pool.play(lambda: pool.meeting(1).phase == "verify")
        await ann.score(50, insight="i1")
        await pool.until(lambda: pool.meeting(1).ended)
        assert [bool(pool.lessons(name)) for name in "az"] == [True, False]
        assert list((await next_dream(-100)).team) == ["a"]
        await pool.play(lambda: pool.meeting(2).phase == "verify")
        await (await pool.live.join("z")).call("read_task")
        await ann.score(60, insight="i2")
        await pool.until(lambda: pool.meeting(2).ended)
        assert pool.lessons("z")
        assert "z" in (await next_dream(-200)).team


async def test_an_http_client_that_has_hung_up_and_stays_silent_is_put_in_no_team(tmp_path):
    async with pool_run(tmp_path, "a", rules={"round_every": 1, "step_timeout": 1}) as pool:
        token = pool.run.invite("z").token
        async with connect(name="z", url=pool.live.url, token=token, workspace="") as client:
            await client.call("read_task")
        await anyio.sleep(1.1)
        await pool.members["a"].score(2)
        assert list((await pool.until(lambda: pool.rounds()))[0].team) == ["a"]
