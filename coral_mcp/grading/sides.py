"""The two sides of a comparison: the candidate, and the baseline, which runs the seed's files. Only one runs at a time.

A restart replaces a side's whole sandbox, since nothing short of that clears every place where code can keep a result.
"""

import secrets
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from typing import IO

import anyio

from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import SandboxError
from coral_mcp.grading.candidate import Candidate, CandidateFailed
from coral_mcp.grading.guest import START_SECONDS, RestartableGuest
from coral_mcp.grading.outcome import GradingAborted, grader_error
from coral_mcp.guest import frames
from coral_mcp.guest.frames import Header
from coral_mcp.sandbox.channel import BadFrame, ChannelClosed
from coral_mcp.sandbox.protocol import Backend, SandboxSpec
from coral_mcp.task.spec import TaskSpec
from coral_mcp.workspace.repository import SeedVersion
from coral_mcp.workspace.snapshots import Files, Snapshots

_WOKE = (
    "Your code ran or ended while it was frozen for the seed's turn. "
    "Leave no timer that sends SIGCONT, and stay within limits.memory and limits.processes."
)
_STARVED_THE_SEED = (
    "The seed's code failed while your code's sandbox existed, and worked without it. "
    "Hold less memory, disk space and processes between calls."
)


class Side(Candidate):
    """A candidate that can be restarted, and held still while the other side runs."""

    _guest: RestartableGuest

    def __init__(
        self,
        guest: RestartableGuest,
        spec: TaskSpec,
        sandbox: SandboxSpec,
        snapshots: Snapshots,
        version: SeedVersion | None,
    ) -> None:
        super().__init__(guest, spec)
        self.has_run = False
        self._sandbox = replace(sandbox, scratch_name=secrets.token_hex(6))
        self._snapshots, self._version = snapshots, version
        self._files: Files = {}
        self._checkpoint: IO[bytes] | None = None

    async def start(self) -> None:
        await self._guest.start(self._sandbox)

    async def stop(self) -> None:
        await self._guest.stop()

    def close(self) -> None:
        if self._checkpoint:
            self._checkpoint.close()

    async def load(self, files: Files) -> None:
        self._files = files
        await self.send_files(files, self._snapshots, self._version)

    async def answer(self, request: Header, payload: bytes) -> tuple[Header, bytes]:
        """Carry out one of the grader's requests. Raises `CandidateFailed`."""
        self.has_run = True
        if request["op"] == "run":
            return await self.run(request["argv"], payload, request["timeout"], request["input"])
        if request["op"] == "call":
            value = await self.call(request["target"], payload, request["input"], timed=request["timed"])
            withheld = self.withheld_message if self.output_is_secret else ""
            return {"op": "value", "seconds": self.last_seconds, "withheld": withheld}, value
        await (self.restart() if request["op"] == "restart" else self._save())
        return {"op": "done"}, b""

    async def hold(self) -> None:
        """Freeze every process until the next request. If one has run since the last `hold`, the grading ends."""
        if self._cause_of_death or not self._guest.is_started:
            return
        with self._on_the_clock():
            if not await self._guest.sandbox.freezer.hold():
                await self._guest.sandbox.wait()  # Raises if it is the back end that died.
                raise self._crashed(_WOKE)

    async def restart(self) -> None:
        await self.stop()
        self._cause_of_death, self._was_called, self._command_output = None, False, 0
        self._sandbox = replace(self._sandbox, host_shared_memory=False)
        await self.start()
        await (self._restore(self._checkpoint) if self._checkpoint else self.load(self._files))

    async def _save(self) -> None:
        """Submitted code may have written these replies, so they are only ever passed to its own next sandbox."""
        with ExitStack() as on_failure:
            try:
                file = on_failure.enter_context(await in_thread(tempfile.TemporaryFile))
                more = True
                while more:
                    request = {"op": "save", "first": not file.tell()}
                    reply, payload = await self._request(request, b"", "saved", "Saving the built files")
                    await in_thread(frames.write, file, {"op": "restore", "entries": reply.get("entries")}, payload)
                    if file.tell() > self._spec.limits.disk:
                        raise self._crashed(f"The built files do not fit. {self._describe_limit('disk')}")
                    more = reply.get("more") is True
            except OSError as error:
                raise SandboxError(f"The built files could not be saved: {error}. Free space, or set TMPDIR.") from None
            on_failure.pop_all()
        self.close()
        self._checkpoint = file

    async def _restore(self, file: IO[bytes]) -> None:
        file.seek(0)
        with suppress(ChannelClosed, BadFrame, TimeoutError), anyio.fail_after(START_SECONDS):
            while frame := await in_thread(_next_frame, file):
                await self._guest.send(*frame)
                if (await self._guest.receive())[0].get("op") != "done":
                    break
            else:
                return
        raise self._crashed("The files that your build left could not be copied to a new sandbox.")


def _next_frame(file: IO[bytes]) -> tuple[Header, bytes] | None:
    try:
        return frames.read(file)
    except EOFError:
        return None


class Baseline:
    """The seed's side. It starts on first use, has a clock of its own, and its failures are the task's fault."""

    def __init__(self, side: Side, candidate: Side, files: Callable[[], Files]) -> None:
        self.files = files
        """Blocks."""
        self._side = side
        self._candidate = candidate
        self._is_started = False

    async def hold(self) -> None:
        try:
            await self._side.hold()
        except GradingAborted as aborted:
            raise _SeedAborted(aborted.outcome.feedback) from None

    async def answer(self, request: Header, payload: bytes) -> tuple[Header, bytes]:
        await self._candidate.hold()
        try:
            reply = await self._answer(request, payload)
        except CandidateFailed as failure:
            if failure.lacked_resources and self._candidate.has_run:
                await self._find_blame(request, payload, failure)
            reply = {"op": "unanswered", "text": _seed_failed(str(failure))}, b""
        await self._candidate.hold()  # The time counts only if the candidate has kept still.
        return reply

    async def _answer(self, request: Header, payload: bytes) -> tuple[Header, bytes]:
        try:
            if not self._is_started:
                self._is_started = True
                await self._side.start()
                await self._side.load(await in_thread(self.files))
            return await self._side.answer(request, payload)
        except GradingAborted as aborted:
            raise _SeedAborted(aborted.outcome.feedback) from None

    async def _find_blame(self, request: Header, payload: bytes, failure: CandidateFailed) -> None:
        """End the grading. A grader error is free, so a candidate must not get one by using up the machine."""
        await self._candidate.stop()
        try:
            await self._answer({"op": "restart"}, b"")
            await self._answer(request, payload)
        except CandidateFailed:
            raise _SeedAborted(str(failure)) from None
        raise GradingAborted("crashed", self._candidate.for_agent(_STARVED_THE_SEED))


def _seed_failed(cause: str) -> str:
    return f"The seed failed as submission.baseline. A candidate would have been told:\n{cause}"


class _SeedAborted(GradingAborted):
    def __init__(self, cause: str) -> None:
        self.outcome = grader_error(_seed_failed(cause))


@asynccontextmanager
async def open_side(
    backend: Backend, sandbox: SandboxSpec, snapshots: Snapshots, version: SeedVersion | None, spec: TaskSpec
) -> AsyncIterator[Side]:
    """A side that has not started. Leaving the context ends whatever sandbox it then has."""
    async with task_group() as tasks:
        guest = RestartableGuest(tasks, backend, max(spec.limits.result, spec.limits.output + 2**20))
        with closing(Side(guest, spec, sandbox, snapshots, version)) as side:
            yield side
        tasks.cancel_scope.cancel()
