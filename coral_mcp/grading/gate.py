"""`grader.tests`: the project's own tests, which an attempt must pass before it is scored.

They are a grading of their own, in the phase `tests`. The grader takes no part, so they see no hidden input, and their
sandbox ends before the attempt is scored.
"""

import shlex
from collections.abc import Sequence

from coral_mcp import text
from coral_mcp.grading.candidate import CandidateFailed
from coral_mcp.grading.outcome import Failure, GradingAborted, Outcome, grader_error
from coral_mcp.grading.sides import Side
from coral_mcp.guest.kit.commands import argv, clip, uncoloured
from coral_mcp.task.spec import GraderSpec
from coral_mcp.workspace.snapshots import Files

_MAX_SHOWN = 3000


async def run_tests(candidate: Side, files: Files, grader: GraderSpec, *, is_seed: bool) -> Outcome:
    """An outcome with no failure means that they passed. It has no score either."""
    await candidate.load(files)
    build = grader.options.get("build") if grader.use else None
    steps: list[tuple[str, str | Sequence[str] | None, Failure]] = [
        ("The build", build, "crashed"),
        ("The test command (grader.tests)", grader.tests, "invalid"),
    ]
    for what, command, failure in steps:
        if command and (problem := await _problem_with(candidate, command, grader)):
            report = f"{what}, `{command if isinstance(command, str) else shlex.join(command)}`, {problem}"
            return _seed_failed(report) if is_seed else Outcome(failure=failure, feedback=report)
    return Outcome()


async def _problem_with(candidate: Side, command: str | Sequence[str], grader: GraderSpec) -> str:
    try:
        reply, output = await candidate.run(argv(command), b"", None, has_input=False)
    except CandidateFailed as failure:
        return f"did not finish. {failure}"
    except GradingAborted as aborted:
        if aborted.outcome.failure == "timeout":
            return f"ran past the time limit of {text.duration(grader.timeout)} (grader.timeout)."
        return f"did not finish. {aborted.outcome.feedback}"
    if not reply["exit_code"]:
        return ""
    printed = clip(uncoloured(output.decode(errors="replace")).strip(), _MAX_SHOWN)
    return f"exited with code {reply['exit_code']}.\n{text.storable(printed) or 'It printed nothing.'}"


def _seed_failed(report: str) -> Outcome:
    return grader_error(
        f"The tests fail on the seed. {report}\n"
        "Every attempt must pass grader.tests. Fix the tests or what they need, or leave the failing ones out of that "
        "command. They run with no network."
    )
