"""The API for graders. A grader is a `grade.py` with a function `grade(submission)`.

It runs in a sandbox of its own and never loads submitted code: `submission` runs that in a second
sandbox and hands back plain data. This module needs only the standard library.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

__all__ = ["CandidateError", "Code", "Completed", "GraderError", "Invalid", "Score", "Submission"]

MAX_PICTURE = 200_000
"""The longest `Score.picture`, in characters."""


@dataclass(frozen=True)
class Score:
    """A score, with text and named figures for the agent. Only the operator sees `private` and `picture`."""

    value: float
    feedback: str = ""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    private: Mapping[str, Any] = field(default_factory=dict)
    picture: str = ""
    """The text of an SVG image. One that is too long, or is not text, is dropped, and the score stands."""
    interval: "tuple[float, float] | None" = None
    """`(low, high)`: a 95% confidence interval, if the grader knows how uncertain `value` is."""


@dataclass(frozen=True)
class Completed:
    """What a command did. `seconds` is measured outside the candidate's sandbox."""

    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    seconds: float
    timed_out: bool = False

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class Invalid(Exception):
    """Raise this to reject a submission. The agent reads the message."""


class GraderError(Exception):
    """Raise this for a fault that is not the candidate's. It costs no budget, and only the operator reads it."""


class CandidateError(Exception):
    """The submitted code failed. Uncaught, this makes the attempt `crashed`. The message is safe to show."""

    withheld = False
    """True if the code had been given hidden input, so that the message does not say how it failed."""


class Code(Protocol):
    """Files in a sandbox of their own: the submitted ones, or the seed's."""

    def call(self, target: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call `"module:function"`. Only data crosses, in both directions."""

    def timed_call(self, target: str, /, *args: Any, **kwargs: Any) -> "tuple[Any, float]":
        """Like `call`, but returns `(value, seconds)`, measured outside. A first call's import is not timed."""

    def run(self, argv: Sequence[str], *, stdin: "str | bytes" = b"", timeout: "float | None" = None) -> Completed:
        """Run a command among the files. A non-zero exit is a result, not an exception."""

    def checkpoint(self) -> None:
        """Save the working folder and HOME as they are now, such as after a build, for `restart`."""

    def restart(self) -> None:
        """Replace the sandbox with a new one, which has only the last `checkpoint`, or else the original files."""

    def read(self, path: str) -> str:
        """The text of a file as it was submitted. A missing file raises `Invalid`."""

    def read_bytes(self, path: str) -> bytes:
        """Like `read`, but returns bytes."""


class Submission(Code, Protocol):
    """The submitted files, and what a grader knows of the grading."""

    @property
    def baseline(self) -> Code:
        """The seed's files. Each side is frozen while the other runs. Every failure here raises `GraderError`."""

    @property
    def options(self) -> Mapping[str, Any]:
        """`grader.options` of the task."""

    @property
    def phase(self) -> Literal["search", "trial", "final"]:
        """`trial` for a cheap submission that is not ranked, and `final` for the held-out grading."""

    @property
    def confirming(self) -> bool:
        """True for the seed, and in the last grading before a noisy task's record is set. `phase` is then `search`."""

    @property
    def is_seed(self) -> bool:
        """Whether the submitted files are the seed's."""

    @property
    def timeout(self) -> float:
        """`grader.timeout`, in seconds."""

    def public(self) -> AbstractContextManager[None]:
        """Declare that the calls and commands in this block pass no hidden input, so agents may read their errors.

        Use it first: once the candidate has been given input outside such a block, its errors are withheld anyway.
        """

    def judge(self, prompt: str, *, system: str = "") -> str:
        """The reply of the model in `grader.judge`. Raises `GraderError` if there is none, after retries."""
