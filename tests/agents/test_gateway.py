"""The gateway between a real HTTP client and an endpoint on loopback."""

import os
import socket
import threading
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import httpx2
import pytest
from anyio.abc import SocketAttribute

from coral_mcp.agents import gateway as gateway_module
from coral_mcp.agents.brands import load_brand
from coral_mcp.agents.credentials import find_credential
from coral_mcp.agents.gateway import Gateway

pytestmark = pytest.mark.anyio

KEY = "dummy-key-of-the-host"


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.seen.append((self.path, self.headers, body))
        self.send_response({b"refuse": 401, b"redirect": 307}.get(body, 200))
        self.send_header("retry-after", "7")
        self.send_header("location", "/elsewhere")
        self.end_headers()
        self.wfile.write(f"bad key {KEY}".encode() if body == b"refuse" else b"first")
        if body == b"endless" and not self.rfile.read(1):
            self.server.hung_up.set()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def endpoint(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.seen, server.hung_up = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{server.url}/team/")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@asynccontextmanager
async def agent_client():
    credential = find_credential("claude-code", load_brand("claude-code").credential)
    listening = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listening, credential.client() as upstream, anyio.create_task_group() as group:
        gateway = Gateway(credential, upstream)

        async def serve(stream):
            async with stream:
                await gateway.serve(stream)

        group.start_soon(listening.serve, serve)
        url = f"http://127.0.0.1:{listening.extra(SocketAttribute.local_port)}"
        headers = {"x-api-key": gateway.placeholder}
        async with httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False, verify=False) as client:
            yield client
        group.cancel_scope.cancel()


async def raw(client, request_line):
    key = client.headers["x-api-key"]
    async with await anyio.connect_tcp("127.0.0.1", client.base_url.port) as link:
        await link.send(f"{request_line} HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\n\r\n".encode())
        return int((await link.receive()).split()[1])


async def test_a_model_request_goes_to_the_endpoint_with_the_real_key(endpoint):
    async with agent_client() as client:
        headers = {"anthropic-beta": "x", "authorization": "Bearer mine", "host": "other.test"}
        reply = await client.post("/v1/messages?beta=true", content=b"{}", headers=headers)
    ((path, headers, body),) = endpoint.seen
    assert (path, body, headers.get_all("x-api-key")) == ("/team/v1/messages?beta=true", b"{}", [KEY])
    assert (headers["anthropic-beta"], headers["authorization"]) == ("x", None)
    assert endpoint.url.endswith(headers["host"])
    assert (reply.status_code, reply.text, reply.headers["retry-after"]) == (200, "first", "7")


async def test_a_reply_streams_and_a_hang_up_stops_it_at_the_endpoint(endpoint):
    async with agent_client() as client:
        async with client.stream("POST", "/v1/messages", content=b"endless") as reply:
            assert await anext(reply.stream.__aiter__()) == b"first"
        assert await anyio.to_thread.run_sync(endpoint.hung_up.wait, 20)


async def test_only_model_paths_are_passed_on(endpoint):
    refused = [
        "GET /v1/messages",
        "POST /v1/files",
        "POST /v1/messages/batches",
        "POST /v1/messages/../files",
        "POST /v1/messages%2f..%2ffiles",
        "POST /v1/messages?a=/../files",
        f"POST {endpoint.url}/v1/messages",
        f"POST //127.0.0.1:{endpoint.server_port}/v1/messages",
        f"CONNECT 127.0.0.1:{endpoint.server_port}",
        "HEAD /",
    ]
    async with agent_client() as client:
        assert {line: await raw(client, line) for line in refused} == dict.fromkeys(refused, 403)
        assert await raw(client, "no request at all") == 400
        assert not endpoint.seen
        assert await raw(client, "POST /v1/messages/count_tokens") == 200


async def test_a_request_without_this_agents_placeholder_is_refused(endpoint):
    async with agent_client() as client, agent_client() as peer:
        reply = await client.post("/v1/messages", headers={"x-api-key": peer.headers["x-api-key"]})
    assert (reply.status_code, endpoint.seen) == (401, [])


async def test_an_error_that_quotes_the_key_reaches_the_agent_without_it(endpoint):
    async with agent_client() as client:
        reply = await client.post("/v1/messages", content=b"refuse")
    assert (reply.status_code, reply.text) == (401, "bad key [key]")


async def test_the_key_follows_no_redirect(endpoint):
    async with agent_client() as client:
        reply = await client.post("/v1/messages", content=b"redirect")
    assert (reply.status_code, len(endpoint.seen)) == (307, 1)


async def test_an_oversized_request_is_refused_by_name(endpoint, monkeypatch):
    monkeypatch.setattr(gateway_module, "MAX_REQUEST", 1024)
    async with agent_client() as client:
        reply = await client.post("/v1/messages", content=bytes(1 << 20))
    assert (reply.status_code, endpoint.seen) == (413, [])
    assert "1 KB" in reply.text


async def test_an_endpoint_that_is_down_gives_an_error_with_the_fix(endpoint, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        async with agent_client() as client:
            reply = await client.post("/v1/messages")
    assert reply.status_code == 502
    assert "ANTHROPIC_BASE_URL" in reply.json()["error"]["message"]


@pytest.mark.parametrize("remote", [True, False])
async def test_the_hosts_proxy_carries_requests_unless_the_endpoint_is_on_loopback(endpoint, monkeypatch, remote):
    monkeypatch.setenv("HTTP_PROXY", endpoint.url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://model.invalid" if remote else endpoint.url)
    async with agent_client() as client:
        await client.post("/v1/messages")
    assert endpoint.seen[0][0] == ("http://model.invalid/v1/messages" if remote else "/v1/messages")
