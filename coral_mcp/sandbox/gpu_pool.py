"""Gives each of a run's sandboxes GPUs of its own.

An agent holds its GPUs while it waits for a grade, so enough for one grading are reserved.
"""

import fcntl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace

import anyio

from coral_mcp import text
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import SandboxError
from coral_mcp.sandbox import cache, gpus
from coral_mcp.sandbox.process import gaps_with_gpus
from coral_mcp.sandbox.protocol import Backend, Environment, Gap, Progress, Recipe, Sandbox, SandboxSpec


@dataclass
class _SharedLease:
    ids: tuple[str, ...]
    release: AsyncExitStack
    holders: int = 0


class GpuPool:
    """Wraps a back end. It looks for GPUs only once some are asked for."""

    def __init__(self, inner: Backend) -> None:
        self.name = inner.name
        self._inner = inner
        self.installed: list[gpus.Gpu] | None = None
        self._free: list[str] = []
        self.total = 0
        self.agents_may_go_without = False
        self._reserved = self._held_by_agents = 0
        self._groups: dict[str, _SharedLease] = {}
        self._queue = anyio.Lock()
        self._returned = anyio.Event()

    @property
    def gaps(self) -> tuple[Gap, ...]:
        return gaps_with_gpus(self._inner) if self.total else self._inner.gaps

    async def prepare(self, recipe: Recipe, progress: Progress) -> Environment:
        return await self._inner.prepare(recipe, progress)

    def start(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        """Waits for gradings to give GPUs back. Raises `SandboxError` if agents already hold their whole share."""
        return self._start_with_gpus(spec) if spec.resources.gpus else self._inner.start(spec)

    async def close(self) -> None:
        await self._inner.close()

    async def describe(self) -> str:
        """Describe the machine's GPUs in a sentence. After this, `total` is known."""
        if self.installed is None:
            installed = await in_thread(gpus.installed)
            if self.installed is None:
                self.installed, self._free = installed, [gpu.id for gpu in gpus.usable(installed)]
                self.total = len(self._free)
        return gpus.describe(self.installed)

    async def reserve_for_grading(self, count: int) -> None:
        machine = await self.describe()
        if count > self.total:
            need = f"Each grading needs {text.plural(count, 'GPU')} (limits.gpus)."
            raise SandboxError(f"{need} {machine} Lower limits.gpus, or grade on a cluster with --grade-on.")
        self._reserved = max(self._reserved, count)

    def for_agents(self) -> int:
        return self.total - self._reserved

    def gradings_at_once(self, count: int) -> int:
        """How many gradings of `count` GPUs each can run now."""
        return max((self.total - self._held_by_agents) // count, 1)

    @asynccontextmanager
    async def _start_with_gpus(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        count, machine = spec.resources.gpus, await self.describe()
        held = count if spec.for_agent else 0
        if count > (self.for_agents() - self._held_by_agents if spec.for_agent else self.total):
            if spec.for_agent and self.agents_may_go_without:
                async with self._inner.start(replace(spec, resources=replace(spec.resources, gpus=0))) as sandbox:
                    yield sandbox
                return
            raise SandboxError(
                f"It needs {text.plural(count, 'GPU')}. {machine} "
                f"Agents have {self._held_by_agents}, and grading keeps {self._reserved}."
            )
        self._held_by_agents += held
        try:
            async with self._group_lease(spec.gpu_group, count) if spec.gpu_group else self._lease(count) as ids:
                placed = replace(spec, resources=replace(spec.resources, gpu_ids=ids))
                async with self._inner.start(placed) as sandbox:
                    yield sandbox
        finally:
            self._held_by_agents -= held

    @asynccontextmanager
    async def _group_lease(self, group: str, count: int) -> AsyncIterator[tuple[str, ...]]:
        """It lasts until the group's last sandbox ends. A group starts its sandboxes one at a time."""
        if group not in self._groups:
            release = AsyncExitStack()
            self._groups[group] = _SharedLease(await release.enter_async_context(self._lease(count)), release)
        lease = self._groups[group]
        lease.holders += 1
        try:
            yield lease.ids
        finally:
            lease.holders -= 1
            if not lease.holders:
                await self._groups.pop(group).release.aclose()

    @asynccontextmanager
    async def _lease(self, count: int) -> AsyncIterator[tuple[str, ...]]:
        with ExitStack() as locks:
            async with self._queue:  # First come, first served, so that a request for several is not starved.
                while len(self._free) < count:
                    await self._returned.wait()
                ids = await in_thread(lambda: locks.enter_context(_least_used(list(self._free), count)))
                self._free = [each for each in self._free if each not in ids]
            try:
                yield ids
            finally:
                self._free += ids
                self._returned.set()
                self._returned = anyio.Event()


@contextmanager
def _least_used(free: Sequence[str], count: int) -> Iterator[tuple[str, ...]]:
    """Choose GPUs, preferring those that none of this user's other runs holds, and lock a file for each. Blocks."""
    with ExitStack() as files:
        unused: list[str] = []
        for name in free:
            if len(unused) < count:
                with cache.writing():
                    lock = files.enter_context((cache.folder("gpus") / cache.digest(name)).open("a"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError:
                    continue
                unused.append(name)
        yield tuple(dict.fromkeys([*unused, *free]))[:count]
