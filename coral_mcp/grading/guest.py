"""The host's handle on a guest program in a started sandbox: its frames, and what it prints."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
from anyio.abc import TaskGroup, TaskStatus

from coral_mcp.concurrency import task_group
from coral_mcp.errors import SandboxError
from coral_mcp.guest.frames import FLUSHED, Header
from coral_mcp.sandbox.channel import BadFrame, Channel, ChannelClosed
from coral_mcp.sandbox.protocol import Backend, Sandbox, SandboxSpec

KEPT_OUTPUT = 32 * 1024
"""Bytes kept from each end of the output."""
START_SECONDS = 120


class Guest:
    """The guest writes `FLUSHED` among its output before each reply. These markers are counted, and left out."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._head, self._tail = b"", b""
        self._received = self._markers = self._replies = 0
        self._ended = True
        self._output_arrived = anyio.Event()

    def attach(self, sandbox: Sandbox) -> None:
        """Talk to this sandbox. Its output is added to that of any earlier one."""
        self.sandbox = sandbox
        self._channel = Channel(sandbox, self._max_payload)
        self._replies = min(self._replies, self._markers)
        self._ended = False

    async def send(self, header: Header, payload: bytes = b"") -> None:
        await self._channel.send(header, payload)

    async def receive(self) -> tuple[Header, bytes]:
        frame = await self._channel.receive()
        self._replies += 1
        return frame

    async def ready(self) -> None:
        try:
            with anyio.fail_after(START_SECONDS):
                await self.receive()
        except (ChannelClosed, BadFrame, TimeoutError):
            raise SandboxError(f"A sandbox did not start. {await self.output(to_the_end=True)}".strip()) from None

    @property
    def printed(self) -> int:
        """Bytes of output. Markers beyond one for each reply count as output, so that a flood of them is caught."""
        return max(self._received - min(self._markers, self._replies + 1), 0)

    async def wait_for_output_over(self, limit: int) -> None:
        while self.printed <= limit:
            await self._output_arrived.wait()

    async def output(self, *, to_the_end: bool = False) -> str:
        """The start and end of the output. It arrives on another stream than replies, so wait briefly for it."""
        with anyio.move_on_after(0.5):
            while not self._ended and (to_the_end or self._markers < self._replies):
                await self._output_arrived.wait()
        skipped = self._received - self._markers - len(self._head) - len(self._tail)
        gap = f"\n[... {skipped:,} bytes cut ...]\n" if skipped else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")

    async def collect_output(self) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
            async for chunk in self.sandbox.stderr:
                self._received += len(chunk)
                self._markers += chunk.count(FLUSHED)
                data = chunk.replace(FLUSHED, b"")
                room = KEPT_OUTPUT - len(self._head)
                self._head += data[:room]
                self._tail = (self._tail + data[room:])[-KEPT_OUTPUT:]
                self._notify()
        self._ended = True
        self._notify()

    def _notify(self) -> None:
        self._output_arrived.set()
        self._output_arrived = anyio.Event()


class RestartableGuest(Guest):
    """Each of its sandboxes lives in a task of its own, so that one can end without leaving a context."""

    def __init__(self, tasks: TaskGroup, backend: Backend, max_payload: int) -> None:
        super().__init__(max_payload)
        self._tasks = tasks
        self._backend = backend
        self._running: tuple[anyio.CancelScope, anyio.Event] | None = None

    @property
    def is_started(self) -> bool:
        return self._running is not None

    async def start(self, spec: SandboxSpec) -> None:
        running = anyio.CancelScope(), anyio.Event()
        await self._tasks.start(self._keep, spec, *running)
        self._running = running
        await self.ready()

    async def stop(self) -> None:
        """Returns once every process has ended."""
        if self._running:
            await self.output()
            (scope, gone), self._running, self._ended = self._running, None, True
            scope.cancel()
            await gone.wait()

    async def _keep(
        self, spec: SandboxSpec, scope: anyio.CancelScope, gone: anyio.Event, *, task_status: TaskStatus[None]
    ) -> None:
        with scope:
            async with self._backend.start(spec) as sandbox:
                self.attach(sandbox)
                task_status.started()
                await self.collect_output()
                await anyio.sleep_forever()
        gone.set()


class TimeBudget:
    """A time limit that is shared between several calls."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._seconds = seconds
        self.spent = 0.0

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Raises `TimeoutError` when it is used up."""
        start = anyio.current_time()
        try:
            with anyio.fail_after(self._seconds - self.spent):
                yield
        finally:
            self.spent += anyio.current_time() - start


@asynccontextmanager
async def start_guest(backend: Backend, spec: SandboxSpec, max_payload: int) -> AsyncIterator[Guest]:
    async with backend.start(spec) as sandbox, task_group() as tasks:
        guest = Guest(max_payload)
        guest.attach(sandbox)
        tasks.start_soon(guest.collect_output)
        yield guest
        tasks.cancel_scope.cancel()
