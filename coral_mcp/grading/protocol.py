"""What the queue needs of a harness."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from coral_mcp.grading.outcome import Outcome
from coral_mcp.store.tasks import Task
from coral_mcp.task.spec import Phase


class Sandboxes(Protocol):
    """Started, and good for one grading."""

    async def grade(self, tree: str, phase: Phase) -> Outcome:
        """Raises `SandboxError` for a fault that fresh sandboxes may not have."""


class AnyHarness(Protocol):
    @property
    def task(self) -> Task: ...

    @property
    def gaps(self) -> tuple[str, ...]:
        """The promises that its gradings cannot keep. The run reports them, and each attempt records them."""

    def prepare(self) -> AbstractAsyncContextManager[Sandboxes]:
        """Leaving the context ends the sandboxes."""
