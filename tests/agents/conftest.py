import secrets
from contextlib import asynccontextmanager

import pytest

from coral_mcp.agents import runner, sandbox, status, watchdogs
from coral_mcp.sandbox.backends import open_backend
from coral_mcp.sandbox.protocol import Recipe
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support.bench import Bench


@pytest.fixture
async def bench(tmp_path, monkeypatch):
    @asynccontextmanager
    async def open_station(site, name, kit):
        async with sandbox.open_sandbox(site, name, kit) as opened:
            bench.stations[name] = opened
            yield opened

    monkeypatch.setattr(status, "BACK_OFF", (0.01, 0.02))
    monkeypatch.setattr(status, "OUTAGE_PAUSES", (0.01, 0.02))
    monkeypatch.setattr(watchdogs, "CONFIRM_SECONDS", 0.05)
    monkeypatch.setattr(runner, "open_station", open_station)
    folder = RunFolder.new("test", tmp_path / "run")
    backend = await open_backend("process", secrets.token_hex(8), [folder.path])
    with Store(folder) as store:
        bench = Bench(store, backend, await backend.prepare(Recipe(), lambda line: None))
        yield bench
    await backend.close()
