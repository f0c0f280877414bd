"""Both ends of the relay in a real sandbox, and the host's end against a relay that was taken over."""

import hashlib
import secrets
import signal
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
from anyio.abc import SocketAttribute

from coral_mcp.agents.relay import Relay
from coral_mcp.gateway.exchange import pipe_to
from coral_mcp.guest.frames import PREFIX, pack
from coral_mcp.guest.tunnels import CHUNK, MAX_CONNECTIONS, WINDOW
from coral_mcp.sandbox.backends import open_backend
from coral_mcp.sandbox.protocol import Recipe, Resources, SandboxSpec

pytestmark = pytest.mark.anyio

ECHOED = """
import hashlib, socket, sys, threading
from concurrent.futures import ThreadPoolExecutor
def echo(data):
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as link:
        threading.Thread(target=link.sendall, args=(data,)).start()
        return link.makefile("rb").read(len(data))
stuck = socket.create_connection(("127.0.0.1", int(sys.argv[2])))
stuck.settimeout(0.3)
try:
    stuck.sendall(bytes(200 << 20))
except TimeoutError:
    print("held back")
print(hashlib.sha256(echo(bytes(range(256)) * 20_000)).hexdigest())
with ThreadPoolExecutor(8) as pool:
    print(set(pool.map(echo, [b"hello"] * 150)))
"""
STUBBORN = "import signal, time; signal.signal(15, signal.SIG_IGN); print('deaf', flush=True); time.sleep(600)"


def launch(*argv):
    return {"argv": list(map(str, argv)), "guest": None, "cwd": ".", "env": {}, "folders": [], "files": {}}


async def never_reads(stream):
    await anyio.sleep_forever()


async def echo(stream):
    async with stream:
        async for data in stream:
            await stream.send(data)


@asynccontextmanager
async def real_relay(backend_name, *services):
    backend = await open_backend(backend_name, secrets.token_hex(8), [])
    environment = await backend.prepare(Recipe(), lambda line: None)
    spec = SandboxSpec(environment, "relay", Resources(2 << 30, 1 << 26, 512), listeners=len(services))
    try:
        async with backend.start(spec) as sandbox, Relay.over(sandbox, services) as relay:
            yield relay
    finally:
        await backend.close()


async def test_connections_arrive_whole_and_a_stuck_one_holds_up_no_other(backend_name):
    lines = []

    async def keep(stream, line):
        lines.append(line)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as server, anyio.create_task_group() as group:
        group.start_soon(server.serve, echo)
        pipe = partial(pipe_to, server.extra(SocketAttribute.local_address))
        async with real_relay(backend_name, pipe, never_reads) as relay:
            with anyio.fail_after(60):
                code = await relay.run(launch("python", "-c", ECHOED, *relay.ports), keep)
        group.cancel_scope.cancel()
    assert (code, lines) == (0, ["held back", hashlib.sha256(bytes(range(256)) * 20_000).hexdigest(), "{b'hello'}"])


async def test_a_child_that_ignores_the_first_signal_is_killed():
    async with real_relay("process") as relay, anyio.create_task_group() as group:

        async def interrupt(stream, line):
            group.start_soon(relay.interrupt, signal.SIGTERM, 1)

        assert await relay.run(launch("python", "-c", STUBBORN), interrupt) == 128 + signal.SIGKILL


@asynccontextmanager
async def taken_over(*frames):
    """A relay that says these frames once it is told to start, and then neither reads nor says anything."""
    say, said = anyio.create_memory_object_stream(2)
    quiet, stderr = anyio.create_memory_object_stream()

    async def hear(data):
        say.send_nowait(b"".join(frames))
        await anyio.sleep_forever()

    with say, said, quiet, stderr:
        say.send_nowait(pack({"type": "ready", "ports": [1], "scratch": "/tmp"}))
        sandbox = SimpleNamespace(
            stdin=SimpleNamespace(send=hear), stdout=said, stderr=stderr, monitor_limits=lambda: None
        )
        async with Relay.over(sandbox, [never_reads]) as relay:
            with anyio.fail_after(20):
                yield relay


def opening(number=0, listener=0):
    return pack({"type": "open", "id": number, "listener": listener})


HOSTILE = {
    "no frame": [b"\xff" * 64],
    "a huge payload": [PREFIX.pack(2, 1 << 40) + b"{}"],
    "an unknown kind": [pack({"type": ["exit"]})],
    "a second ready": [pack({"type": "ready", "ports": [22], "scratch": "/"})],
    "an absurd exit code": [pack({"type": "exit", "code": 10**40})],
    "a listener that is not there": [opening(listener=-1)],
    "one id twice": [opening(), opening()],
    "too many connections": [opening(number) for number in range(2 * MAX_CONNECTIONS + 1)],
    "data past the window": [opening(), *[pack({"type": "data", "id": 0}, b"x")] * (WINDOW + 1)],
    "an oversized chunk": [opening(), pack({"type": "data", "id": 0}, bytes(CHUNK + 1))],
    "an unearned acknowledgement": [opening(), pack({"type": "ack", "id": 0})],
    "data after the close": [opening(), pack({"type": "close", "id": 0}), pack({"type": "data", "id": 0}, b"x")],
}


@pytest.mark.parametrize("frames", HOSTILE.values(), ids=HOSTILE)
async def test_a_relay_that_breaks_the_protocol_is_given_up(frames):
    async with taken_over(*frames) as relay:
        assert await relay.run(launch("cli"), None) is None
        assert relay.lost == "its relay broke the protocol"


async def test_a_relay_that_ignores_signals_is_given_up():
    async with taken_over(opening()) as relay, anyio.create_task_group() as group:
        group.start_soon(relay.interrupt, signal.SIGTERM, 0.01)
        assert await relay.run(launch("cli"), None) is None
        assert "did not end the CLI" in relay.lost
