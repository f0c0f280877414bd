"""What the tuner keeps across restarts."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from coral_mcp.guest.tuner.knob import Knob


@dataclass
class Memory:
    knobs: dict[str, Knob] = field(default_factory=dict)
    seen: list[str] = field(default_factory=list)  # the latest attempts that were learnt from
    best: str = "a0"  # the attempt that was last built on
    attempts: int = 0
    note: str = ""
    noted_at: int = 0
    noted: dict[str, str] = field(default_factory=dict)  # by label, the verdict that the note last gave

    @classmethod
    def load(cls, path: Path) -> "Memory":
        """A missing or damaged file means starting afresh, which costs only some repeated attempts."""
        try:
            saved = json.loads(path.read_text())
            return cls(**{**saved, "knobs": {key: Knob(**knob) for key, knob in saved["knobs"].items()}})
        except (OSError, ValueError, TypeError, KeyError):
            return cls()

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)
