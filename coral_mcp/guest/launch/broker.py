"""Makes the `chmod` and `socket` calls for the guest, since neither Landlock nor seccomp can check them.

Landlock does not govern `chmod`, and its TCP rules name a port but no host. The broker acts on its own
copy of the arguments, so the guest gains nothing by changing them meanwhile.
"""

from __future__ import annotations

import ctypes
import errno
import os
import select
import socket
import struct

from coral_mcp.guest.launch import linux, seccomp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral_mcp.guest.launch.plan import Confinement

_REQUEST = struct.Struct("QIIiIQ6Q")
_RECEIVE, _ANSWER, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CURRENT_FOLDER = -100
_PATH_MAX = 4096


class Broker:
    """Made before the fork. Then the child calls `offer`, and the parent `accept` and `serve`."""

    def __init__(self, confinement: Confinement) -> None:
        self._confinement = confinement
        self._parent, self._child = socket.socketpair()
        self._requests = -1

    def offer(self, requests: int) -> None:
        socket.send_fds(self._child, [b"."], [requests])
        os.close(requests)
        self._child.close()
        self._parent.close()

    def accept(self) -> int | None:
        """Return the descriptor to wait on, unless the child failed first."""
        self._child.close()
        if not (descriptors := socket.recv_fds(self._parent, 1, 1)[1]):
            return None
        self._requests = descriptors[0]
        return self._requests

    def serve(self) -> bool:
        pending = select.poll()
        pending.register(self._requests, select.POLLIN)
        if any(events & select.POLLIN for _, events in pending.poll(0)):
            try:
                self._answer()
            except FileNotFoundError:  # The caller was interrupted or killed.
                return True
        return True

    def _answer(self) -> None:
        request = ctypes.create_string_buffer(_REQUEST.size)
        linux.call("ioctl", self._requests, _RECEIVE, request)
        request_id, pid, _, call, _, _, *arguments = _REQUEST.unpack(request.raw)
        result, failure = 0, 0
        try:
            if call == seccomp.number("socket"):
                result = self._loopback_socket(request_id, arguments[1])
            else:
                self._chmod(*_target(pid, call, arguments))
        except OSError as error:
            failure = error.errno or errno.EPERM
        except OverflowError:
            failure = errno.EFAULT
        linux.call("ioctl", self._requests, _ANSWER, struct.pack("QqiI", request_id, result, -failure, 0))

    def _loopback_socket(self, request_id: int, flags: int) -> int:
        """A socket that is tied to the loopback device, which takes a capability to undo."""
        with socket.socket(socket.AF_INET, socket.SOCK_STREAM) as made:
            made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            made.setblocking(not flags & os.O_NONBLOCK)
            addition = struct.pack("QIIII", request_id, 0, made.fileno(), 0, flags & os.O_CLOEXEC)
            return linux.call("ioctl", self._requests, _ADD_DESCRIPTOR, addition)

    def _chmod(self, path: str, mode: int) -> None:
        descriptor = os.open(path, os.O_PATH)
        try:
            pinned = f"/proc/self/fd/{descriptor}"
            if not self._writable(os.readlink(pinned)):
                raise OSError(errno.EPERM, path)
            os.chmod(pinned, mode & 0o1777)
        finally:
            os.close(descriptor)

    def _writable(self, path: str) -> bool:
        def depth(roots: list[str]) -> int:
            return max((len(root) for root in roots if f"{path}/".startswith(f"{root}/")), default=0)

        return depth(self._confinement["writable"]) > depth(
            self._confinement["read_only"] + self._confinement["hidden"]
        )


def _target(pid: int, call: int, arguments: list[int]) -> tuple[str, int]:
    """The file that a call of the `chmod` family means, as this process must name it, and the mode."""
    if call == seccomp.number("chmod"):
        arguments = [_CURRENT_FOLDER, *arguments]
    descriptor = struct.unpack("i", struct.pack("I", arguments[0] & 0xFFFFFFFF))[0]
    start = f"/proc/{pid}/cwd" if descriptor == _CURRENT_FOLDER else f"/proc/{pid}/fd/{descriptor}"
    if call == seccomp.number("fchmod"):
        return start, arguments[1]
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        path = os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, arguments[1]).partition(b"\0")[0])
    if path.startswith("/proc/self/"):  # How the C library changes a mode without following a link.
        path = path.replace("self", str(pid), 1)
    return os.path.join(start, path), arguments[2]
