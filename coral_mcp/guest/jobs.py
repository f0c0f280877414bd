"""Tracks an agent's background jobs: the processes that its commands leave running, which the relay adopts.

This needs Linux. Elsewhere the relay adopts nothing, and commands run as their CLI starts them.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from coral_mcp.guest import shell
from coral_mcp.guest.launch import linux
from coral_mcp.guest.tunnels import start_thread

MAX_JOBS = 64
MAX_COMMAND = 200
_BUSY_SHARE = 0.05
"""The share of one core above which a job counts as busy."""
_SETTLE_SECONDS = 1.0
"""How long a CLI's helper processes and cancelled commands may take to exit after the CLI."""
_SHELLS = ("bash", "sh", "dash", "zsh")
_SEVERAL_COMMANDS = re.compile(r"\n|(?<![&<>|])&(?![&>])")

# Bash reads this before each command string. A CLI that would kill a command gives it a process group of its own.
_BASH_ENV = """\
if [[ -n ${{BASH_EXECUTION_STRING-}} && -z ${{{log_variable}-}} && $PPID != {relay} ]] &&
    read -ra _coral < /proc/$$/stat && [[ ${{_coral[4]}} == $$ ]] &&
    mapfile -d '' _coral < /proc/$$/cmdline 2> /dev/null
then
    for _index in "${{!_coral[@]}}"; do export "{argument_variable}$_index=${{_coral[_index]}}"; done
    true 2> /dev/null > {folder}/used
    {log_variable}={folder}/$$.log exec {monitor} "$BASH"
fi
unset _coral
"""


class JobReport(TypedDict):
    id: int
    pid: int
    """The process that `command` describes, which may be a descendant of process `id`."""
    command: str
    output: str
    """The file that gets its output, if that is known."""
    busy: bool
    """It has used the processor since the previous turn ended."""
    code: int | None


class JobTracker:
    """Reports every job that is left when a turn ends, and each again when it exits."""

    def __init__(self, report: Callable[[JobReport], None]) -> None:
        """Must be created in the main thread, since it installs a signal handler."""
        self._report = report
        self._folder = Path(tempfile.gettempdir(), "coral-jobs")
        self._lock = threading.RLock()
        self._cli: int | None = None
        self._clis: set[int] = set()
        self._known: dict[int, JobReport] = {}
        self._cpu: dict[int, tuple[float, float]] = {}
        """When each job was last measured, and its processor time then."""
        self._supported = sys.platform == "linux"
        if self._supported:
            linux.prctl(linux.SET_CHILD_SUBREAPER, 1)
            woken, wake = os.pipe()
            os.set_blocking(wake, False)
            signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            start_thread(self._watch, woken)

    def variables(self, env: dict[str, str]) -> dict[str, str]:
        """What to add to a CLI's variables, so that its Bash commands run under `coral_mcp.guest.shell`."""
        if not self._supported:
            return {}
        script = _BASH_ENV.format(
            relay=os.getpid(),
            folder=shlex.quote(str(self._folder)),
            monitor=shlex.join([sys.executable, "-IS", shell.__file__]),
            log_variable=shell.LOG_VARIABLE,
            argument_variable=shell.ARGUMENT_VARIABLE,
        )
        if own := env.get("BASH_ENV"):
            script += f"[[ ! -e {shlex.quote(own)} ]] || . {shlex.quote(own)}\n"
        file = self._folder / "bash_env"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            file.write_text(script, encoding="utf-8")
        except OSError:  # Scratch space is full, and the agent needs its CLI to clear it.
            return {}
        # A top-level Bash whose input is a socket, as under Claude Code, assumes it is remote and skips BASH_ENV.
        return {"BASH_ENV": str(file), "SHLVL": env.get("SHLVL", "1")}

    def start_turn(self, spawn: Callable[[], subprocess.Popen[bytes]]) -> subprocess.Popen[bytes]:
        """Start the CLI, which is the one child that is not a job."""
        with self._lock:
            cli = spawn()
            self._cli = cli.pid
            self._clis.add(cli.pid)
            return cli

    def signal_monitors(self, number: int) -> None:
        with self._lock:
            for pid in filter(_is_monitor, self._children()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def end_turn(self) -> None:
        """Report the jobs that are left after the CLI has exited."""
        self.signal_monitors(shell.TURN_ENDED)
        deadline = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < deadline and any(not _log_of(pid) for pid in self._new_jobs()):
            time.sleep(0.05)
        with self._lock:
            self._cli = None
            self._reap()
            for pid in [*self._known, *self._new_jobs()][:MAX_JOBS]:
                if job := _describe(pid) or self._known.get(pid):
                    job["busy"] = self._is_busy(pid)
                    self._known[pid] = job
                    self._report(job)

    def _watch(self, woken: int) -> None:
        """A process becomes a job when its command ends, which is when that command's monitor exits."""
        while os.read(woken, 4096):
            with self._lock:
                self._reap()
                for pid in self._new_jobs()[: max(MAX_JOBS - len(self._known), 0)]:
                    if _log_of(pid) and not _is_monitor(pid) and (job := _describe(pid)):
                        self._known[pid] = job

    def _reap(self) -> None:
        for pid in self._children():
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended and (job := self._known.pop(pid, None)):
                self._cpu.pop(pid, None)
                code = os.waitstatus_to_exitcode(status)
                job["code"] = code if code >= 0 else 128 - code
                self._report(job)

    def _children(self) -> list[int]:
        return [pid for pid in linux.children(os.getpid()) if pid != self._cli] if self._supported else []

    def _new_jobs(self) -> list[int]:
        with self._lock:
            return [pid for pid in self._children() if pid not in self._known and self._is_job(pid)]

    def _is_job(self, pid: int) -> bool:
        if _is_monitor(pid):
            return bool(linux.children(pid))  # With none, it only writes the log of another job.
        if not _arguments(pid):
            return False
        # Where commands get sessions of their own, what is left in the CLI's session is a helper of the CLI.
        with contextlib.suppress(ProcessLookupError):
            return not (os.getsid(pid) in self._clis and (self._folder / "used").exists())
        return False

    def _is_busy(self, pid: int) -> bool:
        now, used = time.monotonic(), sum(map(_cpu_seconds, (pid, *linux.descendants(pid))))
        then, before = self._cpu.get(pid, (now, used))
        self._cpu[pid] = (now, used)
        return used - before > _BUSY_SHARE * (now - then)


def _describe(job: int) -> JobReport | None:
    """A CLI wraps a command in long shell code of its own, so this names the program that the shell is running."""
    pid, arguments = job, _arguments(job)
    while (_is_monitor(pid) or _is_wrapper(arguments)) and (children := linux.children(pid)):
        if not (inner := _arguments(children[0])):  # One step of a script has just ended, but the job goes on.
            break
        pid, arguments = children[0], inner
    if not arguments or _runs_monitor(arguments):  # The command has just ended, and only the writer of its log is left.
        return None
    command = arguments[-1] if _is_script(arguments) else shlex.join(arguments)
    output = _open_file(pid, 1) or _log_of(job)
    return JobReport(id=job, pid=pid, command=command[:MAX_COMMAND], output=output, busy=False, code=None)


def _is_script(arguments: list[str]) -> bool:
    return len(arguments) > 2 and os.path.basename(arguments[0]) in _SHELLS and "-c" in arguments[1:-1]


def _is_wrapper(arguments: list[str]) -> bool:
    """A CLI's own shell code, or the subshell of `a && b &`, which has the arguments of the whole command."""
    return _is_script(arguments) and (len(arguments[-1]) > MAX_COMMAND or bool(_SEVERAL_COMMANDS.search(arguments[-1])))


def _is_monitor(pid: int) -> bool:
    return _runs_monitor(_arguments(pid))


def _runs_monitor(arguments: list[str]) -> bool:
    return arguments[2:3] == [shell.__file__]


def _arguments(pid: int) -> list[str]:
    """Empty for a process that has exited."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    # The command line is also empty for a moment while a process starts another program.
    path = f"/proc/{pid}/cmdline"
    while not (line := linux.read(path)) and linux.is_alive(pid) and time.monotonic() < deadline:
        time.sleep(0.005)
    return line.decode(errors="replace").rstrip("\0").split("\0") if line else []


def _log_of(pid: int) -> str:
    """The log of the monitor that the process descends from, or an empty string."""
    prefix = f"{shell.LOG_VARIABLE}="
    variables = linux.read(f"/proc/{pid}/environ").decode(errors="replace").split("\0")
    return next((each[len(prefix) :] for each in variables if each.startswith(prefix)), "")


def _open_file(pid: int, descriptor: int) -> str:
    try:
        target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""
    return target if target == os.devnull or os.path.isfile(target) else ""


def _cpu_seconds(pid: int) -> float:
    """Includes the time of the children that it has waited for."""
    fields = linux.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
