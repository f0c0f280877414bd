"""The measures of a run, for the whole population and for each brand. docs/analysis.md defines each."""

import statistics
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

from coral_mcp.analysis import lineage
from coral_mcp.analysis.progress import CumulativeCost, RunningTime
from coral_mcp.analysis.rows import spend_of
from coral_mcp.store.history import GradedAttempt
from coral_mcp.store.store import Store

NEAR = 0.01
LARGEST_GAINS = 5
Json = dict[str, Any]


def measures(store: Store) -> Json:
    run = _RunMeasures(store)
    brands = sorted(set(run.brand_of.values()))
    return {
        "all": run.group(None),
        "brands": {brand: run.group(brand) for brand in brands},
        "since_record": run.since_record(),
        "largest_gains": run.largest_gains(),
        "transfers": lineage.transfers(run.attempts, run.crossed),
    }


def _share(steps: Sequence[GradedAttempt], test: Callable[[GradedAttempt], object]) -> Json:
    count = sum(1 for step in steps if test(step))
    return {"count": count, "of": len(steps), "share": count / len(steps) if steps else None}


def _improved(step: GradedAttempt) -> bool:
    return step.status == "improved"


def _median(values: Iterable[float]) -> float | None:
    return statistics.median(listed) if (listed := list(values)) else None


class _RunMeasures:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._task = task = store.tasks.first()
        self._steps = store.history.graded(task.name)
        self._clock = RunningTime(store.history.periods())
        self._charges = store.history.charges()
        self._spent = store.spend.subtotals(in_flight=not store.folder.is_held())
        self._reads = store.history.knowledge_reads()
        self._written = store.history.write_counts()
        self._overlaps = lineage.title_overlaps(store.history.titles(task.name))
        self.brand_of = {agent.name: agent.brand for agent in store.agents.all()}
        self.attempts = [step for step in self._steps if step.counted and step.status != "pending"]
        self.crossed = lineage.built_on_peers(self._steps, lineage.ParentResolver(store.history.uncounted(task.name)))
        self._takers = lineage.first_reuses(self.attempts, self.crossed)
        self._informed = lineage.submitted_after_reading(self.attempts, self._reads)
        self._submissions = sorted(step.submitted for step in self.attempts)
        records = (step for step in self._steps if step.record)
        self._gains = {new.number: (new.merit or 0) - (old.merit or 0) for old, new in pairwise(records)}

    def group(self, brand: str | None) -> Json:
        names = {name for name, own in self.brand_of.items() if brand in (None, own)}
        steps = [step for step in self.attempts if step.agent in names]
        records = [step for step in steps if step.record]
        spend = spend_of(part for part in self._spent if brand in (None, part.brand))
        gain, whole = sum(self._gains.get(step.number, 0) for step in records), sum(self._gains.values())
        pairs = [value for pair, value in self._overlaps.items() if not names.isdisjoint(pair)]
        return {
            "agents": len(names),
            "attempts": len(steps),
            "records": _share(steps, lambda step: step.record),
            "improved": _share(steps, _improved),
            "share_of_gain": gain / whole if whole else None,
            "spend": spend,
            "cost_per_record": spend["cost"] / len(records) if records and spend["cost"] is not None else None,
            **self._milestones(steps, brand),
            "on_peers": self._split(steps, lambda step: step.number in self.crossed),
            "uptake": self._uptake(records),
            "knowledge": self._knowledge(names),
            "after_reading": self._split(steps, lambda step: step.number in self._informed),
            "overlap": {"mean": statistics.fmean(pairs) if pairs else None, "pairs": len(pairs)},
        }

    def since_record(self) -> Json | None:
        latest = next((step for step in reversed(self._steps) if step.record), None)
        if latest is None:
            return None
        seconds = self._store.settings.elapsed(live=self._store.folder.is_held()) - self._clock(latest.graded)
        attempts = sum(step.graded > latest.graded for step in self.attempts)
        return {"attempt": f"a{latest.number}", "attempts": attempts, "seconds": round(max(seconds, 0), 3)}

    def largest_gains(self) -> list[Json]:
        numbers = sorted(self._gains, key=lambda number: -self._gains[number])[:LARGEST_GAINS]
        found = (self._store.attempts.get(number) for number in numbers)
        return [
            {
                "id": each.id,
                "agent": each.agent,
                "title": each.title,
                "score": each.score,
                "gain": self._gains[each.number],
            }
            for each in found
        ]

    def _milestones(self, steps: Sequence[GradedAttempt], brand: str | None) -> Json:
        """A brand's are in its own attempts and cost. The whole run's can be reached by the seed."""
        meter = CumulativeCost(each for each in self._charges if brand in (None, each.brand))
        seed = [step for step in self._steps if step.number == self._task.seed and brand is None]

        def first_at(merit: float) -> Json | None:
            for count, step in enumerate([*seed, *steps], 1 - len(seed)):
                if step.merit is not None and step.merit >= merit:
                    place = {
                        "attempts": count,
                        "seconds": round(self._clock(step.graded), 3),
                        "cost": meter(step.graded),
                    }
                    return {"id": f"a{step.number}", "score": step.score, **place}
            return None

        best = max((step.merit for step in (*seed, *steps) if step.merit is not None), default=None)
        merit_of, references = self._task.direction.merit, self._task.references
        return {
            "to_best": None if best is None else first_at(best),
            "to_references": {
                label: first_at(merit_of(score) - NEAR * abs(score)) for label, score in references.items()
            },
        }

    def _split(self, steps: Sequence[GradedAttempt], test: Callable[[GradedAttempt], bool]) -> Json:
        return {
            "attempts": _share(steps, test),
            "records": _share([step for step in steps if step.record], test),
            "improved": _share([step for step in steps if test(step)], _improved),
            "others_improved": _share([step for step in steps if not test(step)], _improved),
        }

    def _uptake(self, records: Sequence[GradedAttempt]) -> Json:
        taken = [(record, self._takers[record.number]) for record in records if record.number in self._takers]
        order = self._submissions
        return {
            "records": _share(records, lambda record: record.number in self._takers),
            "seconds": _median(
                max(self._clock(child.submitted) - self._clock(record.graded), 0) for record, child in taken
            ),
            "attempts": _median(
                max(bisect_right(order, child.submitted) - bisect_right(order, record.graded), 1)
                for record, child in taken
            ),
        }

    def _knowledge(self, names: set[str]) -> Json:
        written = {kind: sum(self._written[name, kind] for name in names) for kind in ("note", "entry", "skill")}
        read = [each.kind for each in self._reads if each.agent in names]
        return {
            "notes_written": written["note"],
            "note_additions": written["entry"] - written["note"],
            "notes_read": read.count("note"),
            "skills_published": written["skill"],
            "skills_used": read.count("skill"),
        }
