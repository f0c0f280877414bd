"""One round: a run on one back end, and a seeded series of faults."""

import itertools
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import anyio

from benchmarks.faults.faults import FAULTS, RECOVERING, SERVER, Fault
from benchmarks.faults.processes import CheckFailed
from benchmarks.faults.testbed import Testbed, open_testbed
from coral_mcp.sandbox.backends import probe

_NEEDS_ROOT = "it takes root, and namespaces from 'unshare'"


@dataclass
class Result:
    sandbox: str
    hits: Counter[str] = field(default_factory=Counter)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why, by the fault's name."""
    checked: dict[str, int] = field(default_factory=dict)
    failure: str = ""

    @property
    def kills(self) -> int:
        return sum(self.hits[each.name] for each in FAULTS if each.is_kill)

    def lacks(self, fault: Fault, kills: int) -> bool:
        return self.kills < kills or not self.hits[fault.name]


def shares(kills: int, sandboxes: Sequence[str]) -> Counter[str]:
    """Docker gets half as many as each of the others, since it takes several times as long to recover."""
    turns = [*sandboxes, *(each for each in sandboxes if each != "docker")]
    return Counter(itertools.islice(itertools.cycle(turns), kills))


def skip_reason(sandbox: str, confined: bool) -> str | None:
    if sandbox == "docker" and not (confined and shutil.which("dockerd") and shutil.which("docker")):
        return f"an engine of its own needs 'dockerd' and 'docker', and {_NEEDS_ROOT}"
    return anyio.run(probe, sandbox)


def run_round(sandbox: str, kills: int, seed: int, work: Path, confined: bool, say: Callable[[str], None]) -> Result:
    result, random = Result(sandbox), Random(f"{seed} {sandbox}")
    faults = [each for each in FAULTS if each.needs != "engine" or sandbox == "docker"]
    result.skipped = {each.name: _NEEDS_ROOT for each in faults if each.needs and not confined}
    faults = [each for each in faults if each.name not in result.skipped]
    try:
        with open_testbed(work, sandbox, confined, random) as testbed:
            for step in schedule(faults, random):
                if not any(result.lacks(each, kills) for each in faults):
                    break
                if any(result.lacks(each, kills) for each in step):
                    _inject(step, testbed, Random(random.random()), result, kills, say)
            ledger, attempts = testbed.shared.ledger, testbed.finish()
            result.checked = {"Attempts": attempts, "Notes": len(ledger.notes), "Skills": len(ledger.skills)}
    except CheckFailed as error:
        result.failure = str(error)
        say(f"{sandbox} FAILED: {error}")
    return result


def schedule(faults: Sequence[Fault], random: Random) -> Iterator[tuple[Fault, ...]]:
    """Each kind once, and then by weight. A step's faults come with no time to recover between them."""
    first = [each for each in faults if each is not SERVER]
    weights = [each.weight for each in faults]
    drawn = (random.choices(faults, weights)[0] for _ in itertools.count())
    for fault in itertools.chain(random.sample(first, len(first)), drawn):
        yield (SERVER, fault) if fault is RECOVERING else (fault,)


def _inject(
    step: Sequence[Fault], testbed: Testbed, random: Random, result: Result, kills: int, say: Callable[[str], None]
) -> None:
    began = time.monotonic()
    time.sleep(random.uniform(0, 0.3))
    for fault in step:
        if result.lacks(fault, kills):
            hit = fault.inject(testbed, random)
            result.hits[fault.name] += hit
            say(f"{result.sandbox} {result.kills}/{kills}: {fault.name}{'' if hit else ' (missed, so not counted)'}")
    testbed.recover()
    say(f"    recovered and checked after {time.monotonic() - began:.1f} s")
