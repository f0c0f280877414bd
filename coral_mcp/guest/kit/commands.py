"""Runs the commands that a task's options name."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from coral_mcp.grader import CandidateError, Completed, Submission

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIME = re.compile(r"(?:^|[;&({\n])\s*time\s")


def argv(command: str | Sequence[str]) -> list[str]:
    if not isinstance(command, str):
        return list(command)
    if _TIME.search(command):  # `time` is a Bash keyword. In most images `sh` is not Bash, and no such program exists.
        command = f"command -v time >/dev/null || exec bash -c {shlex.quote(command)}; {command}"
    return ["sh", "-c", command]


def build(submission: Submission) -> None:
    """Run the option `build`. Call this before passing any hidden input, so that the agent may read its errors."""
    if command := submission.options.get("build"):
        run_openly(submission, command, "The build")


def run_openly(submission: Submission, command: str | Sequence[str], what: str) -> Completed:
    """Run a command that gets no hidden input. If it fails, the agent reads its output."""
    with submission.public():
        ran = submission.run(argv(command))
    if ran.exit_code:
        raise CandidateError(f"{what} exited with code {ran.exit_code}.\n{printed(ran)}")
    return ran


def printed(ran: Completed, limit: int = 3000) -> str:
    parts = [text for each in (ran.stdout, ran.stderr) if (text := uncoloured(each).strip())]
    return "\n".join(clip(text, limit // len(parts)) for text in parts) or "It printed nothing."


def uncoloured(text: str) -> str:
    return _COLOURS.sub("", text)


def clip(text: str, limit: int) -> str:
    """Compilers put the cause first, and test runners last, so keep both ends."""
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[... cut ...]\n{text[-(limit // 2) :]}"
