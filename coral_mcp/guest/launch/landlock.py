"""Landlock: an unprivileged process gives up files, TCP ports and signals, for itself and its descendants."""

from __future__ import annotations

import os
import stat
import struct
import sys
from collections.abc import Iterator

from coral_mcp.guest.launch import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral_mcp.guest.launch.plan import Confinement

# The first version of the kernel's interface that governs each of these.
TRUNCATION, TCP, SIGNALS, UNIX_SOCKETS = 3, 4, 6, 9

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_RULE, _PORT_RULE = 1, 2
_BIND_TCP, _CONNECT_TCP = 1, 2
_ABSTRACT_SOCKETS_AND_SIGNALS = 3

_EXECUTE, _WRITE, _READ, _LIST, _, _REMOVE_FILE, _MAKE_CHAR, _, _MAKE_FILE, _, _, _MAKE_BLOCK = (
    1 << bit for bit in range(12)
)
_REFER, _TRUNCATE, _IOCTL, _CONNECT_UNIX = (1 << bit for bit in range(13, 17))
_SINCE = {1: _REFER - 1, 2: _REFER, TRUNCATION: _TRUNCATE, 5: _IOCTL, UNIX_SOCKETS: _CONNECT_UNIX}
_FOR_FILES = _EXECUTE | _WRITE | _READ | _TRUNCATE | _IOCTL

_READ_ONLY = _EXECUTE | _READ | _LIST
_WRITABLE = ~(_MAKE_CHAR | _MAKE_BLOCK)
_DEVICES = {
    f"/dev/{name}": _READ | _WRITE | _TRUNCATE | _IOCTL for name in ("null", "zero", "full", "random", "urandom")
}


def version() -> int:
    """The version of this kernel's Landlock interface, or 0."""
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def restrict(confinement: Confinement, ports: list[int]) -> None:
    abi = confinement["landlock"]
    files = sum(rights for since, rights in _SINCE.items() if abi >= since)
    network = _BIND_TCP | _CONNECT_TCP if abi >= TCP else 0
    handled = struct.pack("QQQ", files, network, _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= SIGNALS else 0)
    ruleset = linux.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    wanted = {
        **_DEVICES,
        **dict.fromkeys(confinement["read_only"], _READ_ONLY),
        **dict.fromkeys(confinement["writable"], _WRITABLE),
    }
    if confinement["shared_memory"]:
        # POSIX semaphores, and so `multiprocessing`, live here. Without listing, others' names stay unknown.
        wanted["/dev/shm"] = _READ | _WRITE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE
    if confinement["gpu_devices"]:
        wanted |= dict.fromkeys(confinement["gpu_devices"], _READ | _WRITE | _IOCTL)
        # CUDA fails unless it can name its threads in /proc/PID/task, and a rule cannot cover processes to come.
        wanted["/proc"] = _READ_ONLY | _WRITE | _TRUNCATE
    for root, rights in wanted.items():
        for path, granted in _rules_around(root, rights, confinement["hidden"]):
            _allow(ruleset, path, granted & files)
    for port in ports if network else ():
        linux.call("syscall", _ADD_RULE, ruleset, _PORT_RULE, struct.pack("QQ", _CONNECT_TCP, port), 0)
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _rules_around(path: str, rights: int, hidden: list[str]) -> Iterator[tuple[str, int]]:
    """A rule covers a whole tree, so a folder with something hidden in it is granted entry by entry."""
    inside = [each for each in hidden if each.startswith(path + "/")]
    if not inside:
        yield path, rights
        return
    names = os.listdir(path)
    if "os.py" in names or path.endswith("-packages"):
        yield path, _LIST  # Python imports nothing from a folder that it cannot list.
    for name in names:
        if (entry := f"{path}/{name}") not in inside:
            yield from _rules_around(entry, rights, inside)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except (FileNotFoundError, PermissionError):
        return
    mode = os.fstat(target).st_mode
    if not stat.S_ISLNK(mode):
        rule = struct.pack("=Qi", rights if stat.S_ISDIR(mode) else rights & _FOR_FILES, target)
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_RULE, rule, 0)
    os.close(target)
