"""The gateway between a real HTTP client and an endpoint on loopback."""

import socket
import threading

import anyio
import pytest

from coral_mcp.gateway.faults import ModelReply
from tests.support.gateways import KEY, agent_client, http_server, new_store, without_proxies

pytestmark = pytest.mark.anyio

ASK = b'{"model":  "m"}'


@pytest.fixture
def store(tmp_path):
    with new_store(tmp_path) as store:
        yield store


@pytest.fixture
def endpoint(monkeypatch):
    without_proxies(monkeypatch)
    with http_server(lambda request: request.reply(b"first", retry_after="7")) as server:
        yield server


async def raw(client, request_line):
    head = f"{request_line} HTTP/1.1\r\nhost: x\r\nx-api-key: {client.headers['x-api-key']}\r\n"
    async with await anyio.connect_tcp("127.0.0.1", client.base_url.port) as link:
        await link.send(f"{head}content-length: {len(ASK)}\r\n\r\n".encode() + ASK)
        return int((await link.receive()).split()[1])


async def test_a_model_request_goes_unchanged_to_the_endpoint_with_the_real_key(store, endpoint):
    async with agent_client(store, f"{endpoint.url}/team/") as client:
        headers = {"anthropic-beta": "x", "authorization": "Bearer mine", "host": "other.test"}
        reply = await client.post("/v1/messages?beta=true", content=ASK, headers=headers)
    (seen,) = endpoint.seen
    assert (seen.path, seen.body, seen.headers.get_all("x-api-key")) == ("/team/v1/messages?beta=true", ASK, [KEY])
    assert (seen.headers["anthropic-beta"], seen.headers["authorization"]) == ("x", None)
    assert endpoint.url.endswith(seen.headers["host"])
    assert (reply.status_code, reply.text, reply.headers["retry-after"]) == (200, "first", "7")


async def test_a_reply_streams_and_a_hang_up_stops_it_at_the_endpoint(store, endpoint):
    hung_up = threading.Event()
    endpoint.answer = lambda request: (request.reply(b"first"), request.wait_for_hang_up(), hung_up.set())
    async with agent_client(store, endpoint.url) as client:
        async with client.stream("POST", "/v1/messages", content=ASK) as reply:
            assert await anext(reply.stream.__aiter__()) == b"first"
        assert await anyio.to_thread.run_sync(hung_up.wait, 20)


async def test_only_model_paths_are_passed_on(store, endpoint):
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
    async with agent_client(store, endpoint.url) as client:
        assert {line: await raw(client, line) for line in refused} == dict.fromkeys(refused, 403)
        assert await raw(client, "no request at all") == 400
        assert not endpoint.seen
        assert await raw(client, "POST /v1/messages/count_tokens") == 200
    assert not store.spend.subtotals(in_flight=True)


async def test_a_request_without_this_agents_placeholder_is_refused(store, endpoint):
    async with agent_client(store, endpoint.url) as client, agent_client(store, endpoint.url) as peer:
        reply = await client.post("/v1/messages", headers={"x-api-key": peer.headers["x-api-key"]})
    assert (reply.status_code, endpoint.seen, client.replies) == (401, [], [])


async def test_an_error_reaches_the_agent_and_the_supervisor_without_the_key_and_costs_nothing(store, endpoint):
    endpoint.answer = lambda request: request.reply(f"bad key {KEY}".encode(), 429, retry_after="7")
    async with agent_client(store, endpoint.url) as client:
        reply = await client.post("/v1/messages", content=ASK)
    assert (reply.status_code, reply.text) == (429, "bad key [key]")
    assert client.replies == [ModelReply(429, "m", "bad key [key]", retry_after=7)]
    assert not store.spend.subtotals(in_flight=True)


async def test_the_key_follows_no_redirect(store, endpoint):
    endpoint.answer = lambda request: request.reply(b"", 307, location="/elsewhere")
    async with agent_client(store, endpoint.url) as client:
        reply = await client.post("/v1/messages", content=ASK)
    assert (reply.status_code, len(endpoint.seen)) == (307, 1)


async def test_an_oversized_request_is_refused_by_name(store, endpoint):
    async with agent_client(store, endpoint.url) as client:
        reply = await client.post("/v1/messages", content=bytes(33 << 20))
    assert (reply.status_code, endpoint.seen) == (413, [])
    assert "32 MB" in reply.text


async def test_an_endpoint_that_is_down_gives_an_error_with_the_fix_and_costs_nothing(store):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with agent_client(store, f"http://127.0.0.1:{deaf.getsockname()[1]}") as client:
            reply = await client.post("/v1/messages", content=ASK)
    assert [reply.status_code] == [each.status for each in client.replies] == [502]
    assert "A_BASE_URL" in reply.json()["error"]["message"]
    assert not store.spend.subtotals(in_flight=True)


@pytest.mark.parametrize("remote", [True, False])
async def test_the_hosts_proxy_carries_requests_unless_the_endpoint_is_on_loopback(
    store, endpoint, monkeypatch, remote
):
    monkeypatch.setenv("HTTP_PROXY", endpoint.url)
    async with agent_client(store, "http://model.invalid" if remote else endpoint.url) as client:
        await client.post("/v1/messages", content=ASK)
    assert endpoint.seen[0].path == ("http://model.invalid/v1/messages" if remote else "/v1/messages")
