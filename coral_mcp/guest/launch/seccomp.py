"""A system call filter for what Landlock leaves open: other kinds of socket, file modes, other processes' limits."""

from __future__ import annotations

import errno
import os
import struct
import sys

from coral_mcp.guest.launch import linux

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "seccomp": (317, 277),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "semget": (64, 190),
    "msgget": (68, 186),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "prlimit64": (302, 261),
    "setpriority": (141, 140),
    "ioprio_set": (251, 30),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "io_uring_setup": (425, 425),
}
_KEYS = ("add_key", "request_key", "keyctl")
# io_uring would do its work out of the filter's sight. Programs fall back on older calls for all of these.
_ABSENT = (*_KEYS, "io_uring_setup", "fchmodat2", "shmget", "shmat", "shmctl", "semget", "msgget")

_ALLOW, _ASK, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_SET_FILTER, _NEW_LISTENER = 1, 8
_UNIX, _INET, _NETLINK, _STREAM, _SEQPACKET, _TCP = 1, 2, 16, 1, 5, 6
_TYPE_BITS, _FAST_OPEN, _X32 = 0xF, 0x20000000, 0x40000000

Code = list[bytes]


def supported() -> bool:
    return sys.platform == "linux" and os.uname().machine in _MACHINES and sys.maxsize > 1 << 32


def number(name: str) -> int | None:
    return _NUMBERS[name][_MACHINES[os.uname().machine][0]]


def supports_broker() -> bool:
    """Whether a filter can hand calls to a broker. It restricts the calling thread for ever: use a spare one."""
    try:
        linux.prctl(linux.SET_NO_NEW_PRIVS, 1)
        os.close(_install({}, _NEW_LISTENER))
    except OSError:
        return False
    return True


def hide_keys() -> None:
    """The kernel's key rings belong to no namespace."""
    _install({name: _fail(errno.ENOSYS) for name in _KEYS}, 0)


def restrict(*, tcp: bool, unix: bool, cuda: bool, broker: bool) -> int:
    """Return the descriptor that the broker serves, if there is to be one."""
    ask = _return(_ASK if broker else _ALLOW)
    rules = {name: _fail(errno.ENOSYS) for name in _ABSENT}
    rules |= {name: _fail(errno.ENOTSUP) for name in _NUMBERS if "xattr" in name}
    # Without capabilities there is no owner to change to, but tar and cp try when they see user 0.
    rules |= {name: _fail(0) for name in _NUMBERS if "chown" in name}
    rules |= dict.fromkeys(("chmod", "fchmod", "fchmodat"), ask)
    rules["prlimit64"] = _when(0, 0, _return(_ALLOW)) + _when(2, 0, _when(2, 0, _return(_ALLOW), high=True))
    rules["prlimit64"] += _fail(errno.EPERM)
    # These could slow another sandbox that is being timed. Thread pools name their own threads by id, which the filter
    # cannot tell from another's, so a call that is not about the caller does nothing and succeeds.
    rules |= {name: _when(0, 0, _return(_ALLOW)) + _fail(0) for name in _NUMBERS if name.startswith("sched_")}
    for name, one_process in (("setpriority", 0), ("ioprio_set", 1)):
        rules[name] = _when(0, one_process, _when(1, 0, _return(_ALLOW))) + _fail(0)
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):  # Fast Open connects without `connect`.
        rules[name] = _when(flags, 0, _return(_ALLOW), _FAST_OPEN) + _fail(errno.ENOTSUP)
    rules["socket"] = _sockets(ask if tcp else [], unix, cuda)
    if not unix:  # A datagram socket can send to any path, even as half of a pair.
        pairs = (_when(1, kind, _return(_ALLOW), _TYPE_BITS) for kind in (_STREAM, _SEQPACKET))
        rules["socketpair"] = [step for pair in pairs for step in pair] + _fail(errno.EACCES)
    return _install(rules, _NEW_LISTENER if broker else 0)


def _sockets(tcp: Code, unix: bool, cuda: bool) -> Code:
    code = _when(0, _NETLINK, _when(2, 0, _return(_ALLOW)))  # Node and the C library list interfaces with it.
    if unix:
        code += _when(0, _UNIX, _return(_ALLOW))
    elif cuda:  # It listens on a socket of this type. Docker, D-Bus, tmux and SSH agents use another.
        code += _when(0, _UNIX, _when(1, _SEQPACKET, _return(_ALLOW), _TYPE_BITS))
    if tcp:
        code += _when(0, _INET, _when(1, _STREAM, _when(2, 0, tcp) + _when(2, _TCP, tcp), _TYPE_BITS))
    return code + _fail(errno.EAFNOSUPPORT)


def _step(operation: int, value: int, if_true: int = 0, if_false: int = 0) -> Code:
    return [struct.pack("HBBI", operation, if_true, if_false, value)]


def _return(action: int) -> Code:
    return _step(_RETURN, action)


def _fail(code: int) -> Code:
    return _return(_ERRNO | code)


def _when(argument: int, value: int, then: Code, mask: int = 0xFFFFFFFF, *, high: bool = False) -> Code:
    """Compare one half of an argument."""
    load = _step(_LOAD, 16 + 8 * argument + 4 * high) + _step(_AND, mask)
    return load + _step(_IF_EQUAL, value, 0, len(then)) + then


def _install(rules: dict[str, Code], flags: int) -> int:
    # Calls in another calling convention have other numbers, so none gets through.
    code = _step(_LOAD, 4) + _step(_IF_EQUAL, _MACHINES[os.uname().machine][1], 1) + _fail(errno.ENOSYS)
    code += _step(_LOAD, 0) + _step(_IF_AT_LEAST, _X32, 0, 1) + _fail(errno.ENOSYS)
    for name, rule in rules.items():
        if (call := number(name)) is not None:
            code += _step(_IF_EQUAL, call, 0, len(rule)) + rule
    code += _return(_ALLOW)
    program = b"".join(code)
    described = struct.pack("HP", len(code), linux.address(program))
    return linux.call("syscall", number("seccomp"), _SET_FILTER, flags, described)
