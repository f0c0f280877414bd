"""Runs one shell command of a CLI, so that what it starts can outlive the CLI's turn.

CLIs kill the processes that a command leaves behind, or wait for their output to close. So the process that the CLI
started only waits for an exit code. The command runs under a monitor process in a new session, which the relay adopts.
The monitor forwards output to the CLI for as long as the CLI reads it, and writes the rest to a log.

A CLI kills a command both to cancel it and because its turn is over. The relay's next signal tells which it was.

Bash starts this file as a script (see `jobs.py`), so it imports nothing from the package.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import sys
import termios
import time
import tty

MODEL_REQUEST = signal.SIGUSR1
"""The CLI sent a model request, so it is not waiting for this command. If it killed the command, that was to cancel."""
INTERRUPT = signal.SIGHUP
"""The CLI is about to be interrupted, which cancels a command that it is waiting for."""
TURN_ENDED = signal.SIGUSR2
"""The CLI has exited, so a command that still runs is a background job."""
LOG_VARIABLE = "CORAL_JOB_LOG"
ARGUMENT_VARIABLE = "CORAL_SHELL_ARGUMENT_"
"""The prefix of the variables that hold the arguments. On the command line, they would make `pgrep -f` match us."""

_SIGNALS = (MODEL_REQUEST, INTERRUPT, TURN_ENDED, signal.SIGCHLD)
_CHUNK = 64 << 10
_MAX_LOG = 8 << 20
_DRAIN_SECONDS = 0.1
_EXIT_SECONDS = 15
"""How long after killing a command a CLI may take to exit. If it stays, it meant to cancel the command."""
_TERM_SECONDS = 2


class OutputCopier:
    """Copies the command's output to the CLI's streams, and after `detach` to the log."""

    def __init__(self, streams: dict[int, int], log: str) -> None:
        self.streams = streams
        """Maps each descriptor that is still open for reading to the CLI's stream that it is copied to."""
        self._log = log
        self._recent = b""
        self._attached = True

    def copy(self, source: int) -> None:
        if not (data := _read(source)):
            del self.streams[source]
        elif self._attached:
            self._recent = (self._recent + data)[-_CHUNK:]
            _write(self.streams[source], data)
        else:
            self._append(data)

    def drain(self) -> None:
        """Pass on what the shell wrote last. A background job may keep the streams open, and keep writing."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        for _ in range(64):
            if not self.streams or not self.copy_ready(max(deadline - time.monotonic(), 0)):
                return

    def copy_ready(self, timeout: float | None) -> bool:
        ready = select.select(list(self.streams), [], [], timeout)[0]
        for source in ready:
            self.copy(source)
        return bool(ready)

    def detach(self) -> None:
        if self._attached:
            self._attached = False
            null = os.open(os.devnull, os.O_RDWR)
            for stream in range(3):
                os.dup2(null, stream)
            if self.streams and self._recent:
                self._append(self._recent)

    def _append(self, data: bytes) -> None:
        try:
            with open(self._log, "a+b") as log:
                if log.tell() > _MAX_LOG:
                    log.seek(-_MAX_LOG // 8, os.SEEK_END)
                    data = b"[Earlier output was dropped.]\n" + log.read() + data
                    log.truncate(0)
                log.write(data)
        except OSError:  # A full disk must not stop the job.
            return


class Monitor:
    def __init__(self, program: str, argv: list[str], result: int) -> None:
        """`result` is a pipe to the process that the CLI started."""
        self._result: int | None = result
        self._terminal = _open_terminal() if os.isatty(0) and os.isatty(1) else None
        reading, writing = _streams(self._terminal)
        self._shell = os.fork()
        if not self._shell:
            _exec_shell(program, argv, writing, controlling=self._terminal is not None)
        _close_all_but({0, 1, 2, result, *reading})
        self._output = OutputCopier(reading, os.environ[LOG_VARIABLE])
        self._signals = _signal_pipe()
        self._in_background = self._turn_ended = self._cancelled = False
        self._deadline: float | None = None

    def run(self) -> int:
        while not (ended := os.waitpid(self._shell, os.WNOHANG))[0]:
            self._step()
        code = os.waitstatus_to_exitcode(ended[1])
        code = code if code >= 0 else 128 - code
        if self._cancelled:
            self._kill(signal.SIGKILL)
        self._output.drain()
        if self._result is not None:
            _write(self._result, bytes([code]))
        self._detach()
        if self._output.streams and not os.fork():  # A child goes on logging, so that the relay gets the code now.
            while self._output.streams:
                self._output.copy_ready(None)
        return code

    def _step(self) -> None:
        poll = select.poll()
        for each in (self._signals, *self._output.streams):
            poll.register(each, select.POLLIN)
        if self._result is not None:
            poll.register(self._result, 0)  # It reports an error once its reader is gone.
            if self._terminal:
                poll.register(0, select.POLLIN)
        timeout = None if self._deadline is None else max(self._deadline - time.monotonic(), 0) * 1000
        ready = {descriptor for descriptor, _ in poll.poll(timeout)}
        # Signals come first: a model request from before the kill must not look like one from after it.
        for number in _read(self._signals) if self._signals in ready else b"":
            self._on_signal(number)
        for source in ready.intersection(self._output.streams):
            self._output.copy(source)
        if self._result in ready:
            self._detach()
            self._deadline = self._deadline or time.monotonic() + _EXIT_SECONDS
        elif 0 in ready and self._terminal and self._result is not None:
            self._forward_input(self._terminal[0])
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self._cancel()

    def _forward_input(self, terminal: int) -> None:
        if typed := _read(0):
            _write(terminal, typed)
        else:
            self._terminal = None

    def _on_signal(self, number: int) -> None:
        if self._turn_ended or self._cancelled:
            return
        if number == TURN_ENDED:
            self._turn_ended, self._deadline = True, None
            self._detach()
        elif (number == MODEL_REQUEST and self._result is None) or (number == INTERRUPT and not self._in_background):
            self._cancel()
        elif number == MODEL_REQUEST:
            self._in_background = True

    def _detach(self) -> None:
        if self._result is not None:
            os.close(self._result)
            self._result = None
        self._output.detach()

    def _cancel(self) -> None:
        self._kill(signal.SIGKILL if self._cancelled else signal.SIGTERM)
        self._cancelled, self._deadline = True, time.monotonic() + _TERM_SECONDS

    def _kill(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._shell, number)


def _open_terminal() -> tuple[int, int]:
    """Open a terminal for the command, since the CLI's closes when its turn ends. The CLI's is set to raw mode."""
    ours, theirs = os.openpty()
    termios.tcsetattr(theirs, termios.TCSANOW, termios.tcgetattr(0))
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))
    tty.setraw(0, termios.TCSANOW)
    return ours, theirs


def _streams(terminal: tuple[int, int] | None) -> tuple[dict[int, int], dict[int, int]]:
    """Returns {descriptor that we read: the CLI's stream}, and {the command's standard stream: descriptor}."""
    if terminal:
        return {terminal[0]: 1}, dict.fromkeys(range(3), terminal[1])
    out = os.pipe()
    errors = out if os.path.sameopenfile(1, 2) else os.pipe()  # One pipe keeps their order.
    return {errors[0]: 2, out[0]: 1}, {1: out[1], 2: errors[1]}


def _exec_shell(program: str, argv: list[str], streams: dict[int, int], *, controlling: bool) -> None:
    os.setsid()
    for stream, end in streams.items():
        os.dup2(end, stream)
    if controlling:
        os.close(os.open(os.ttyname(0), os.O_RDWR))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    os.execv(program, argv)


def _close_all_but(kept: set[int]) -> None:
    edges = sorted(kept)
    for below, above in zip(edges, [*edges[1:], max(map(int, os.listdir("/proc/self/fd"))) + 1]):  # noqa: B905
        os.closerange(below + 1, above)


def _signal_pipe() -> int:
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    return reading


def _read(source: int) -> bytes:
    try:
        return os.read(source, _CHUNK)
    except OSError:  # This is how a terminal reports the end of its input.
        return b""


def _write(target: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            select.select([], [target], [])
        except OSError:  # The CLI has stopped reading.
            return


def main() -> int:
    argv: list[str] = []
    while (argument := os.environ.pop(f"{ARGUMENT_VARIABLE}{len(argv)}", None)) is not None:
        argv.append(argument)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    reading, writing = os.pipe()
    if parent := os.fork():
        os.close(writing)
        os.waitpid(parent, 0)
        return (_read(reading) or b"\x01")[0]
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    os.setsid()
    # Some CLIs kill all of a command's descendants. Forking twice takes the monitor out of that tree.
    return 0 if os.fork() else Monitor(sys.argv[1], argv, writing).run()


if __name__ == "__main__":
    os._exit(main())
