"""What a grader is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Task:
    id: str
    name: str
    description: str
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class Score:
    value: float | None
    name: str
    explanation: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class ScoreBundle:
    scores: dict[str, Score]
    aggregated: float | None = None
    is_public: bool = True
    feedback: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    def get(self, name: str) -> Score | None:
        return self.scores.get(name)

    def get_score_value(self, name: str, default: float = 0.0) -> float:
        return self._values().get(name, default)

    def compute_aggregated(self, weights: dict[str, float] | None = None) -> float:
        pairs = [(value, (weights or {}).get(name, 1.0)) for name, value in self._values().items()]
        whole = sum(weight for _, weight in pairs)
        return sum(value * weight for value, weight in pairs) / whole if whole > 0 else 0.0

    def _values(self) -> dict[str, float]:
        return {name: float(score.value) for name, score in self.scores.items() if score.value is not None}
