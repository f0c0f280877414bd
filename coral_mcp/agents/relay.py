"""The host's end of `coral_mcp.guest.relay`, which starts the CLI in the sandbox and carries its connections.

Everything travels as frames over the sandbox's standard streams. The agent can take the relay over, so no frame is
trusted.
"""

import json
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import anyio
from anyio.abc import ByteStream, TaskGroup

from coral_mcp import text
from coral_mcp.errors import SandboxError
from coral_mcp.gateway.exchange import HUNG_UP
from coral_mcp.guest.frames import Header
from coral_mcp.guest.relay import MAX_LINE, Launch
from coral_mcp.guest.tunnels import CHUNK, MAX_CONNECTIONS, WINDOW
from coral_mcp.sandbox.channel import BadFrame, Channel, ChannelClosed
from coral_mcp.sandbox.protocol import ExceededLimit, Sandbox

Service = Callable[[ByteStream], Awaitable[None]]
"""Serves one connection to one of a sandbox's listeners."""
Send = Callable[[Header, bytes], Awaitable[None]]
OnLine = Callable[[str, str], Awaitable[None]]
"""Takes `stdout` or `stderr`, and a line. The relay waits for it, so a flood of output slows only its source."""
Throttle = Callable[[int], Awaitable[None]]
"""Takes the cost in bytes of what the sandbox has just sent, and sleeps if that exceeds its rate limit."""
LINE_COST = 4096
"""The minimum cost of a line in bytes, since a short line takes as much work as one of this length."""
_FRAME_COST = 256
_READY_SECONDS = 60
_SIGNAL_SECONDS = 10


class Tunnel(ByteStream):
    """One connection from the sandbox. It has no half-closed state, which HTTP clients do not need."""

    def __init__(self, number: int, send: Send) -> None:
        self.scope = anyio.CancelScope()
        self._number = number
        self._send = send
        self._arrived, self._incoming = anyio.create_memory_object_stream[bytes](WINDOW)
        self._acknowledged, self._credit = anyio.create_memory_object_stream[None](WINDOW)
        self._rest = b""
        for _ in range(WINDOW):
            self._acknowledged.send_nowait(None)

    def handle(self, kind: str, payload: bytes) -> None:
        """Take a frame from the guest, without ever waiting."""
        try:
            if kind == "close":
                self._arrived.close()
                self._acknowledged.close()
            elif kind == "ack":
                with suppress(anyio.ClosedResourceError):  # It can arrive after the guest has closed its side.
                    self._acknowledged.send_nowait(None)
            elif 0 < len(payload) <= CHUNK:
                self._arrived.send_nowait(payload)
            else:
                raise BadFrame
        except (anyio.WouldBlock, anyio.ClosedResourceError) as error:
            raise BadFrame from error

    async def receive(self, max_bytes: int = CHUNK) -> bytes:
        if not self._rest:
            self._rest = await self._incoming.receive()
            await self._send({"type": "ack", "id": self._number}, b"")
        data, self._rest = self._rest[:max_bytes], self._rest[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        for start in range(0, len(item), CHUNK):
            try:
                await self._credit.receive()
            except anyio.EndOfStream:
                raise anyio.BrokenResourceError from None
            await self._send({"type": "data", "id": self._number}, item[start : start + CHUNK])

    async def send_eof(self) -> None:
        self.scope.cancel()

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        for stream in (self._arrived, self._incoming, self._acknowledged, self._credit):
            stream.close()


@dataclass
class _Child:
    on_line: OnLine
    ended: anyio.Event
    code: int | None = None
    connectable: bool = True


@dataclass(frozen=True)
class JobSupport:
    """What background jobs need of a relay. A service is named by its index."""

    on_report: Callable[[bytes], Awaitable[None]]
    proxy: int
    """The egress proxy. It is served between turns too, so that a job's download continues."""
    model: int | None
    """The gateway. A request to it tells the guest that the CLI's turn is not over."""


async def _no_throttle(cost: int) -> None:
    pass


async def _within(scope: anyio.CancelScope, work: Callable[[], Awaitable[None]]) -> None:
    with scope:
        await work()


class Relay:
    """Runs one child at a time, and serves connections only while that child runs, except for the jobs' proxy."""

    def __init__(
        self,
        sandbox: Sandbox,
        services: Sequence[Service],
        group: TaskGroup,
        throttle: Throttle,
        jobs: JobSupport | None,
    ) -> None:
        self.ports: list[int] = []
        """The ports of the sandbox's listeners, one for each service."""
        self.scratch = ""
        self.guest_command: list[str] = []
        """The command that runs a guest program in the sandbox, when that program's name is appended."""
        self.lost: str | None = None
        """Why the relay stopped working, if it has."""
        self._sandbox = sandbox
        self._channel = Channel(sandbox, MAX_LINE)
        self._services = services
        self._group = group
        self._throttle = throttle
        self._jobs = jobs
        self._persistent: set[int] = set()
        """The tunnels that stay open when the child ends."""
        self._outgoing, self._to_write = anyio.create_memory_object_stream[tuple[Header, bytes]]()
        self._tunnels: dict[int, Tunnel] = {}
        self._serving = 0
        self._child: _Child | None = None
        self._ready = anyio.Event()
        self._stderr_tail = b""

    @classmethod
    @asynccontextmanager
    async def over(
        cls,
        sandbox: Sandbox,
        services: Sequence[Service],
        throttle: Throttle = _no_throttle,
        jobs: JobSupport | None = None,
    ) -> AsyncIterator["Relay"]:
        """If the relay fails to start, it is yielded with `lost` already set."""
        async with anyio.create_task_group() as group:
            relay = cls(sandbox, services, group, throttle, jobs)
            with relay._outgoing, relay._to_write, ExitStack() as closing:
                # Shielded until the caller's block ends, so that a cancelled caller can still stop its child.
                for work in (relay._read, relay._write, relay._read_stderr):
                    scope = anyio.CancelScope(shield=True)
                    closing.callback(scope.cancel)
                    group.start_soon(_within, scope, work)
                with anyio.move_on_after(_READY_SECONDS) as waited:
                    await relay._ready.wait()
                if waited.cancelled_caught:
                    relay._mark_lost("its relay did not answer")
                yield relay
                group.cancel_scope.cancel()

    @property
    def passed_limit(self) -> ExceededLimit | None:
        return self._sandbox.exceeded_limit()

    async def run(self, launch: Launch, on_line: OnLine, on_start: Callable[[], None] | None = None) -> int | None:
        """The child's exit code, or None if the relay was lost. With `on_start`, it takes input from that call on."""
        if self.lost:
            return None
        self._sandbox.monitor_limits()
        self._child = child = _Child(on_line, anyio.Event())
        header = {"type": "start", "input": on_start is not None, "model": self._jobs.model if self._jobs else None}
        await self._send(header, json.dumps(launch).encode())
        if on_start:
            on_start()
        await child.ended.wait()
        return child.code

    async def write(self, data: bytes) -> None:
        await self._send({"type": "input"}, data)

    async def close_input(self) -> None:
        await self.write(b"")

    def disconnect(self) -> None:
        """Cut the child off from the run and its model, and leave it running."""
        if self._child:
            self._disconnect(self._child)

    async def interrupt(self, first_signal: signal.Signals, grace: float = _SIGNAL_SECONDS) -> None:
        """Disconnect the child first, so that no reply is lost on its way to it. Then signal it, then kill it."""
        if (child := self._child) is None:
            return
        self._disconnect(child)
        for number in (first_signal, signal.SIGKILL):
            with anyio.move_on_after(grace):
                await self._send({"type": "signal", "number": int(number)}, b"")
                await child.ended.wait()
                return
        self._mark_lost("its relay did not end the CLI when told to")

    def _disconnect(self, child: _Child) -> None:
        child.connectable = False
        for number in self._tunnels.keys() - self._persistent:
            self._tunnels[number].scope.cancel()

    def _end_child(self, code: int | None) -> None:
        if child := self._child:
            self._child, child.code = None, code
            self._disconnect(child)
            child.ended.set()

    def _mark_lost(self, why: str) -> None:
        self.lost = self.lost or why
        self._to_write.close()
        self._end_child(None)
        self._ready.set()

    async def _send(self, header: Header, payload: bytes) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._outgoing.send((header, payload))

    async def _write(self) -> None:
        """One task writes every frame, so that cancelling a connection never leaves half of one behind."""
        with suppress(anyio.ClosedResourceError):
            async for header, payload in self._to_write:
                with suppress(ChannelClosed):  # The reader gets the same error, after the last lines.
                    await self._channel.send(header, payload)

    async def _read(self) -> None:
        try:
            while not self.lost:
                await self._handle(*await self._channel.receive())
        except BadFrame:
            self._mark_lost("its relay broke the protocol")
        except ChannelClosed:
            self._mark_lost(await self._why_closed())

    async def _why_closed(self) -> str:
        why = "its sandbox ended"
        try:
            with anyio.move_on_after(_SIGNAL_SECONDS):
                why += f" with code {await self._sandbox.wait()}"
        except SandboxError as error:
            return f"{why}: {error}"
        last_line = self._stderr_tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"{why}: {text.one_line(last_line)}" if last_line else why

    async def _read_stderr(self) -> None:
        with suppress(*HUNG_UP):
            async for data in self._sandbox.stderr:
                self._stderr_tail = (self._stderr_tail + data)[-2000:]
                await self._throttle(max(len(data), _FRAME_COST))

    async def _handle(self, header: Header, payload: bytes) -> None:
        match header:
            case {"type": "ready", "ports": list(ports), "scratch": str(scratch)} if not self._ready.is_set():
                self.ports, self.scratch = ports, scratch  # Sent before any code of the agent's has run.
                self.guest_command = header.get("guest", [])
                self._ready.set()
            case {"type": "line", "stream": "stdout" | "stderr" as stream}:
                if self._child:
                    await self._child.on_line(stream, payload.decode(errors="replace").rstrip("\r\n"))
                await self._throttle(max(len(payload), LINE_COST))
            case {"type": "exit", "code": int(code)} if 0 <= code < 256:
                self._end_child(code)
                await self._throttle(_FRAME_COST)
            case {"type": "job"}:
                if self._jobs:
                    await self._jobs.on_report(payload)
                await self._throttle(max(len(payload), LINE_COST))
            case {"type": "open", "id": int(number), "listener": int(index)} if 0 <= index < len(self._services):
                self._open(number, index)
                await self._throttle(_FRAME_COST)
            case {"type": "data" | "ack" | "close" as kind, "id": int(number)}:
                if tunnel := self._tunnels.get(number):
                    tunnel.handle(kind, payload)
                else:
                    await self._throttle(max(len(payload), _FRAME_COST))
            case _:
                raise BadFrame

    def _open(self, number: int, index: int) -> None:
        # The guest keeps to the limit, but may open a connection just before the previous one is released.
        if number in self._tunnels or self._serving >= 2 * MAX_CONNECTIONS:
            raise BadFrame
        tunnel = self._tunnels[number] = Tunnel(number, self._send)
        if self._jobs and index == self._jobs.proxy:
            self._persistent.add(number)
        elif not (self._child and self._child.connectable):
            tunnel.scope.cancel()
        self._serving += 1
        self._group.start_soon(self._serve, number, tunnel, self._services[index])

    async def _serve(self, number: int, tunnel: Tunnel, service: Service) -> None:
        try:
            with tunnel.scope:
                await anyio.lowlevel.checkpoint()
                await service(tunnel)
        finally:
            del self._tunnels[number]
            self._persistent.discard(number)
            tunnel.close()
        await self._send({"type": "close", "id": number}, b"")
        self._serving -= 1
