"""The egress proxy, with a fake resolver, against servers that these tests start on loopback."""

from contextlib import asynccontextmanager, suppress
from functools import partial
from ipaddress import ip_address

import anyio
import pytest

from coral_mcp.analysis.results import Results
from coral_mcp.analysis.views import Views
from coral_mcp.cli import output
from coral_mcp.gateway.allowlist import Allowlist
from coral_mcp.gateway.egress import EgressProxy
from coral_mcp.gateway.exchange import HUNG_UP
from coral_mcp.store.events import MAX_REFUSAL_KINDS
from tests.support.gateways import http_server, listening, new_store, without_proxies

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(tmp_path):
    with new_store(tmp_path) as store:
        yield store


@pytest.fixture
def site(monkeypatch):
    without_proxies(monkeypatch)
    with http_server() as server:
        yield server


@asynccontextmanager
async def proxy(store, *allowed, web=False):
    """Names that end in `.test` are this machine's loopback, and all others are unknown."""

    async def resolve(name):
        ask.looked_up.append(name)
        return [ip_address("127.0.0.1")] if name.endswith(".test") else []

    async def ask(request):
        answer = b""
        async with await anyio.connect_tcp("127.0.0.1", port) as link:
            await link.send(request.encode())
            with suppress(*HUNG_UP), anyio.fail_after(20):
                while not answer.endswith(b"}}"):
                    answer += await link.receive()
        return answer.decode()

    ask.looked_up = []
    egress = EgressProxy(Allowlist(web=web).plus(allowed), partial(store.refusals.add, "one"), resolve)
    async with listening(egress.serve) as port:
        yield ask


def get(address):
    return f"GET {address} HTTP/1.1\r\nhost: other.test\r\nproxy-authorization: mine\r\n\r\n"


def connect(target):
    return f"CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n\r\n"


async def test_a_named_host_is_reached_by_plain_http_and_by_a_tunnel_with_one_look_up_each(store, site):
    target = f"docs.test:{site.server_port}"
    async with proxy(store, target) as ask:
        posted = await ask(f"POST http://{target}/a?b HTTP/1.1\r\nhost: other.test\r\ncontent-length: 2\r\n\r\nhi")
        tunnelled = await ask(connect(target) + get("/inside"))
    assert posted.endswith("first")
    assert tunnelled.startswith("HTTP/1.1 200")
    assert tunnelled.endswith("first")
    assert [(each.path, each.body) for each in site.seen] == [("/a?b", b"hi"), ("/inside", b"")]
    assert (site.seen[0].headers["host"], ask.looked_up) == (target, ["docs.test"] * 2)


async def test_by_default_nothing_is_reached_or_even_looked_up(store, site):
    async with proxy(store) as ask:
        for request in (get(site.url), connect(f"docs.test:{site.server_port}")):
            assert (await ask(request)).startswith("HTTP/1.1 403")
    assert (site.seen, ask.looked_up) == ([], [])


async def test_neither_the_web_nor_a_wildcard_opens_loopback(store, site):
    async with proxy(store, "*.docs.test", web=True) as ask:
        for host in ("a.docs.test", "127.0.0.1", "2130706433", "[::ffff:127.0.0.1]"):
            assert (await ask(connect(f"{host}:{site.server_port}"))).startswith("HTTP/1.1 403")
    assert not site.seen
    assert "not public" in store.refusals.all()[-1].reason


async def test_refusals_show_in_status_and_cannot_flood_the_log(store, site):
    async with proxy(store) as ask:
        for number in [*range(MAX_REFUSAL_KINDS + 5), 0, 0]:
            await ask(connect(f"h{number}.test:{site.server_port}"))
    assert len([each for each in store.events.after(0) if each.kind == "refusal"]) == MAX_REFUSAL_KINDS + 1
    lines = [line for _, line in output.refusal_fields(Views(store, Results).status())]
    assert lines[0].startswith(f"one: h0.test:{site.server_port}, 3 times. It is not allowed; --allow-host h0.test")
    assert lines[1].startswith("one: other targets, 5 times")


async def test_egress_goes_through_the_hosts_proxy_one_checked_request_at_a_time(store, site, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", site.url.replace("//", "//me:p%40ss@"))
    received = bytearray()

    async def record(link):
        async for data in link:
            received.extend(data)
            await link.send(b"HTTP/1.1 200 OK\r\n\r\n}}")

    async with proxy(store, "docs.invalid", "*.internal") as ask, listening(record) as recorder:
        assert (await ask(connect("docs.invalid:443"))).endswith("first")
        assert (await ask(connect("vault.internal:443"))).startswith("HTTP/1.1 502")
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{recorder}")
        await ask(get("http://docs.invalid/page") + get("http://closed.invalid/"))
    ((path, login),) = [(each.path, each.headers["proxy-authorization"]) for each in site.seen]
    assert (path, login) == ("docs.invalid:443", "Basic bWU6cEBzcw==")
    assert received == b"GET http://docs.invalid/page HTTP/1.1\r\nhost: docs.invalid\r\nconnection: close\r\n\r\n"


@pytest.mark.parametrize("line", ["GET /", "GET ftp://a.test/", "GET http://a.test@b.test/", "CONNECT a.test:0", "?"])
async def test_a_malformed_request_gets_an_error(store, line):
    async with proxy(store, web=True) as ask:
        assert (await ask(f"{line} HTTP/1.1\r\nhost: x\r\n\r\n")).startswith("HTTP/1.1 400")
    assert not ask.looked_up
