"""What is not an agent's doing costs it neither its place nor its conversation."""

import errno

import pytest

from coral_mcp.agents.runner import ImageCache
from coral_mcp.errors import EngineUnavailable
from coral_mcp.store import disk

pytestmark = pytest.mark.anyio


async def test_exits_on_a_full_disk_do_not_park_an_agent(bench, monkeypatch):
    bench.add(*["exit 1"] * 4)
    full = [True] * 4
    monkeypatch.setattr(disk, "is_full", lambda folder: bool(full) and full.pop())
    await bench.supervise()
    assert (bench.agent.state, bench.launches[-1]["conversation"]) == ("finished", "talk-1")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), EngineUnavailable("It has gone.")])
async def test_an_agent_that_cannot_be_started_for_an_outage_is_tried_until_it_can(bench, monkeypatch, error):
    kit_of, errors = ImageCache.of, [error] * 4

    async def failing(*arguments):
        if errors:
            raise errors.pop()
        return await kit_of(*arguments)

    monkeypatch.setattr(ImageCache, "of", failing)
    bench.add()
    await bench.supervise()
    assert (bench.agent.state, errors) == ("finished", [])
