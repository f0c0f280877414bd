"""A member's draft, as others are shown it and as it is compared with theirs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from coral_mcp import text
from coral_mcp.guest.kit.answers import ANSWER_FILE, MAX_ANSWER, canonical
from coral_mcp.store.meetings import Step
from coral_mcp.store.store import Store
from coral_mcp.workspace import diff

MAX_SHOWN = 8000


@dataclass(frozen=True)
class Draft:
    step: Step
    position: str
    """Equal for drafts that give the same answer."""
    shown: str

    @property
    def agent(self) -> str:
        return self.step.agent


def answer_in(store: Store, tree: str) -> str:
    entry = store.snapshots.files(tree).get(ANSWER_FILE)
    fits = entry and entry.size <= MAX_ANSWER
    return store.snapshots.read(entry.oid).decode(errors="replace").strip() if entry and fits else ""


def draft_of(store: Store, step: Step, is_answer: bool) -> Draft:
    assert step.tree is not None
    assert step.parent is not None
    if is_answer:
        answer = answer_in(store, step.tree)
        return Draft(step, canonical(answer), f"Answer: {answer}")
    old, new = (
        diff.FileSet.stored(store.snapshots, each) for each in (store.attempts.get(step.parent).tree, step.tree)
    )
    changes = text.cut(diff.unified(old, new), MAX_SHOWN) or "None."
    return Draft(step, step.tree, f"Changes to a{step.parent}:\n{changes}")


def majority(drafts: Sequence[Draft]) -> Draft | None:
    """The first draft of a position that more than half hold."""
    counts = Counter(each.position for each in drafts)
    return next((each for each in drafts if 2 * counts[each.position] > len(drafts)), None)


def unanimous(drafts: Sequence[Draft]) -> bool:
    return len({each.position for each in drafts}) <= 1
