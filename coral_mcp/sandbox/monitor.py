"""Ends a sandbox on the host whose processes, taken together, are past its memory or its number of processes.

Without cgroups the kernel limits only each process, so this looks at the tree under `/proc` from time to time.
A sandbox's supervisor adopts orphans, so nothing can leave that tree.
"""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from coral_mcp.guest.launch.processes import read
from coral_mcp.sandbox.protocol import Resources, Sandbox

ExceededLimit = Literal["memory", "processes"]
SOONEST, LATEST = 0.5, 2.0
"""Seconds between looks, and `SOONEST` before the first."""
_SHARE = 500
_OURS = 2
"""The supervisor, and `bwrap`."""
_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)", re.MULTILINE)


def supported() -> bool:
    return os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def gap(*, counts_processes: bool) -> str:
    """What is left of the promise, given whether the kernel limits the number of processes."""
    if not supported():
        rest = "" if counts_processes else " The number of processes is not limited."
        return f"Memory is limited for each process, not for a sandbox as a whole.{rest}"
    what = "total memory is" if counts_processes else "total memory and its number of processes are"
    return f"A sandbox's {what} checked only every {SOONEST:g} to {LATEST:g} seconds, so a burst can pass the limit."


def passed_limit(sandbox: Sandbox) -> ExceededLimit | None:
    """The limit for which a watch ended this sandbox, if one did."""
    watch = getattr(sandbox, "watch", None)
    return watch.passed if isinstance(watch, LimitMonitor) else None


def begin(sandbox: Sandbox) -> None:
    """Call this before untrusted code runs. Until then a sandbox that waits costs nothing."""
    if isinstance(watch := getattr(sandbox, "watch", None), LimitMonitor):
        watch.begin()


class LimitMonitor:
    """In a thread of its own, so that a busy server does not look away."""

    def __init__(self, root: int, resources: Resources, end: Callable[[], None]) -> None:
        self.passed: ExceededLimit | None = None
        self._root = root
        self._resources = resources
        self._end = end
        self._begun = False
        self._over = threading.Event()
        self._ending = threading.Lock()

    def begin(self) -> None:
        if not self._begun and supported():
            self._begun = True
            threading.Thread(target=self._keep, name="sandbox watch", daemon=True).start()

    def close(self) -> None:
        """After this, `end` is not called."""
        with self._ending:
            self._over.set()

    def _keep(self) -> None:
        pause = SOONEST
        while not self._over.wait(pause):
            began = time.thread_time()
            if passed := self._look():
                with self._ending, suppress(OSError):
                    if not self._over.is_set():
                        self.passed = passed
                        self._end()
                return
            pause = min(max((time.thread_time() - began) * _SHARE, SOONEST), LATEST)

    def _look(self) -> ExceededLimit | None:
        waiting, found, count = [str(self._root)], dict[str, str](), 0
        while waiting:
            if (process := waiting.pop()) in found or not (threads := _threads(process)):
                continue
            found[process] = threads[-1]  # The first may have ended, and would then show no memory.
            if (count := count + len(threads)) > self._resources.processes + _OURS:
                return "processes"
            for thread in threads:
                waiting += read(f"{thread}/children").decode().split()
        return "memory" if _hold_more_than(self._resources.memory, list(found.values())) else None


def _hold_more_than(limit: int, processes: list[str]) -> bool:
    if sum(_bytes(_RESIDENT, f"{each}/status") for each in processes) <= limit:
        return False
    # That counted the pages that forks share once for each. This is exact, but slow, and a process can forbid it.
    shares = (
        _bytes(_PROPORTIONAL, f"{each}/smaps_rollup") or _bytes(_RESIDENT, f"{each}/status") for each in processes
    )
    return sum(shares) > limit


def _threads(process: str) -> list[str]:
    try:
        return [f"/proc/{process}/task/{each}" for each in os.listdir(f"/proc/{process}/task")]
    except OSError:
        return []


def _bytes(fields: re.Pattern[bytes], file: str) -> int:
    return 1024 * sum(map(int, fields.findall(read(file))))
