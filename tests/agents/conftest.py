import secrets

import pytest

from coral_mcp.sandbox.backends import open_backend
from coral_mcp.sandbox.protocol import Recipe
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support.bench import Bench
from tests.support.gateways import http_server


@pytest.fixture
async def bench(tmp_path):
    folder = RunFolder.new("test", tmp_path / "run")
    backend = await open_backend("process", secrets.token_hex(8), [folder.path])
    with Store(folder) as store:
        bench = Bench(store, backend, await backend.prepare(Recipe(), lambda line: None))
        yield bench
    await backend.close()


@pytest.fixture
def with_gateway(bench):
    with http_server() as endpoint:
        bench.use_endpoint(endpoint)
        yield
