"""The gateway and the egress proxy on loopback, between real HTTP clients and a server that a test controls."""

import json
import os
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import httpx2
from anyio.abc import SocketAttribute

from coral_mcp.gateway.client import Gateway, Traffic
from coral_mcp.gateway.credentials import Credential
from coral_mcp.gateway.meter import Meter
from coral_mcp.gateway.prices import Prices
from coral_mcp.gateway.providers import Provider
from coral_mcp.run.create import create_run
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from tests.support.runs import write_task

KEY = "dummy-key-of-the-host"
PATHS = {
    "anthropic": ("/v1/messages", "/v1/messages/count_tokens"),
    "openai": ("/responses", "/chat/completions", "/batches"),
    "gemini": ("/v1beta/models/*",),
}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(self)
        with suppress(ConnectionError):
            self.server.answer(self)

    do_GET = do_CONNECT = do_POST  # noqa: N815

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def wait_for_hang_up(self):
        self.rfile.read(1)

    def log_message(self, *arguments):
        pass


@contextmanager
def http_server(answer=lambda request: request.reply(b"first")):
    """Tests may replace `answer`. `seen` holds the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.seen, server.answer, server.url = [], answer, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def without_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def stream(*events):
    return "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events).encode()


def new_store(folder, **settings):
    store = Store(create_run(load_task(str(write_task(folder / "task", **settings))), folder / "run"))
    for name, brand in (("one", "red"), ("two", "red"), ("three", "blue")):
        store.agents.add(name, store.tasks.first(), brand=brand, spawned=True)
        store.agents.set_workspace(name, store.tasks.first(), folder / name)
    return store


@asynccontextmanager
async def listening(service):
    async def serve(connection):
        async with connection:
            await service(connection)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, serve)
        yield listener.extra(SocketAttribute.local_port)
        group.cancel_scope.cancel()


def credential_at(url, wire="anthropic"):
    variables = {"key_variable": "A_KEY", "url_variable": "A_BASE_URL"}
    provider = Provider(wire=wire, default_url=url, header="x-api-key", paths=PATHS[wire], **variables)
    return Credential(provider, httpx2.URL(url), KEY)


@asynccontextmanager
async def agent_client(store, url, wire="anthropic", *, name="one", prices=None, web=False):
    """`client.replies` holds what the gateway reported."""
    credential, traffic = credential_at(url, wire), Traffic()
    meter = Meter(store, store.agents.get(name), credential.provider, Prices(prices or {}), web=web)
    async with credential.client() as upstream:
        gateway = Gateway(credential, upstream, traffic, meter)
        options = {"headers": {"x-api-key": gateway.placeholder}, "trust_env": False, "verify": False, "timeout": 30}
        async with (
            listening(gateway.serve) as port,
            httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", **options) as client,
        ):
            client.replies = []
            with traffic.listening(client.replies.append):
                yield client
