"""The base class of CORAL's graders."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from ..config import GraderConfig
from ..types import Score, ScoreBundle, Task


class TaskGrader:
    codebase_path: str
    private_dir: str

    def __init__(self, config: GraderConfig) -> None:
        self.config = config
        self.tasks: list[Task] = []

    def evaluate(self) -> float | ScoreBundle:
        raise NotImplementedError("A grader must define evaluate().")

    @property
    def args(self) -> dict[str, Any]:
        return self.config.args

    @property
    def timeout(self) -> float:
        return self.config.timeout

    @property
    def budget_class(self) -> str:
        return next((str(task.metadata["budget_class"]) for task in self.tasks), "real")

    @property
    def tune(self) -> bool:
        return self.budget_class == "tune"

    def describe_tune(self) -> str:
        return ""

    @property
    def eval_logs_dir(self) -> Path:
        return Path(self.codebase_path).with_name("eval_logs")

    def eval_logs_worktree_path(self, abs_path: Path) -> Path:
        with contextlib.suppress(ValueError):
            return Path(abs_path).relative_to(self.eval_logs_dir.parent)
        return Path(abs_path)

    def read_eval_path(self, relative_path: str) -> Path:
        return Path(self.private_dir, "eval", relative_path)

    def read_eval(self, relative_path: str) -> str:
        return self.read_eval_path(relative_path).read_text()

    def get_python_command(self) -> list[str]:
        return [sys.executable]

    def run_program(self, filename: str, *cmd_args: str) -> subprocess.CompletedProcess[str]:
        program = Path(self.codebase_path, filename)
        if not program.exists():
            raise FileNotFoundError(f"The attempt has no file '{filename}'.")
        return self._python([str(program), *cmd_args], self.timeout)

    def run_script(self, script: str, *, timeout: float = 300) -> subprocess.CompletedProcess[str]:
        return self._python(["-c", script], timeout)

    def run_script_json(self, script: str, *, timeout: float = 300) -> Any:
        """All that the script printed, or else the last line of it that is a JSON object."""
        done = self.run_script(script, timeout=timeout)
        if done.returncode:
            raise RuntimeError(done.stderr[-2000:].strip())
        objects = [line for line in done.stdout.splitlines() if line.lstrip().startswith("{")]
        for printed in (done.stdout, *objects[::-1]):
            with contextlib.suppress(ValueError):
                return json.loads(printed)
        raise RuntimeError(f"The script printed no JSON.\n{done.stdout[-500:]}\n{done.stderr[-1000:]}".strip())

    def bundle(
        self,
        value: float | None,
        explanation: str = "",
        feedback: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> ScoreBundle:
        return ScoreBundle({"eval": Score(value, "eval", explanation or None)}, value, True, feedback, metadata or {})

    score = bundle

    def fail(self, explanation: str = "", feedback: str | None = None) -> ScoreBundle:
        return self.bundle(None, explanation, feedback)

    def _python(self, arguments: list[str], timeout: float) -> subprocess.CompletedProcess[str]:
        command = self.get_python_command() + arguments
        done = subprocess.run(command, cwd=self.codebase_path, capture_output=True, text=True, timeout=timeout)
        if done.returncode:  # Graders often drop this, and it is how the operator learns of a missing package.
            print(done.stderr[-2000:], file=sys.stderr)
        return done
