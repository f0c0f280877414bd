"""The host's side of the candidate sandbox: its files, clock and limits, and what an agent may learn of a failure."""

import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain

import anyio

from coral_mcp import text
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import SandboxError
from coral_mcp.grading.guest import START_SECONDS, Guest, TimeBudget
from coral_mcp.grading.outcome import GradingAborted, Outcome, join_lines
from coral_mcp.guest.frames import Header
from coral_mcp.sandbox.channel import BadFrame, ChannelClosed, FrameTooLarge
from coral_mcp.task.spec import TaskSpec
from coral_mcp.workspace.data import in_place_of_data
from coral_mcp.workspace.repository import SeedVersion, grading_repository
from coral_mcp.workspace.snapshots import FILE, LINK, Files, Snapshots

_BATCH_BYTES = 2 * 1024 * 1024
_FILE_OVERHEAD = 4096
"""Roughly what a file takes up besides its content."""
_MAX_LOGGED = 20
_NO_SPACE = b"No space left on device"
_KILLED = 137
_SIGNALS = {134: "aborted", 139: "hit a segmentation fault"}


class CandidateFailed(Exception):
    """The submitted code failed. The message is safe to show to its agent."""

    def __init__(self, message: str, *, lacked_resources: bool = True) -> None:
        super().__init__(message)
        self.lacked_resources = lacked_resources
        """It died or ran out of something, which other code on the machine can cause."""


class Candidate:
    """One set of files in one sandbox. `coral_mcp.guest.candidate` answers its requests."""

    def __init__(self, guest: Guest, spec: TaskSpec, *, has_input: bool = False) -> None:
        self.output = ""
        """What the sandbox printed. Set by `supervise`."""
        self.last_seconds = 0.0
        """From sending the last request until its reply had arrived and the code was frozen, which it can delay."""
        self._guest = guest
        self._spec = spec
        self._clock = TimeBudget(spec.grader.timeout)
        self._log: list[str] = []
        self._has_input = has_input
        self._ran_out_of_disk = False
        self._cause_of_death: str | None = None
        self._command_output = 0
        self._was_called = False

    @property
    def output_is_secret(self) -> bool:
        """Whether the candidate's output and errors could now contain hidden inputs."""
        return self._has_input and not self._spec.grader.show_output

    @property
    def withheld_message(self) -> str:
        """The message for every failure after hidden input.

        The candidate chooses how it fails, so it could encode an input in a line number, an exception's type, an exit
        code or the limit that it exceeds.
        """
        limits = self._spec.limits
        sizes = [
            f"{text.size(getattr(limits, name))} (limits.{name})" for name in ("memory", "disk", "output", "result")
        ]
        return (
            "Your code failed after it was given hidden input. The cause is withheld, since it could show that input, "
            "so reproduce it locally. The code raised an exception, ended its process, returned what cannot be passed, "
            f"or passed a limit: {', '.join(sizes)} or {limits.processes} (limits.processes)."
        )

    def for_agent(self, cause: str) -> str:
        """Return what the agent may read of a failure. A withheld cause goes to the operator's log."""
        if not self.output_is_secret:
            return cause
        if len(self._log) < _MAX_LOGGED:
            self._log.append(cause)
        return self.withheld_message

    async def supervise(self, grading: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Run `grading` under the output limit, and add the candidate's time and log to its outcome.

        Raises `SandboxError` if it failed and the host's full disk may be the cause.
        """
        limit, outcome = self._spec.limits.output, Outcome(failure="crashed")

        async def cancel_on_flood() -> None:
            await self._guest.wait_for_output_over(limit)
            tasks.cancel_scope.cancel()

        async with task_group() as tasks:
            tasks.start_soon(cancel_on_flood)
            try:
                outcome = await grading()
            except GradingAborted as aborted:
                outcome = aborted.outcome
            tasks.cancel_scope.cancel()
        self.output = await self._guest.output()
        if self._guest.printed > limit:
            outcome = self._too_much_output().outcome
        if outcome.failure:
            await self._guest.sandbox.check_host_disk(ran_out=self._ran_out_of_disk)
        return replace(outcome, log=join_lines(outcome.log, *self._log), seconds=self._clock.spent)

    async def send_files(self, files: Files, snapshots: Snapshots, version: SeedVersion | None = None) -> None:
        """With a `version`, the files come with a `.git` that gives it.

        No submitted code has run yet, so any failure but a lack of room is the sandbox's fault.
        """
        data = self._spec.data_links
        submitted = (each for each in _contents(files, snapshots, version) if not in_place_of_data(each[:1], data))
        batches = _batches(chain(submitted, ((at, LINK, os.fsencode(path)) for at, path in data.items())))
        while batch := await in_thread(next, batches, None):
            try:
                with anyio.fail_after(START_SECONDS):
                    await self._guest.send(*batch)
                    reply, detail = await self._guest.receive()
            except (ChannelClosed, BadFrame, TimeoutError):
                # Scratch space can be memory, and running out of memory leaves no reply.
                size = sum(entry.size + _FILE_OVERHEAD for entry in files.values())
                if 2 * size + 4 * _BATCH_BYTES > self._spec.limits.memory:
                    raise self._files_do_not_fit("memory") from None
                raise SandboxError("The candidate's sandbox ended before it had its files.") from None
            if reply.get("limit") in ("disk", "memory"):
                raise self._files_do_not_fit(reply["limit"])
            if reply.get("op") != "done":
                raise SandboxError(f"The candidate's files could not be written: {detail.decode(errors='replace')}")

    async def call(self, target: str, arguments: bytes, has_input: bool, *, timed: bool = False) -> bytes:
        """Call a function. The arguments and the result are encoded by `coral_mcp.guest.values`."""
        # Only a first call's import is left out of its time. Later, code could use that moment to finish earlier work.
        if (has_input and not self._has_input) or (timed and not self._was_called):
            # Import first: an error there cannot contain any input yet, so the agent may read all of it.
            await self._request({"op": "load", "target": target}, b"", "done", target)
        self._has_input |= has_input
        self._was_called = True
        _, value = await self._request({"op": "call", "target": target}, arguments, "value", target)
        if len(value) > self._spec.limits.result:
            raise self._result_too_large()
        return value

    async def run(self, argv: list[str], stdin: bytes, timeout: float | None, has_input: bool) -> tuple[Header, bytes]:
        """Run a command, and return the reply for the grader."""
        self._has_input |= has_input  # An argument can be an input too.
        room = self._spec.limits.output - self._command_output
        request = {"op": "run", "argv": argv, "timeout": timeout, "max_output": room}
        reply, output = await self._request(request, stdin, "ran", "The command")
        self._command_output += len(output)
        self._ran_out_of_disk |= _NO_SPACE in output
        if len(output) > room:
            raise self._too_much_output()
        code, split = reply.get("exit_code"), reply.get("stdout")
        if type(code) is not int or type(split) is not int:
            raise self._broke_protocol()
        result = {"op": "ran", "exit_code": code % 256, "stdout": max(split, 0), "seconds": self.last_seconds}
        return result | {"timed_out": reply.get("timed_out") is True}, output

    async def request_after_grading(self, request: Header) -> bytes | None:
        """Off the candidate's clock, so the caller must limit the time. Returns None for any failure."""
        with suppress(CandidateFailed, GradingAborted):
            reply, payload = await self._exchange(request, b"")
            return payload if reply.get("op") == "value" else None
        return None

    @contextmanager
    def _on_the_clock(self) -> Iterator[None]:
        try:
            with self._clock.spending():
                yield
        except TimeoutError:
            limit = text.duration(self._spec.grader.timeout)
            advice = "Make it faster, or have it watch the clock and return its best answer in time."
            feedback = f"Your code ran past its time limit of {limit} (grader.timeout). {advice}"
            raise GradingAborted("timeout", feedback) from None

    async def _request(self, request: Header, payload: bytes, expected: str, what: str) -> tuple[Header, bytes]:
        if self._cause_of_death:
            raise CandidateFailed(self._cause_of_death)
        self._guest.sandbox.monitor_limits()
        with self._on_the_clock():
            reply, payload = await self._exchange(request, payload)
        if reply.get("op") == "error":
            self._ran_out_of_disk |= reply.get("limit") == "disk"
            traceback = text.cut(payload.decode(errors="replace"), 20_000 if self.output_is_secret else 3000).rstrip()
            cause = f"{what} failed:\n{traceback}\n{self._describe_limit(reply.get('limit'))}"
            raise CandidateFailed(self.for_agent(cause.rstrip()), lacked_resources=bool(reply.get("limit")))
        if reply.get("op") != expected:
            raise self._broke_protocol()
        return reply, payload

    async def _exchange(self, request: Header, payload: bytes) -> tuple[Header, bytes]:
        """The sandbox is frozen between requests, so that the candidate gets no time off the clock."""
        freezer = self._guest.sandbox.freezer
        began = time.perf_counter()
        try:
            await freezer.resume()
            await self._guest.send(request, payload)
            reply = await self._guest.receive()
        except FrameTooLarge:
            raise self._result_too_large() from None
        except BadFrame:
            raise self._broke_protocol() from None
        except ChannelClosed:
            self._cause_of_death = self.for_agent(self._describe_exit(await self._guest.sandbox.wait()))
            await self._guest.output(to_the_end=True)
            raise CandidateFailed(self._cause_of_death) from None
        # A command may leave a server running for the next one, so its work is measured instead.
        await (freezer.meter() if request["op"] == "run" else freezer.freeze())
        self.last_seconds = time.perf_counter() - began
        return reply

    def _files_do_not_fit(self, limit: str) -> GradingAborted:
        self._ran_out_of_disk = limit == "disk"
        return GradingAborted("crashed", f"The submitted files do not fit. {self._describe_limit(limit)}")

    def _too_much_output(self) -> GradingAborted:
        limit = text.size(self._spec.limits.output)
        return self._crashed(f"Your code printed more than {limit} (limits.output). Print less.")

    def _result_too_large(self) -> GradingAborted:
        limit = text.size(self._spec.limits.result)
        return self._crashed(f"Your code returned more than {limit} (limits.result). Return less.")

    def _broke_protocol(self) -> GradingAborted:
        return self._crashed("Your code wrote to a file descriptor that it had not opened. Return its answer instead.")

    def _crashed(self, cause: str) -> GradingAborted:
        return GradingAborted("crashed", self.for_agent(cause))

    def _describe_exit(self, code: int) -> str:
        self._log.append(f"The candidate's process ended with code {code}.")
        if exceeded := self._guest.sandbox.exceeded_limit():
            what = "using too much memory" if exceeded == "memory" else "starting too many processes and threads"
            return f"Your code was killed for {what}. {self._describe_limit(exceeded)}"
        if code == _KILLED:
            return f"Your code was killed, most likely for using too much memory. {self._describe_limit('memory')}"
        return f"Your code's process {_SIGNALS.get(code, f'exited with code {code}')} before it returned an answer."

    def _describe_limit(self, name: object) -> str:
        """`name` may come from the candidate, and so may be anything."""
        limits = self._spec.limits
        amounts = {"memory": text.size(limits.memory), "disk": text.size(limits.disk), "processes": limits.processes}
        return f"The limit is {amounts[str(name)]} (limits.{name})." if str(name) in amounts else ""


def _contents(files: Files, snapshots: Snapshots, version: SeedVersion | None) -> Iterator[tuple[str, int, bytes]]:
    for path, entry in files.items():
        yield path, entry.mode, snapshots.read(entry.oid)
    if version:
        yield from ((path, FILE, content) for path, content in grading_repository(snapshots, version, files))


def _batches(contents: Iterable[tuple[str, int, bytes]]) -> Iterator[tuple[Header, bytes]]:
    """Requests for `guest.candidate.write_files`. There is always one, which shows that the sandbox is alive."""
    listing: list[tuple[str, int, int]] = []
    payload = bytearray()
    for path, mode, content in contents:
        step = len(content) + 1 if mode == LINK else _BATCH_BYTES
        for start in range(0, len(content) or 1, step):
            if len(payload) + _FILE_OVERHEAD * len(listing) >= _BATCH_BYTES:
                yield {"op": "files", "files": listing}, bytes(payload)
                listing, payload = [], bytearray()
            piece = content[start : start + step]
            listing.append((path, mode, len(piece)))
            payload += piece
    yield {"op": "files", "files": listing}, bytes(payload)
