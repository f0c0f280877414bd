"""Rate limiting."""

import time


class TokenBucket:
    """Starts full. It is not thread-safe."""

    def __init__(self, size: float, seconds: float) -> None:
        """It takes `seconds` to fill from empty."""
        self._size = size
        self._rate = size / seconds
        self._level = size
        self._at = time.monotonic()

    def wait_for(self, amount: float) -> float:
        """Seconds until `amount` is available. An amount larger than the bucket needs a full bucket."""
        self._refill()
        return max(min(amount, self._size) - self._level, 0) / self._rate

    def take(self, amount: float) -> float:
        """Consume `amount`, even if the level goes below zero. Return the seconds until it is back at zero."""
        self._refill()
        self._level -= amount
        return max(-self._level, 0) / self._rate

    def _refill(self) -> None:
        now = time.monotonic()
        self._level, self._at = min(self._level + (now - self._at) * self._rate, self._size), now
