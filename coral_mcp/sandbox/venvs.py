"""Environments on the host: a virtual environment in the cache for each set of requirements.

The packages that other tools fetch for a project are kept, and pruned, in the same way.
"""

import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import anyio
import anyio.to_thread
from uv import find_uv_bin

from coral_mcp import text
from coral_mcp.errors import SandboxError
from coral_mcp.guest import probes
from coral_mcp.sandbox import cache, indexes
from coral_mcp.sandbox.launcher import output_tail
from coral_mcp.sandbox.protocol import Environment, FileContents, Progress, SystemRecipe

# Written last, so a folder without it is a failed or interrupted install.
_SUMMARY = "summary.txt"
# CORAL's graders depend on this name, but the public package that has it is an unrelated project.
_EXCLUDE_CORAL = b'coral; sys_platform == "never"\n'
PATH = ("/usr/local/bin", "/usr/bin", "/bin")


class Venvs:
    """The environments that one back end uses. `prune` leaves them alone until `release`."""

    def __init__(self) -> None:
        self._held = ExitStack()
        self._held_keys: set[str] = set()

    async def prepare(self, requirements: Sequence[str], progress: Progress, project: FileContents = ()) -> Environment:
        arguments = indexes.requirement_arguments(requirements)

        async def fill(folder: Path) -> str:
            await anyio.to_thread.run_sync(_create, folder, project)
            if requirements or project:
                names = indexes.describe(arguments, project=bool(project))
                progress(f"Installing {names}")
                await _install(folder, [indexes.PROJECT_ARGUMENT, *arguments] if project else arguments, names)
            return await _inventory(folder)

        folder, summary = await self.cached(cache.digest(sys.base_prefix, sys.version, arguments, *project), fill)
        return Environment(summary, str(folder), (str(folder / "bin"),), (folder, *_interpreter_folders()))

    async def cached(self, key: str, fill: Callable[[Path], Awaitable[str]]) -> tuple[Path, str]:
        """A folder that `fill` makes once, and the text that it returned."""
        folder = cache.folder("environments") / key
        summary = anyio.Path(folder / _SUMMARY)
        if key not in self._held_keys:
            await anyio.to_thread.run_sync(self._held.enter_context, cache.in_use(key))
            self._held_keys.add(key)
        async with cache.locked(key):
            if not await summary.exists():
                await anyio.to_thread.run_sync(shutil.rmtree, folder, True)
                with cache.writing():
                    draft = anyio.Path(folder / "summary.draft")
                    await draft.write_text(await fill(folder), "utf-8")
                    await draft.rename(summary)
        return folder, await summary.read_text("utf-8")

    def release(self) -> None:
        self._held_keys.clear()
        self._held.close()


def remove(folder: Path) -> None:
    (folder / _SUMMARY).unlink(missing_ok=True)  # First, so that what an interruption leaves is installed again.
    shutil.rmtree(folder)


def _create(folder: Path, project: FileContents) -> None:
    venv.create(folder, symlinks=True)
    cache.write_files(folder, project or [("overrides.txt", _EXCLUDE_CORAL)])


async def _install(folder: Path, arguments: list[str], names: str) -> None:
    settings = {**await anyio.to_thread.run_sync(indexes.for_uv), **indexes.proxies()}
    if bundles := await anyio.to_thread.run_sync(indexes.certificates):
        settings["SSL_CERT_FILE"] = str(bundles[0])
    options = ["--python", str(folder / "bin/python"), "--compile-bytecode", "--link-mode=copy", "--color=never"]
    done = await anyio.run_process(
        [find_uv_bin(), "pip", "install", "--overrides=overrides.txt", *options, *arguments],
        env={"UV_NATIVE_TLS": "1", **os.environ, **settings},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        check=False,
    )
    if done.returncode:
        raise SandboxError(
            f"Could not install {names}. Check the task's requirements, and your index and "
            f"proxy settings. uv said:\n{output_tail(done.stderr)}"
        )


async def _inventory(folder: Path) -> str:
    done = await anyio.run_process([folder / "bin/python", "-I", probes.__file__], env={}, check=False)
    if done.returncode:
        raise SandboxError(f"The Python in {folder} does not run: {output_tail(done.stderr)}")
    return done.stdout.decode(errors="replace").strip()


def _interpreter_folders() -> list[Path]:
    """Only these parts of the Python installation, since its prefix may be a home folder."""
    parts = [Path(sys.base_prefix, name) for name in ("bin", "lib", "lib64", "include")]
    return [part for part in parts if part.is_dir()]


def check_system(environment: Environment, system: SystemRecipe) -> Environment:
    """Check that the host has the task's programs, and add a gap for what only Docker can provide.

    Set-up commands expect root and a disposable machine, so they never run on the host.
    """
    path = ":".join((*environment.path, *PATH))
    if missing := [command for command in system.programs if not shutil.which(command, path=path)]:
        raise SandboxError(_missing_programs_message(missing, system))
    parts = {"image": system.image, "Dockerfile": system.dockerfile, "set-up commands": system.setup}
    if unused := " and ".join(name for name, value in parts.items() if value):
        gap = f"Only Docker can use the task's {unused}. This machine's own programs stand in, so scores may differ."
        return replace(environment, gaps=(*environment.gaps, gap))
    return environment


def _missing_programs_message(missing: list[str], system: SystemRecipe) -> str:
    names = ", ".join(f"'{text.one_line(command)}'" for command in missing)
    message = f"The task needs {names}, not found in {', '.join(PATH)}. Install that with your system's package manager"
    if system.setup:
        commands = text.one_line("; ".join(system.setup), 500)
        return f"{message}, or use --sandbox docker, where the task's set-up runs: {commands}"
    return f"{message}, or use --sandbox docker." if system.image or system.dockerfile else f"{message}."
