"""Turns a failed import into the flag that mends it."""

import json
import re
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import anyio

from coral_mcp import pauses, text
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import SandboxError
from coral_mcp.grading import outcome as outcomes
from coral_mcp.grading.candidate import Candidate, CandidateFailed
from coral_mcp.grading.guest import KEPT_OUTPUT, Guest, start_guest
from coral_mcp.grading.outcome import GradingAborted, Outcome
from coral_mcp.sandbox.channel import BadFrame, ChannelClosed, FrameTooLarge
from coral_mcp.sandbox.protocol import Backend, Environment
from coral_mcp.sandbox.specs import sandbox_spec
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.spec import ForeignSpec, Phase
from coral_mcp.workspace.snapshots import Snapshots

_MISSING = re.compile(r"No module named \\?['\"]([A-Za-z]\w{0,60})((?:\.\w+)*)\\?['\"]", re.ASCII)
_STAND_INS = ("openevolve", "shinka")
_PACKAGES = {
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "dotenv": "python-dotenv",
    "PIL": "pillow",
    "pywt": "PyWavelets",
    "shinka": "shinka-evolve",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
}


def missing_module_advice(said: str) -> str:
    """Empty unless `said` tells of a missing module."""
    for module, inner in reversed(_MISSING.findall(said)):
        if module.lower() == "coral":
            return (
                f"'coral{inner[:80]}' is a part of CORAL that has no stand-in here. Change the code not to import it."
            )
        if module not in sys.stdlib_module_names and (not inner or module in _STAND_INS):
            flag = f"--with {_PACKAGES.get(module, module)}"
            return f"The module '{module}' is not installed. If the task needs that package, start it with: {flag}"
    return ""


# One grading by another system's grader, which shares its sandbox with the candidate.


@dataclass(frozen=True)
class OneSandboxHarness:
    backend: Backend
    environment: Environment
    task: StoredTask
    snapshots: Snapshots
    foreign: ForeignSpec

    @property
    def gaps(self) -> tuple[str, ...]:
        return (self.foreign.gap, *(gap.text for gap in self.backend.gaps))

    @asynccontextmanager
    async def prepare(self) -> AsyncIterator["_Sandbox | _Broken"]:
        folder, plain = self.task.grader, sandbox_spec(self.task.spec, "candidate", self.environment)
        env = {**plain.env, "CORAL_GRADER": str(folder), "MPLBACKEND": "Agg"}
        spec = replace(plain, guest="one_sandbox", read_only=(*plain.read_only, folder), env=env)
        async with start_guest(self.backend, spec, self.task.spec.limits.result) as guest:
            await guest.ready()
            if (fault := await self._load_grader(guest)) is not None:
                yield _Broken(fault)
                return
            yield _Sandbox(self, guest)

    async def _load_grader(self, guest: Guest) -> str | None:
        """What went wrong, if anything did."""
        spec = self.task.spec
        settings = self.foreign.model_dump() | spec.model_dump(include={"name", "description", "direction"})
        timeout = spec.grader.timeout
        settings |= {"timeout": int(timeout) if timeout % 1 == 0 else timeout, "options": spec.grader.options}
        began = time.time()
        try:
            with anyio.fail_after(spec.grader.own_timeout):
                await guest.send({"op": "load"}, json.dumps(settings).encode())
                reply, detail = await guest.receive()
        except TimeoutError:
            if pauses.since(began):
                raise SandboxError("The machine was suspended while the grader loaded.") from None
            return f"The grader took more than {text.duration(spec.grader.own_timeout)} to load."
        except (ChannelClosed, BadFrame, FrameTooLarge):
            return f"The grader's process died as it loaded.\n{await guest.output(to_the_end=True)}"
        return None if reply.get("op") == "done" else detail.decode(errors="replace")


@dataclass(frozen=True)
class _Broken:
    fault: str

    async def grade(self, tree: str, phase: Phase) -> Outcome:
        return outcomes.grader_error(_lines(self.fault, missing_module_advice(self.fault)))


@dataclass(frozen=True)
class _Sandbox:
    harness: OneSandboxHarness
    guest: Guest

    async def grade(self, tree: str, phase: Phase) -> Outcome:
        spec = self.harness.task.spec
        # Nobody outside can tell when this grader passes its inputs.
        candidate = Candidate(self.guest, spec, await in_thread(self.harness.snapshots.files, tree), has_input=True)
        outcome = Outcome(failure="crashed")
        async with task_group() as tasks:
            tasks.start_soon(self._guard_output, tasks.cancel_scope)
            outcome = await self._ask(candidate, phase)
            tasks.cancel_scope.cancel()
        # The grader prints here too, so none of it is for agents.
        printed = await self.guest.output()
        if self.guest.printed > spec.limits.output:
            outcome = candidate.too_much_output().outcome
        if outcome.failure:
            await candidate.check_room()
        log = _lines(outcome.log, *candidate.log, printed and f"The output of the grader and the candidate:\n{printed}")
        return _with_advice(replace(outcome, log=log, seconds=candidate.clock.spent), candidate)

    async def _guard_output(self, grading: anyio.CancelScope) -> None:
        await self.guest.printed_over(self.harness.task.spec.limits.output)
        grading.cancel()

    async def _ask(self, candidate: Candidate, phase: Phase) -> Outcome:
        request = {"phase": phase, "options": self.harness.task.spec.grader.options_for(phase)}
        try:
            await candidate.load(self.harness.snapshots)
            verdict = await candidate.call("The grading", json.dumps(request).encode(), False)
        except GradingAborted as ended:
            return ended.outcome
        except CandidateFailed as failure:
            return Outcome(failure="crashed", feedback=str(failure))
        return await in_thread(_outcome, verdict, candidate)


def _outcome(payload: bytes, candidate: Candidate) -> Outcome:
    try:
        verdict: dict[str, Any] = dict(json.loads(payload))
        timed_out = verdict.get("kind") == "timeout"
        outcome = outcomes.from_verdict(
            json.dumps(verdict | {"kind": "invalid"}).encode() if timed_out else payload, had_data=True
        )
    except (ValueError, TypeError, RecursionError):
        return outcomes.grader_failed("The grader's verdict is garbled.", had_data=True)
    if outcome.failure == "grader_error":
        return outcomes.grader_failed(outcome.log, had_data=True)
    if verdict.get("after_input"):
        outcome = replace(outcome, feedback=candidate.for_agent(outcome.feedback))
    output = text.cut(text.storable(str(verdict.get("output", ""))), 2 * KEPT_OUTPUT)
    return replace(outcome, failure="timeout" if timed_out else outcome.failure, output=output)


def _with_advice(outcome: Outcome, candidate: Candidate) -> Outcome:
    """Some graders print a failed import and return 0, which is a failure too."""
    advice = "" if outcome.score else missing_module_advice(_lines(outcome.log, outcome.output, outcome.feedback))
    if not advice or outcome.failure == "timeout":
        return outcome
    said = "" if outcome.feedback == outcomes.UNUSABLE else outcome.feedback
    failed = replace(outcome, score=None, failure="crashed")
    if candidate.secret and advice != missing_module_advice(_lines(outcome.output, outcome.feedback)):
        # The module's name was only printed or raised, so it could spell out a hidden input.
        return replace(failed, feedback=said or candidate.withheld, log=_lines(outcome.log, advice))
    return replace(failed, feedback=_lines(said, advice))


def _lines(*parts: str) -> str:
    return "\n".join(part.rstrip() for part in parts if part)
