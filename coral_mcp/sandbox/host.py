"""What the two back ends that run on the host's own programs have in common."""

import itertools
import math
import os
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing, suppress
from functools import cached_property
from pathlib import Path

import anyio
import anyio.to_thread

from coral_mcp.errors import SandboxError
from coral_mcp.guest.launch.plan import LaunchPlan
from coral_mcp.sandbox import gpus, launcher, monitor, programs, venvs
from coral_mcp.sandbox import mounts as ownership
from coral_mcp.sandbox import mounts as view
from coral_mcp.sandbox.channel import PipeReader, PipeWriter
from coral_mcp.sandbox.monitor import LimitMonitor
from coral_mcp.sandbox.protocol import Environment, FreezerClient, Progress, Recipe, Resources, Sandbox, SandboxSpec
from coral_mcp.sandbox.scratch import SharedScratch

_MEMORY_PER_BLAS_THREAD = 256 << 20
_GRACE_SECONDS = 10


class HostBackend(ABC):
    def __init__(self, hidden: Sequence[Path]) -> None:
        """Blocks, so call it in a thread."""
        self._hidden = view.hidden_paths(hidden)
        self._system = view.system_paths()
        self._staged = launcher.stage_guests()
        self._turn = itertools.count()

    async def prepare(self, recipe: Recipe, progress: Progress) -> Environment:
        environment = await venvs.prepare(recipe.requirements, progress)
        environment = await anyio.to_thread.run_sync(venvs.check_system, environment, recipe.system)
        return await anyio.to_thread.run_sync(programs.add, environment, recipe.programs)

    @abstractmethod
    def start(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]: ...

    @cached_property
    def _gpus(self) -> list[gpus.Gpu]:
        return gpus.installed()

    async def _gpu_access(self, wanted: Resources) -> gpus.GpuAccess:
        if not wanted.gpus:
            return gpus.GpuAccess()
        return await anyio.to_thread.run_sync(lambda: gpus.access(self._gpus, wanted.gpus, wanted.gpu_ids))

    def _mounts(self, spec: SandboxSpec, gpu: gpus.GpuAccess) -> list[view.Mount]:
        base = [*self._system, self._staged, *spec.environment.read_only, *gpu.read_only]
        mounts = view.plan_mounts(spec, self._hidden, base)
        if os.getuid() == 0:
            ownership.return_to_root(mounts, self._hidden)
        return mounts

    @asynccontextmanager
    async def _launch(
        self, wrapper: Sequence[str], spec: SandboxSpec, plan: LaunchPlan, gpu: gpus.GpuAccess
    ) -> AsyncIterator["_Child"]:
        # CUDA maps far more than it uses, which this limit would count. The watch counts only what is used.
        if sys.platform == "linux" and not (gpu.devices and monitor.supported()):
            plan = {**plan, "rlimits": {**plan["rlimits"], "DATA": spec.resources.memory}}
        if spec.resources.cpus and sys.platform == "linux":
            plan = {**plan, "cores": self._cores(spec.resources.cpus)}
        path = dict.fromkeys((*spec.environment.path, *venvs.PATH, *gpu.programs))
        env = {"PATH": ":".join(path), **launcher.variables(plan["scratch"])}
        env |= gpu.variables(others_absent="walls" not in plan)
        env |= {**_blas_threads(spec.resources), **spec.env}
        ours, theirs = socket.socketpair()
        control, far_control = socket.socketpair()
        with ours, control:
            with theirs, far_control:
                python = f"{spec.environment.location}/bin/python"
                plan = {**plan, "lifeline": theirs.fileno(), "control": far_control.fileno()}
                command = [*wrapper, *launcher.command(python, self._staged, spec, plan)]
                child = _Child(command, env, plan, ours, control, spec.resources)
            try:
                await launcher.wait_until_ready(child)
                yield child
            finally:
                with anyio.CancelScope(shield=True):
                    await child.end()

    def _cores(self, cpus: float) -> list[int]:
        """Take turns, so that sandboxes spread over the machine."""
        cores = sorted(os.sched_getaffinity(0))
        return [cores[next(self._turn) % len(cores)] for _ in range(min(math.ceil(cpus), len(cores)))]


def _blas_threads(resources: Resources) -> dict[str, str]:
    """OpenBLAS reserves a buffer for each core, which on a large machine would use up the memory limit."""
    affordable = max(resources.memory // _MEMORY_PER_BLAS_THREAD, 1)
    return {"OPENBLAS_NUM_THREADS": str(affordable)} if affordable < (os.cpu_count() or 1) else {}


class _Child:
    """A launcher. It holds the far end of the lifeline until it exits, and ends the sandbox when ours closes."""

    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        plan: LaunchPlan,
        lifeline: socket.socket,
        control: socket.socket,
        limits: Resources,
    ) -> None:
        self.scratch: SharedScratch | None = None
        self._lifeline = lifeline
        self._waiting = anyio.Lock()
        try:
            with ExitStack() as theirs, ExitStack() as ours:
                stdin, self.stdin = _pipe_in(theirs, ours)
                stdout, self.stdout = _pipe_out(theirs, ours)
                stderr, self.stderr = _pipe_out(theirs, ours)
                orders = ours.enter_context(closing(PipeWriter(os.dup(control.fileno()))))
                self._echoes = ours.enter_context(closing(PipeReader(os.dup(control.fileno()))))
                self._process = subprocess.Popen(
                    command,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    env=env,
                    cwd="/",
                    pass_fds=[plan["lifeline"], plan["control"]],
                    start_new_session=True,
                )
                self._streams = ours.pop_all()
        except (OSError, ValueError) as error:
            raise SandboxError(f"The sandbox did not start: {error}") from error
        self.watch = LimitMonitor(self._process.pid, limits, lambda: lifeline.shutdown(socket.SHUT_WR))
        self.freezer = FreezerClient(orders.send, self._echoed)

    async def _echoed(self, order: bytes) -> None:
        while not (await self._echoes.receive()).endswith(order):
            pass

    async def wait(self) -> int:
        async with self._waiting:
            if self._process.returncode is None:
                await anyio.wait_readable(self._lifeline)
                await _exit_of(self._process)
        code = self._process.returncode
        return code if code >= 0 else 128 - code

    async def end(self) -> None:
        self.watch.close()
        with self._streams:
            with suppress(OSError):  # macOS objects if the far end has closed.
                self._lifeline.shutdown(socket.SHUT_WR)
            with anyio.move_on_after(_GRACE_SECONDS):
                await self.wait()
            if self._process.returncode is None:
                self._process.kill()
                await anyio.to_thread.run_sync(self._process.wait)


async def _exit_of(process: "subprocess.Popen[bytes]") -> None:
    """Without a thread, where the kernel allows."""
    try:
        handle = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        await anyio.to_thread.run_sync(process.wait)
        return
    try:
        await anyio.wait_readable(handle)
    finally:
        os.close(handle)
    process.wait()


def _pipe_in(theirs: ExitStack, ours: ExitStack) -> tuple[int, PipeWriter]:
    reading, writing = os.pipe()
    theirs.callback(os.close, reading)
    return reading, ours.enter_context(closing(PipeWriter(writing)))


def _pipe_out(theirs: ExitStack, ours: ExitStack) -> tuple[int, PipeReader]:
    reading, writing = os.pipe()
    theirs.callback(os.close, writing)
    return writing, ours.enter_context(closing(PipeReader(reading)))
