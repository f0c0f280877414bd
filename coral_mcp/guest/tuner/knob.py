"""What is known about one constant, and the line search along it."""

import math
from dataclasses import dataclass, field

from coral_mcp.guest.tuner.constants import Constant

FIRST_STEP = 0.15  # of the value
PRECISION = 1e-5  # of the first step; a float with a smaller step is settled
GROWTH = 1.8


@dataclass
class Knob:
    """The state of the line search along one constant. It is saved in the agent's home, by these field names.

    Gains are changes of score, positive when better. `promise` is the gain expected from the next step.
    """

    first: float
    step: float
    promise: float = 0.0
    settled: bool = False
    wins: int = 0
    losses: int = 0
    ties: int = 0
    failures: int = 0
    gained: float = 0.0
    drift: float = 0.0
    worst_loss: float = 0.0
    # The value that was last stepped from, and a [distance, gain] beside it that is known to be worse.
    anchor: float = 0.0
    worse: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, constant: Constant, direction: int) -> "Knob":
        size = abs(constant.value) * FIRST_STEP
        size = max(1, round(size)) if constant.literal.integer else size or FIRST_STEP
        return cls(first=size, step=size * direction)

    @property
    def tries(self) -> int:
        return self.wins + self.losses + self.ties + self.failures

    @property
    def matters(self) -> bool:
        return self.wins + self.losses > 0

    def won(self, old: float, new: float, gain: float) -> None:
        self.wins += 1
        self.gained += gain
        self.drift += new - old
        self.anchor, self.worse = new, [old - new, -gain]
        self.step = math.copysign(min(abs(new - old) * GROWTH, max(abs(new), 10 * self.first)), new - old)
        self.promise, self.settled = gain, False

    def lost(self, old: float, new: float, gain: float, integer: bool) -> None:
        self.losses += 1
        self.worst_loss = max(self.worst_loss, -gain)
        distance = new - old
        if self._brackets(old, distance):
            self._interpolate(distance, gain, integer)
        else:
            # What is lost on one side of a slope is often there to be gained on the other.
            self.promise = min(-gain, self.promise) if self.losses > 1 and self.promise else -gain
            self.anchor, self.worse, self.step = old, [distance, gain], -distance

    def tied(self, old: float, new: float) -> None:
        """Look further off and on the other side, in case this is a plateau and not a constant without effect."""
        self.ties += 1
        self.promise /= 4
        self.step = -(new - old) * 3
        self.settled = self.ties >= 2 + 2 * (self.wins + self.matters)

    def failed(self, old: float, new: float, integer: bool) -> None:
        self.failures += 1
        self.promise /= 2
        distance = new - old
        self.step = distance / 3 if self._brackets(old, distance) else -distance / 2
        self.settled = self._too_fine(distance, integer) if self.matters else self.failures >= 2
        if self.matters and integer and not self._brackets(old, distance):
            self.settled = False
            self.anchor, self.worse = old, [distance, -self.worst_loss - self.gained]

    def reopen(self) -> None:
        """Other constants have moved, so the best value of this one may have too."""
        self.settled, self.worse = False, []
        self.step = math.copysign(max(abs(self.step), self.first / 100), self.step)

    def _brackets(self, old: float, distance: float) -> bool:
        return bool(self.worse) and self.anchor == old and self.worse[0] * distance < 0

    def _too_fine(self, distance: float, integer: bool) -> bool:
        return abs(distance) <= (1 if integer else self.first * PRECISION)

    def _interpolate(self, distance: float, gain: float, integer: bool) -> None:
        """Both sides are worse: aim at the top of the parabola through the three points."""
        other, other_gain = self.worse
        curvature = (gain / distance - other_gain / other) / (distance - other)
        slope = gain / distance - curvature * distance
        top = -slope / (2 * curvature) if curvature < 0 else 0.0
        widest = max(abs(distance), abs(other))
        self.step = math.copysign(max(abs(top), widest / 8), top)
        self.promise = max(slope * top / 2, min(-gain, -other_gain) / 50)
        self.worse = []
        self.settled = self._too_fine(widest, integer)
