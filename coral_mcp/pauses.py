"""Detects when this process was suspended (system sleep, SIGSTOP), so that time limits can leave that time out.

No single clock excludes both: the monotonic clock stops during a system's sleep, but not under SIGSTOP. So a thread
wakes several times a second, and a late wake-up is a pause.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_TICK = 0.1
SHORTEST = 0.5
"""Seconds. A shorter delay is ordinary on a busy machine."""


@dataclass(frozen=True)
class Pause:
    """Its times are those of `time.time`."""

    start: float
    end: float


class _Detector:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pauses: list[Pause] = []
        self._users = 0
        self._stop = threading.Event()
        self._wall = self._cpu = 0.0

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._wall, self._cpu, self._stop = time.time(), time.process_time(), threading.Event()
                threading.Thread(target=self._tick, args=[self._stop], name="pause detector", daemon=True).start()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stop.set()

    def ending_after(self, moment: float) -> list[Pause]:
        self._check()  # After a pause, the caller may well run before the thread does.
        return [pause for pause in self._pauses if pause.end > moment]

    def _tick(self, stop: threading.Event) -> None:
        while not stop.wait(_TICK):
            self._check()

    def _check(self) -> None:
        with self._lock:
            wall, cpu = time.time(), time.process_time()
            # A thread that holds the interpreter's lock delays this one too, but it uses the processor meanwhile.
            if self._users and wall - self._wall - (cpu - self._cpu) > SHORTEST:
                self._pauses.append(Pause(self._wall, wall))
            self._wall, self._cpu = wall, cpu


_detector = _Detector()


@contextmanager
def detecting() -> Iterator[None]:
    """Pauses are detected only while at least one thread is inside this block."""
    _detector.acquire()
    try:
        yield
    finally:
        _detector.release()


def since(moment: float) -> list[Pause]:
    return [Pause(max(pause.start, moment), pause.end) for pause in _detector.ending_after(moment)]


def seconds_since(moment: float) -> float:
    """How long the process has been paused since `moment`."""
    return sum(pause.end - pause.start for pause in since(moment))


def running_time(moment: float) -> float:
    """Seconds since `moment`, not counting pauses."""
    return time.time() - moment - seconds_since(moment)


def deadline(start: float, seconds: float) -> float:
    """When `seconds` of running time will have passed since `start`, unless there is a further pause."""
    return start + seconds + seconds_since(start)
