"""Grades a written answer against a hidden one. No submitted code runs, so it needs no sandbox."""

import json
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

from coral_mcp.concurrency import in_thread
from coral_mcp.grading.outcome import Outcome, grader_error
from coral_mcp.guest.kit.answers import ACCEPTED_FILE, ANSWER_FILE, MAX_ANSWER, canonical
from coral_mcp.guest.kit.files import Unreadable, decode
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.spec import Phase
from coral_mcp.workspace.snapshots import LINK, Snapshots

_HOW = f"Write the final answer alone in {ANSWER_FILE}."


@dataclass(frozen=True)
class AnswerHarness:
    task: StoredTask
    snapshots: Snapshots
    gaps: tuple[str, ...] = ()

    def prepare(self) -> AbstractAsyncContextManager[Self]:
        return nullcontext(self)

    async def grade(self, tree: str, phase: Phase) -> Outcome:
        return await in_thread(self._grade, tree)

    def _grade(self, tree: str) -> Outcome:
        try:
            accepted = json.loads((self.task.grader / ACCEPTED_FILE).read_bytes())
        except (OSError, ValueError) as error:
            return grader_error(f"The hidden answer cannot be read: {error}")
        entry = self.snapshots.files(tree).get(ANSWER_FILE)
        if entry is None or entry.mode == LINK:
            return Outcome(0.0, feedback=f"There is no regular file {ANSWER_FILE}. {_HOW}")
        if entry.size > MAX_ANSWER:
            return Outcome(0.0, feedback=f"The answer is too long. {_HOW}")
        try:
            given = canonical(decode(self.snapshots.read(entry.oid), ANSWER_FILE))
        except Unreadable:
            return Outcome(0.0, feedback=f"The answer is not text. {_HOW}")
        if not given:
            return Outcome(0.0, feedback=f"The answer is empty. {_HOW}")
        right = given in map(canonical, accepted)
        return Outcome(float(right), feedback="The answer is right." if right else "The answer is wrong.")
