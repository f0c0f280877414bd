"""What the queue needs of a harness."""

import time
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Protocol

from coral_mcp import pauses
from coral_mcp.grading.one_sandbox import OneSandboxHarness
from coral_mcp.grading.outcome import Outcome
from coral_mcp.grading.two_sandboxes import AskJudge, TwoSandboxHarness
from coral_mcp.sandbox.protocol import Backend, Progress
from coral_mcp.sandbox.specs import recipe_for
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.spec import Phase
from coral_mcp.workspace.snapshots import Snapshots


class Sandboxes(Protocol):
    """Started, and good for one grading."""

    async def grade(self, tree: str, phase: Phase) -> Outcome:
        """Raises `SandboxError` for a fault that fresh sandboxes may not have."""


class Harness(Protocol):
    @property
    def task(self) -> StoredTask: ...

    @property
    def gaps(self) -> tuple[str, ...]:
        """The promises that its gradings cannot keep. The run reports them, and each attempt records them."""

    def prepare(self) -> AbstractAsyncContextManager[Sandboxes]:
        """Leaving the context ends the sandboxes."""


# Builds a task's environments, and the harness that grades in them.


SandboxedHarness = TwoSandboxHarness | OneSandboxHarness


async def build_harness(
    backend: Backend,
    task: StoredTask,
    snapshots: Snapshots,
    seed_tree: str,
    progress: Progress,
    ask: AskJudge | None = None,
) -> SandboxedHarness:
    environment = await backend.prepare(recipe_for(task.spec, "candidate"), progress)
    if foreign := task.spec.grader.foreign:
        return OneSandboxHarness(backend, environment, task, snapshots, foreign)
    recipe = recipe_for(task.spec, "grader")
    shared = recipe == recipe_for(task.spec, "candidate")
    grader_environment = environment if shared else await backend.prepare(recipe, progress)
    return TwoSandboxHarness(backend, environment, task, snapshots, grader_environment, seed_tree, ask)


# Finds the gradings that a pause of their machine has spoilt. The clocks in a sandbox run on through one.


_HARMLESS_SHARE = 0.01
_SURELY_A_PAUSE = 5.0
_MAX_DOUBTFUL = 5


async def grade_detecting_pauses(sandboxes: Sandboxes, tree: str, phase: Phase) -> Outcome:
    """`Sandboxes.grade`, with this process's pauses added to the outcome."""
    with pauses.detecting():
        began = time.time()
        outcome = await sandboxes.grade(tree, phase)
        return replace(outcome, paused=outcome.paused + pauses.seconds_since(began))


class PauseRetries:
    """Decides whether to grade one job again."""

    def __init__(self, *, timed: bool | None) -> None:
        self._timed = timed
        self._doubtful = 0

    def wanted(self, outcome: Outcome) -> bool:
        if not outcome.paused:
            return False
        if not (self._timed or outcome.failure) and outcome.paused < _HARMLESS_SHARE * (outcome.seconds or 0):
            return False  # Hours of training are not thrown away for a moment's delay.
        # A candidate that overloads the machine causes short pauses itself, and must not be graded for ever.
        self._doubtful += outcome.paused < _SURELY_A_PAUSE
        return self._doubtful <= _MAX_DOUBTFUL
