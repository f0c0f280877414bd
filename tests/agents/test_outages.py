"""What is not an agent's doing costs it neither its place nor its conversation."""

import errno

import pytest

from coral_mcp.errors import EngineUnavailable
from coral_mcp.store import disk
from tests.support.bench import BRAND, FlakyBackend
from tests.support.runs import write_files

pytestmark = pytest.mark.anyio


async def test_exits_on_a_full_disk_do_not_park_an_agent(bench, monkeypatch):
    bench.add(*["exit 1"] * 4)
    full = [True] * 4
    monkeypatch.setattr(disk, "is_full", lambda folder: bool(full) and full.pop())
    await bench.supervise()
    assert (bench.agent.state, bench.launches[-1]["conversation"]) == ("finished", "talk-1")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), EngineUnavailable("It has gone.")])
async def test_an_agent_that_cannot_be_prepared_during_an_outage_is_tried_until_it_can(bench, error):
    write_files(bench.store.folder.brands, {"added.yaml": BRAND.model_dump_json(exclude_defaults=True)})
    bench.set_context(backend=FlakyBackend(bench.context.backend, prepare=[error] * 4))
    bench.add(brand="added")
    await bench.supervise()
    assert (bench.agent.state, bench.context.backend.errors["prepare"]) == ("finished", [])
