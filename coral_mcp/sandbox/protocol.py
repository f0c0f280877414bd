"""The host's side of `coral_mcp.guest.launch.freezer`."""

import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream

from coral_mcp.guest.launch import freezer


class FreezerClient:
    """Stops and continues all of one sandbox. On a sandbox that has ended, its methods do nothing."""

    def __init__(self, send: Callable[[bytes], Awaitable[None]], echoed: Callable[[bytes], Awaitable[None]]) -> None:
        self._send = send
        self._echoed = echoed
        self._held: bytes | None = None

    async def freeze(self) -> None:
        """Return once every thread has stopped. A guest can put that off, so call it under a time limit."""
        self._held = freezer.FREEZE
        await self._order(freezer.FREEZE)

    async def meter(self) -> None:
        """As `freeze`, unless the guest has started processes. Those run on, and `resume` makes up for their work."""
        self._held = freezer.METER
        await self._order(freezer.METER)

    async def resume(self) -> None:
        """The guest goes on after a delay, which is as long as it has worked since `freeze` or `meter`."""
        held, self._held = self._held, None
        if held:
            # A frozen guest can read no request too early, so there is nothing to wait for.
            await self._order(freezer.RESUME if held == freezer.METER else freezer.RESUME_UNACKNOWLEDGED)

    async def _order(self, kind: bytes) -> None:
        order = kind + os.urandom(freezer.ORDER_SIZE - 1)
        with suppress(anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._send(order)
            if kind != freezer.RESUME_UNACKNOWLEDGED:
                await self._echoed(order)


# What every back end provides.


Progress = Callable[[str], None]
"""Takes a line that tells a waiting person what is going on. It may be called from any thread."""


@dataclass(frozen=True)
class Gap:
    """A promise that this set-up cannot keep."""

    promise: Literal["files", "network", "processes", "limits"]
    text: str


@dataclass(frozen=True)
class Program:
    """A command that a sandbox needs on its PATH: installed in an image, or else taken from the host."""

    command: str
    install: tuple[str, ...]
    """Shell lines that install it in an image, as root."""
    hint: str
    """How to install it on the host."""
    needs_node: bool = False
    """An image gets Node and npm first, in a layer that all such programs share."""


@dataclass(frozen=True)
class SystemRecipe:
    """What a task wants below its Python packages. Only Docker can build it; the host can only be checked."""

    image: str | None = None
    dockerfile: Path | None = None
    """All of its folder is the build's context."""
    setup: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    """Commands that must then be on the PATH."""


@dataclass(frozen=True)
class Recipe:
    """What to install. Recipes that differ only in `programs` share the very same Python packages."""

    requirements: tuple[str, ...] = ()
    programs: tuple[Program, ...] = ()
    system: SystemRecipe = SystemRecipe()


@dataclass(frozen=True)
class Environment:
    """An installed recipe. It has `python` and `python3` on its PATH."""

    summary: str
    """One line for agents: the Python version, and each package with its version."""
    location: str
    """An image or a folder. Only the back end that built it reads this and the fields below."""
    path: tuple[str, ...] = ()
    read_only: tuple[Path, ...] = ()
    gaps: tuple[str, ...] = ()
    """For anyone to read: what the recipe asked for and did not get."""


@dataclass(frozen=True)
class Resources:
    memory: int
    disk: int
    """Bytes of scratch space."""
    processes: int
    cpus: float | None = None
    gpus: int = 0
    gpu_ids: tuple[str, ...] = ()
    """Which devices those are, by index or UUID, once a run or a cluster has chosen them."""


@dataclass(frozen=True)
class SandboxSpec:
    """One sandbox. It starts in an empty private scratch folder, and HOME and TMPDIR are scratch too."""

    environment: Environment
    guest: str
    """The module of `coral_mcp.guest` whose `main()` it runs, or `module:function`."""
    resources: Resources
    read_only: tuple[Path, ...] = ()
    """Host folders, seen at the same path, even where they lie inside a hidden one. So are `writable`."""
    writable: tuple[Path, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    listeners: int = 0
    """How many listening loopback sockets the guest gets from `coral_mcp.guest.listeners.inherited()`."""
    for_agent: bool = False
    """Then it keeps its GPUs for an unknown time, so nothing may wait for them."""


@dataclass(frozen=True)
class CachedItem:
    """Something that a back end keeps between runs, or that a killed run left."""

    kind: Literal["image", "container", "environment"]
    name: str
    size: int
    """Bytes. For an image, what it adds to the one that it is built on."""
    last_used: float
    in_use: bool = False


class Sandbox(Protocol):
    """A running guest. Its streams raise anyio's `EndOfStream` and `BrokenResourceError` once it has ended."""

    @property
    def stdin(self) -> ByteSendStream: ...

    @property
    def stdout(self) -> ByteReceiveStream: ...

    @property
    def stderr(self) -> ByteReceiveStream:
        """Keep reading this too, or the guest may block."""

    @property
    def freezer(self) -> FreezerClient:
        """Use it only while nothing reads `stdout`, which may carry its acknowledgements."""

    async def wait(self) -> int:
        """The exit code, or 128 plus the signal. When the guest ends, so does all that it started.

        Raises `SandboxError` if the back end itself was lost.
        """


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def gaps(self) -> tuple[Gap, ...]: ...

    async def prepare(self, recipe: Recipe, progress: Progress) -> Environment:
        """Install a recipe, or find it in the cache. A failure raises `SandboxError` and is not remembered."""

    def start(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        """Leaving the context, even by cancellation, kills the guest and every descendant."""

    async def close(self) -> None:
        """Remove whatever sandboxes of this owner are left, and let go of the back end."""
