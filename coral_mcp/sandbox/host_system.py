"""A task's image and set-up commands, where sandboxes run on the host's own programs instead."""

import shutil
from dataclasses import replace

from coral_mcp import text
from coral_mcp.errors import SandboxError
from coral_mcp.sandbox.protocol import Environment, System

PATH = ("/usr/local/bin", "/usr/bin", "/bin")


def stand_in(environment: Environment, system: System) -> Environment:
    """Set-up commands expect root and a machine to throw away, so they never run here."""
    path = ":".join((*environment.path, *PATH))
    if missing := [command for command in system.programs if not shutil.which(command, path=path)]:
        raise SandboxError(_how_to_get(missing, system))
    parts = {"image": system.image, "Dockerfile": system.dockerfile, "set-up commands": system.setup}
    if unused := " and ".join(name for name, value in parts.items() if value):
        gap = f"Only Docker can use the task's {unused}. This machine's own programs stand in, so scores may differ."
        return replace(environment, gaps=(gap,))
    return environment


def _how_to_get(missing: list[str], system: System) -> str:
    names = ", ".join(f"'{text.one_line(command)}'" for command in missing)
    message = f"The task needs {names}, not found in {', '.join(PATH)}. Install that with your system's package manager"
    if system.setup:
        commands = text.one_line("; ".join(system.setup), 500)
        return f"{message}, or use --sandbox docker, where the task's set-up runs: {commands}"
    return f"{message}, or use --sandbox docker." if system.image or system.dockerfile else f"{message}."
