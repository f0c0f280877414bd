"""One grading: a grader and a candidate in a sandbox each, with the host carrying data between them."""

import json
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from anyio import CancelScope, move_on_after

from coral_mcp import charsets, text
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import CoralError, SandboxError
from coral_mcp.grading import outcome as outcomes
from coral_mcp.grading.candidate import Candidate, CandidateFailed
from coral_mcp.grading.guest import Guest, TimeBudget, start_guest
from coral_mcp.grading.outcome import GradingAborted, Outcome
from coral_mcp.grading.protected import restore_protected
from coral_mcp.guest.frames import Header
from coral_mcp.sandbox.channel import BadFrame, ChannelClosed, FrameTooLarge
from coral_mcp.sandbox.protocol import Backend, Environment
from coral_mcp.sandbox.specs import sandbox_spec
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.spec import Phase
from coral_mcp.workspace.snapshots import LINK, Files, Snapshots

AskJudge = Callable[[str, str], Awaitable[str]]
"""From a system prompt and a prompt to the reply. Raises `CoralError`."""

_MIN_GRADER_PAYLOAD = 64 * 1024 * 1024
_GRADER_GAPS: dict[str | None, str] = {
    "command": "The score is self-reported: submitted code prints it, and could print any number.",
    "rubric": "A model judges the work. It can be swayed by what the work says, and may not agree with itself.",
}


class GraderDied(SandboxError):
    """Worth another try. If it dies every time, `outcome` stands."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.log)
        self.outcome = outcome


@dataclass(frozen=True)
class TwoSandboxHarness:
    """All that it takes to grade attempts at one task."""

    backend: Backend
    environment: Environment
    task: StoredTask
    snapshots: Snapshots
    grader_environment: Environment
    seed_tree: str
    ask_judge: AskJudge | None = None

    @property
    def gaps(self) -> tuple[str, ...]:
        own = _GRADER_GAPS.get(self.task.spec.grader.use)
        return (*(gap.text for gap in self.backend.gaps), *self.environment.gaps, *([own] if own else []))

    @asynccontextmanager
    async def prepare(self) -> AsyncIterator["SandboxPair"]:
        """Start the two sandboxes, for one attempt only. Leaving the context ends them."""
        limits, folder = self.task.spec.limits, self.task.grader
        candidate_spec = sandbox_spec(self.task.spec, "candidate", self.environment)
        plain = sandbox_spec(self.task.spec, "grader", self.grader_environment)
        grader_spec = replace(
            plain, read_only=(*plain.read_only, folder), env={**plain.env, "CORAL_GRADER": str(folder)}
        )
        async with (
            start_guest(self.backend, grader_spec, max(limits.result, _MIN_GRADER_PAYLOAD)) as grader,
            start_guest(self.backend, candidate_spec, max(limits.result, limits.output + 2**20)) as candidate,
        ):
            await grader.ready()
            await candidate.ready()
            yield SandboxPair(self, grader, candidate)


@dataclass(frozen=True)
class SandboxPair:
    harness: TwoSandboxHarness
    grader: Guest
    candidate: Guest

    async def grade(self, tree: str, phase: Phase) -> Outcome:
        """Raises `SandboxError` for a fault that fresh sandboxes may not have."""
        files, news = await in_thread(self._files, tree)
        outcome = await _Grading(self, files, phase).run()
        return replace(outcome, feedback=f"{news}\n{outcome.feedback}".rstrip()) if news else outcome

    def _files(self, tree: str) -> tuple[Files, str]:
        snapshots, globs = self.harness.snapshots, self.harness.task.spec.grader.protected
        files = snapshots.files(tree)
        return restore_protected(files, snapshots.files(self.harness.seed_tree), globs) if globs else (files, "")


class _Grading:
    def __init__(self, pair: SandboxPair, files: Files, phase: Phase) -> None:
        self._pair = pair
        self._phase = phase
        self._files = files
        self._spec = pair.harness.task.spec
        self._candidate = Candidate(pair.candidate, self._spec, files)
        self._had_data = False
        self._judged = 0

    async def run(self) -> Outcome:
        outcome = Outcome(failure="crashed")  # If the guard cuts the grading short, `_with_output` says why.
        async with task_group() as tasks:
            tasks.start_soon(self._guard_output, tasks.cancel_scope)
            try:
                await self._candidate.load(self._pair.harness.snapshots)
                outcome = await self._converse()
            except GradingAborted as ended:
                outcome = ended.outcome
            tasks.cancel_scope.cancel()
        if outcome.failure:
            await self._candidate.check_room()
        return await self._with_output(outcome)

    async def _guard_output(self, grading: CancelScope) -> None:
        await self._pair.candidate.printed_over(self._spec.limits.output)
        grading.cancel()

    async def _converse(self) -> Outcome:
        grader, clock = self._pair.grader, TimeBudget(self._spec.grader.own_timeout)
        message: tuple[Header, bytes] = (
            {"op": "grade", "phase": self._phase, "options": self._spec.grader.options_for(self._phase)},
            b"",
        )
        while True:
            try:
                with clock.spending():
                    await grader.send(*message)
                    request, payload = await grader.receive()
            except TimeoutError:
                limit = text.duration(self._spec.grader.own_timeout)
                return self._grader_failed(f"The grader ran past its limit of {limit} (grader.own_timeout).")
            except FrameTooLarge:
                return self._grader_failed("The grader passed a value larger than limits.result.")
            except (ChannelClosed, BadFrame):
                with move_on_after(1):
                    await grader.sandbox.wait()  # Raises if it is the back end that died.
                said = await grader.output(to_the_end=True)
                raise GraderDied(self._grader_failed(f"The grader's process died.\n{said}")) from None
            if request.get("op") == "verdict":
                return outcomes.from_verdict(payload, had_data=self._had_data)
            if request.get("op") == "judge":
                message = await self._judge(payload)
            elif request.get("op") == "detect_encoding":
                message = {"op": "value", "encodings": await in_thread(charsets.detect, payload)}, b""
            else:
                message = await self._answer(request, payload)
                self._had_data = True

    async def _judge(self, payload: bytes) -> tuple[Header, bytes]:
        ask, spec = self._pair.harness.ask_judge, self._spec.grader.judge
        self._judged += 1
        try:
            if ask is None or spec is None:
                raise CoralError("The task has no judge. Add grader.judge to its task.yaml.")
            if self._judged > spec.max_requests:
                raise CoralError(
                    f"The judge was asked more than {spec.max_requests} times (grader.judge.max_requests)."
                )
            return {"op": "value"}, (await ask(*json.loads(payload))).encode(errors="replace")
        except CoralError as error:
            return {"op": "unanswered", "text": str(error)}, b""

    async def _answer(self, request: Header, payload: bytes) -> tuple[Header, bytes]:
        try:
            if request["op"] == "call":
                value = await self._candidate.call(request["target"], payload, request["input"])
                return {"op": "value", "withheld": self._candidate.withheld if self._candidate.secret else ""}, value
            if request["op"] == "run":
                return await self._candidate.run(request["argv"], payload, request["timeout"], request["input"])
        except CandidateFailed as failure:
            return {"op": "failed", "text": str(failure), "withheld": self._candidate.secret}, b""
        return await self._read(request["path"])

    async def _read(self, path: str) -> tuple[Header, bytes]:
        """From the snapshot, so that nothing the candidate does can change it."""
        entry = self._files.get(posixpath.normpath(path))
        if entry is None or entry.mode == LINK:
            return {"op": "invalid", "text": f"The attempt has no regular file '{path}'. The task needs it."}, b""
        return {"op": "value"}, await in_thread(self._pair.harness.snapshots.read, entry.oid)

    def _grader_failed(self, log: str) -> Outcome:
        return outcomes.grader_failed(log, had_data=self._had_data)

    async def _with_output(self, outcome: Outcome) -> Outcome:
        output, said = await self._pair.candidate.output(), await self._pair.grader.output()
        if self._pair.candidate.printed > self._spec.limits.output:
            outcome = self._candidate.too_much_output().outcome
        secret = self._candidate.secret
        parts = [outcome.log, *self._candidate.log]
        parts += [f"The candidate's output:\n{output}"] if output and secret else []
        parts += [f"The grader's output:\n{said}"] if said else []
        log = "\n".join(part.rstrip() for part in parts if part)
        return replace(outcome, output="" if secret else output, log=log, seconds=self._candidate.clock.spent)
