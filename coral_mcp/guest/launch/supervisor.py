"""Standard input as the lifeline, for a container, which has no other tie to the host.

The host sends the guest's input in counted chunks, and an empty chunk to close it. So the end of the
stream itself can only mean that the host has gone. The stream is always read, whether or not the guest
keeps up, since its end would otherwise be stuck behind unread data.
"""

from __future__ import annotations

import os
import select
import signal
import struct
from collections.abc import Callable
from contextlib import suppress

from coral_mcp.guest.launch import processes
from coral_mcp.guest.launch.freezer import ORDER_SIZE, Freezer

COUNT = struct.Struct(">I")
ORDER = COUNT.pack(0xFFFFFFFF)
"""In the place of a count, this announces an order for the freezer."""


class StdinRelay:
    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._received = bytearray()
        self._due = bytearray()
        self._closing = False
        self._open = True

    def become_reader(self) -> None:
        os.dup2(self._reader, 0)
        os.close(self._reader)
        os.close(self._writer)

    def become_writer(self) -> None:
        os.close(self._reader)
        os.set_blocking(self._writer, False)

    def take(self, obey: Callable[[bytes], None]) -> bool:
        """Read from the host, and return whether it is still there."""
        data = os.read(0, 1 << 16)
        self._received += data
        while len(self._received) >= COUNT.size:
            is_order = self._received.startswith(ORDER)
            end = COUNT.size + (ORDER_SIZE if is_order else COUNT.unpack_from(self._received)[0])
            if len(self._received) < end:
                break
            self._closing |= end == COUNT.size
            if is_order:
                obey(bytes(self._received[COUNT.size : end]))
            elif self._open:
                self._due += self._received[COUNT.size : end]
            del self._received[:end]
        return bool(data)

    def waiting(self) -> list[int]:
        """The descriptor to wait for before `give`, if there is anything to give."""
        return [self._writer] if self._open and (self._due or self._closing) else []

    def give(self) -> None:
        try:
            del self._due[: os.write(self._writer, self._due)]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._due.clear()
            self._closing = True
        if self._closing and not self._due:
            self._open = False
            os.close(self._writer)


# Waits for the guest to end or the host to go, and then ends everything else.


_KILLED: int = 128 + signal.SIGKILL


class Supervisor:
    """Made before the fork. Then the parent calls `watch`, and the child `leave`."""

    def __init__(self, lifeline: int | None, control: int | None) -> None:
        self.readers: dict[int, Callable[[], bool]] = {}
        """What to do when a descriptor is readable. Returning false ends the sandbox."""
        self._feed = StdinRelay() if lifeline is None else None
        self._lifeline = lifeline
        self._control = control

    def leave(self) -> None:
        if self._feed:
            self._feed.become_reader()
        for descriptor in (self._lifeline, self._control):
            if descriptor is not None:
                os.close(descriptor)

    def watch(self, guest: int) -> int:
        """Return the guest's exit code once nothing that it started is left."""
        try:
            return self._wait(guest)
        finally:
            # When the first process of a namespace exits, the kernel does this.
            if os.getpid() != 1:
                _end_descendants(guest)

    def _wait(self, guest: int) -> int:
        freezer = Freezer(guest, 1 if self._control is None else self._control)
        self._listen(freezer)
        while (code := _reap(guest)) is None:
            waiting = self._feed.waiting() if self._feed else []
            readable, writable, _ = select.select(list(self.readers), waiting, [], freezer.step())
            if self._feed and writable:
                self._feed.give()
            if not all(self.readers[each]() for each in readable):
                return _KILLED
        return code

    def _listen(self, freezer: Freezer) -> None:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for polite in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(polite, signal.SIG_IGN)
        self.readers[woken] = lambda: bool(os.read(woken, 4096))
        if feed := self._feed:
            feed.become_writer()
            self.readers[0] = lambda: feed.take(freezer.obey)
        if (control := self._control) is not None:
            self.readers[control] = lambda: _pass_on(os.read(control, ORDER_SIZE), freezer)
        if self._lifeline is not None:
            self.readers[self._lifeline] = lambda: False
            # The host must notice when the guest closes its input or output.
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, 0)
            os.dup2(nothing, 1)


def _pass_on(order: bytes, freezer: Freezer) -> bool:
    if order:
        freezer.obey(order)
    return bool(order)


def _reap(guest: int) -> int | None:
    """Collect the children that have ended, orphans included. Return the guest's exit code if it is among them."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == guest:
            return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        if not pid:
            return None


def _end_descendants(guest: int) -> None:
    """Each death hands its orphans to this process, so go on until it has no child."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(guest, signal.SIGKILL)
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            children = processes.children(os.getpid())
            for child in children:
                _kill_with_group(child)
            os.waitpid(children[0] if children else -1, 0)
    except ChildProcessError:
        return


def _kill_with_group(child: int) -> None:
    """A group dies at one stroke, however fast it forks. An unreaped child's id cannot have been reused."""
    try:
        os.kill(child, signal.SIGKILL)
        if (group := os.getpgid(child)) != os.getpgrp():
            os.killpg(group, signal.SIGKILL)
    except ProcessLookupError:
        return
