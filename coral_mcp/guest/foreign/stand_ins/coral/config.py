"""The `grader` section of a task."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class GraderConfig:
    entrypoint: str = ""
    timeout: float = 300
    direction: str = "maximize"
    args: dict[str, Any] = field(default_factory=dict)
