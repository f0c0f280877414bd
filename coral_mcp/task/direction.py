"""Whether higher or lower scores are better. All comparisons of scores go through this."""

import unicodedata
from enum import StrEnum


class Direction(StrEnum):
    MAXIMIZE = "maximize"
    MINIMIZE = "minimize"

    @classmethod
    def _missing_(cls, value: object) -> "Direction | None":
        word = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("ise", "ize")
        return next((member for member in cls if word in (member.value, member.value[:3])), None)

    def merit(self, score: float) -> float:
        """The score, signed so that more is always better."""
        return score if self is Direction.MAXIMIZE else -score

    def gain(self, score: float, over: float) -> float:
        return self.merit(score) - self.merit(over)

    def reaches(self, score: float, target: float) -> bool:
        return self.gain(score, target) >= 0

    @property
    def phrase(self) -> str:
        return "higher is better" if self is Direction.MAXIMIZE else "lower is better"
