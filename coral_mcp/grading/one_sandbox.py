"""The harness for another system's grader, which runs the submitted code itself and so shares its sandbox.

Once the submitted files are in, the candidate can forge every reply. So a `grader_error` is possible only before that.
"""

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
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import SandboxError
from coral_mcp.grading.candidate import Candidate, CandidateFailed
from coral_mcp.grading.guest import KEPT_OUTPUT, Guest, start_guest
from coral_mcp.grading.outcome import (
    UNUSABLE_FEEDBACK,
    Outcome,
    from_verdict,
    grader_error,
    grader_failed,
    join_lines,
)
from coral_mcp.sandbox.channel import BadFrame, ChannelClosed
from coral_mcp.sandbox.protocol import Backend, Environment
from coral_mcp.sandbox.specs import sandbox_spec, with_grader_folder
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.spec import ForeignSpec, Phase
from coral_mcp.workspace.snapshots import Snapshots

_MISSING_MODULE = re.compile(r"No module named \\?['\"]([A-Za-z]\w{0,60})((?:\.\w+)*)\\?['\"]", re.ASCII)
_STAND_INS = ("openevolve", "shinka")
_PACKAGE_OF_MODULE = {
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
    async def prepare(self) -> AsyncIterator["_SharedSandbox"]:
        spec = with_grader_folder(sandbox_spec(self.task.spec, "candidate", self.environment), self.task.grader)
        spec = replace(spec, guest="one_sandbox", env={**spec.env, "MPLBACKEND": "Agg"})
        async with start_guest(self.backend, spec, self.task.spec.limits.result) as guest:
            await guest.ready()
            yield _SharedSandbox(self, guest, await self._load_grader(guest))

    async def _load_grader(self, guest: Guest) -> str | None:
        """Return the error, if there is one."""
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
        except (ChannelClosed, BadFrame):
            return f"The grader's process died as it loaded.\n{await guest.output(to_the_end=True)}"
        return None if reply.get("op") == "done" else detail.decode(errors="replace")


class _SharedSandbox:
    def __init__(self, harness: OneSandboxHarness, guest: Guest, load_error: str | None) -> None:
        self._harness = harness
        self._load_error = load_error
        # The host cannot tell when this grader passes its inputs, so it assumes that it has.
        self._candidate = Candidate(guest, harness.task.spec, has_input=True)

    async def grade(self, tree: str, phase: Phase) -> Outcome:
        if self._load_error is not None:
            return grader_error(join_lines(self._load_error, missing_module_advice(self._load_error)))
        outcome = await self._candidate.supervise(lambda: self._run_grader(tree, phase))
        if output := self._candidate.output:  # The grader prints here too, so none of it is for agents.
            log = join_lines(outcome.log, f"The output of the grader and the candidate:\n{output}")
            outcome = replace(outcome, log=log)
        return self._explain_missing_module(outcome)

    async def _run_grader(self, tree: str, phase: Phase) -> Outcome:
        snapshots = self._harness.snapshots
        await self._candidate.send_files(await in_thread(snapshots.files, tree), snapshots)
        request = {"phase": phase, "options": self._harness.task.spec.grader.options_for(phase)}
        try:
            verdict = await self._candidate.call("The grading", json.dumps(request).encode(), has_input=False)
        except CandidateFailed as failure:
            return Outcome(failure="crashed", feedback=str(failure))
        return await in_thread(self._parse_verdict, verdict)

    def _parse_verdict(self, payload: bytes) -> Outcome:
        try:
            verdict: dict[str, Any] = dict(json.loads(payload))
            if timed_out := verdict.get("kind") == "timeout":
                payload = json.dumps(verdict | {"kind": "invalid"}).encode()
            outcome = from_verdict(payload, had_data=True)
        except (ValueError, TypeError, RecursionError):
            return grader_failed("The grader's verdict is garbled.", had_data=True)
        if outcome.failure == "grader_error":
            return grader_failed(outcome.log, had_data=True)
        if verdict.get("after_input"):
            outcome = replace(outcome, feedback=self._candidate.for_agent(outcome.feedback))
        output = text.cut(text.storable(str(verdict.get("output", ""))), 2 * KEPT_OUTPUT)
        return replace(outcome, failure="timeout" if timed_out else outcome.failure, output=output)

    def _explain_missing_module(self, outcome: Outcome) -> Outcome:
        """Some graders print a failed import and return 0, which is a failure too."""
        public = join_lines(outcome.output, outcome.feedback)
        advice = "" if outcome.score else missing_module_advice(join_lines(outcome.log, public))
        if not advice or outcome.failure == "timeout":
            return outcome
        feedback = "" if outcome.feedback == UNUSABLE_FEEDBACK else outcome.feedback
        failed = replace(outcome, score=None, failure="crashed")
        if self._candidate.output_is_secret and advice != missing_module_advice(public):
            # The module's name is only in the operator's log, and could spell out a hidden input.
            return replace(
                failed, feedback=feedback or self._candidate.withheld_message, log=join_lines(outcome.log, advice)
            )
        return replace(failed, feedback=join_lines(feedback, advice))


def missing_module_advice(output: str) -> str:
    """If the output reports a failed import, say which flag installs the module. Otherwise return ""."""
    for module, submodule in reversed(_MISSING_MODULE.findall(output)):
        if module.lower() == "coral":
            name = f"coral{submodule[:80]}"
            return f"'{name}' is a part of CORAL that has no stand-in here. Change the code not to import it."
        if module not in sys.stdlib_module_names and (not submodule or module in _STAND_INS):
            flag = f"--with {_PACKAGE_OF_MODULE.get(module, module)}"
            return f"The module '{module}' is not installed. If the task needs that package, start it with: {flag}"
    return ""
