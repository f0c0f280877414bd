"""Ends a sandbox on the host when its processes together exceed its memory or process limit.

Without cgroups the kernel limits only each process, so this polls the process tree in `/proc`.
A sandbox's supervisor adopts orphans, so nothing can leave that tree.
"""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from coral_mcp.guest.launch.linux import read
from coral_mcp.sandbox.protocol import ExceededLimit, Resources

_MIN_INTERVAL, _MAX_INTERVAL = 0.5, 2.0
_INTERVAL_PER_POLL_TIME = 500
"""Within those bounds, wait this many times as long as the last poll took."""
_OWN_PROCESSES = 2
"""The supervisor, and `bwrap`."""
_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)", re.MULTILINE)


def supported() -> bool:
    return os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def gap(*, counts_processes: bool) -> str:
    """Describe how far the limits can be exceeded, given whether the kernel limits the number of processes."""
    if not supported():
        rest = "" if counts_processes else " The number of processes is not limited."
        return f"Memory is limited for each process, not for a sandbox as a whole.{rest}"
    what = "total memory is" if counts_processes else "total memory and its number of processes are"
    interval = f"{_MIN_INTERVAL:g} to {_MAX_INTERVAL:g} seconds"
    return f"A sandbox's {what} checked only every {interval}, so a burst can pass the limit."


class LimitMonitor:
    """Polls in a thread of its own, so that a busy event loop does not delay it."""

    def __init__(self, root: int, resources: Resources, end: Callable[[], None]) -> None:
        self.exceeded: ExceededLimit | None = None
        self._root = root
        self._resources = resources
        self._end = end
        self._started = False
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def start(self) -> None:
        if not self._started and supported():
            self._started = True
            threading.Thread(target=self._poll, name="limit monitor", daemon=True).start()

    def close(self) -> None:
        """After this, `end` is not called."""
        with self._lock:
            self._closed.set()

    def _poll(self) -> None:
        interval = _MIN_INTERVAL
        while not self._closed.wait(interval):
            began = time.thread_time()
            if exceeded := self._check():
                with self._lock, suppress(OSError):
                    if not self._closed.is_set():
                        self.exceeded = exceeded
                        self._end()
                return
            interval = min(max((time.thread_time() - began) * _INTERVAL_PER_POLL_TIME, _MIN_INTERVAL), _MAX_INTERVAL)

    def _check(self) -> ExceededLimit | None:
        pending, found, count = [str(self._root)], dict[str, str](), 0
        while pending:
            if (process := pending.pop()) in found or not (threads := _threads(process)):
                continue
            found[process] = threads[-1]  # The first may have ended, and would then show no memory.
            if (count := count + len(threads)) > self._resources.processes + _OWN_PROCESSES:
                return "processes"
            for thread in threads:
                pending += read(f"{thread}/children").decode().split()
        return "memory" if _use_more_than(self._resources.memory, list(found.values())) else None


def _use_more_than(limit: int, processes: list[str]) -> bool:
    if sum(_sum_bytes(_RESIDENT, f"{each}/status") for each in processes) <= limit:
        return False
    # That counted shared pages once per process. This is exact, but slow, and a process can deny access to it.
    shares = (
        _sum_bytes(_PROPORTIONAL, f"{each}/smaps_rollup") or _sum_bytes(_RESIDENT, f"{each}/status")
        for each in processes
    )
    return sum(shares) > limit


def _threads(process: str) -> list[str]:
    try:
        return [f"/proc/{process}/task/{each}" for each in os.listdir(f"/proc/{process}/task")]
    except OSError:
        return []


def _sum_bytes(fields: re.Pattern[bytes], file: str) -> int:
    return 1024 * sum(map(int, fields.findall(read(file))))
