"""`Stream`, and `load_stream`, which finds one by path or name and checks every line of it."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from coral_mcp import locations, text
from coral_mcp.errors import CoralError
from coral_mcp.task.readers import bundled_names, read_task
from coral_mcp.task.spec import TaskSpec, task_name
from coral_mcp.task.streams import entries
from coral_mcp.task.streams.definitions import define_answer, define_cases, statement_of
from coral_mcp.task.streams.entries import Keys, StreamEntry, error_at, missing_key_error, number_of, text_of, value_of
from coral_mcp.task.task import Task, short_digest
from coral_mcp.task.yaml_file import YamlFile

ProblemKind = Literal["answer", "cases", "task"]
MAX_PROBLEMS = 10_000
MAX_NICHES = 64
MAX_NICHE_LENGTH = 40


@dataclass(frozen=True)
class StreamProblem:
    name: str
    niche: str
    kind: ProblemKind
    definition: str
    """JSON from which `task_of` makes the task. It holds the hidden answer or cases."""
    source: Task | None
    """Only for the kind `task`."""
    worst: float | None
    """The score that earns a reward of 0. None for the seed's."""
    best: float | None
    """The score that earns 1. None if any gain over `worst` does."""


@dataclass(frozen=True)
class Stream:
    name: str
    file: Path
    problems: tuple[StreamProblem, ...]

    @property
    def niches(self) -> dict[str, int]:
        """The number of problems in each niche, in order of first appearance."""
        return dict(Counter(each.niche for each in self.problems))

    @property
    def tasks(self) -> list[Task]:
        """The problems that are task folders."""
        return [each.source for each in self.problems if each.source]

    @property
    def hidden(self) -> tuple[Path, ...]:
        """Paths that must never reach an agent."""
        return (self.file, *(path for task in self.tasks for path in task.hidden))

    def digest(self) -> str:
        """Changes with any problem, but not with a task's seed."""
        return short_digest(str([each.source.digest() if each.source else each for each in self.problems]))


def niche_name(written: str) -> str:
    """`Number Theory` and `number_theory` are both `number-theory`. Raises `ValueError` if nothing is left."""
    spaced = " ".join(written[:1000].split())
    shown = "".join(filter(str.isprintable, spaced))
    lowered = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", shown).lower())
    if not (name := re.sub(r"[\s_-]+", "-", lowered).strip("-")[:MAX_NICHE_LENGTH].rstrip("-")):
        raise ValueError("a niche needs a name, such as geometry")
    return name


class _TaskFolders:
    """Loads the problems that are task folders, each once, however often it is listed."""

    def __init__(self, base: Path, requirements: Sequence[str]) -> None:
        self._base = base
        self._requirements = requirements
        self._known: dict[str, Task] = {}

    def load(self, written: str) -> Task:
        if written not in self._known:
            try:
                self._known[written] = read_task(str(self._find(written)), self._requirements)
            except CoralError as error:
                raise ValueError(str(error)) from None
        return self._known[written]

    def _find(self, written: str) -> Path:
        paths = [self._base / os.path.expanduser(each) for each in (written, written.replace("\\", "/"))]
        if found := next(filter(os.path.exists, paths), None):
            return found
        names = bundled_names()
        if (name := written.lower().replace("-", "_")) in names:
            return locations.bundled("tasks") / name
        beside = sorted(file.parent.name for file in self._base.glob("*/task.y*ml"))
        advice = f"Paths start from the stream's folder. {text.did_you_mean(written, [*beside, *names])}"
        raise ValueError(f"'{written}' is no folder or bundled task. {advice}")


def _reward_range(keys: Keys, spec: TaskSpec) -> tuple[float | None, float | None]:
    """The scores that earn 0 and 1."""
    merit = spec.direction.merit
    scores_a_share = spec.grader.use == "cases" and spec.grader.options.get("score") == "passed"
    worst, best = number_of(keys, "worst"), number_of(keys, "best")
    if worst is None and scores_a_share:
        worst = 0.0
    if best is None:
        best = 1.0 if scores_a_share else max(spec.references.values(), key=merit, default=None)
    if worst is not None and best is not None and merit(best) <= merit(worst):
        scores = f"'best' ({text.score(best)}) is no better than 'worst' ({text.score(worst)})"
        raise ValueError(f"{scores}, since {spec.direction.phrase} in this task. Set both.")
    return worst, best


def bundled_streams() -> dict[str, Path]:
    return {file.stem: file for file in sorted(locations.bundled("streams").glob("*.jsonl"))}


def load_stream(reference: str, requirements: Sequence[str] = ()) -> Stream | None:
    """None if `reference` is not a stream, and so may be a task. `requirements` are added to its task folders."""
    if (file := _find(reference)) is None or (listed := _entries(file)) is None:
        return None
    problems = _problems(file, listed, _TaskFolders(file.parent, requirements))
    if not problems:
        raise CoralError(f"{file} holds no problems. Write one on each line.")
    return Stream(text.one_line(file.stem, 100) or "stream", file.resolve(), _with_unique_names(problems))


def _find(reference: str) -> Path | None:
    path = Path(os.path.expanduser(reference))
    if os.path.isfile(path):
        return path.absolute()
    own_task = os.path.isdir(path) and any(path.glob("task.y*ml"))
    return None if own_task else bundled_streams().get(reference.lower())


def _entries(file: Path) -> Iterable[StreamEntry] | None:
    suffix = file.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return entries.read_json_lines(file)
    if suffix == ".txt":
        return entries.read_folder_list(file)
    if suffix in (".yaml", ".yml"):
        try:
            parsed = YamlFile(file)
        except CoralError:  # Another system's reader may accept it. If none does, ours reports the same error.
            return None
        return entries.read_yaml(parsed) if entries.lists_tasks(parsed) else None
    return None


def _problems(file: Path, listed: Iterable[StreamEntry], folders: _TaskFolders) -> list[tuple[StreamProblem, bool]]:
    """Each problem, and whether its entry gave it an id."""
    problems: list[tuple[StreamProblem, bool]] = []
    lines: dict[str, int] = {}
    niches: set[str] = set()
    for entry in listed:
        try:
            if len(problems) == MAX_PROBLEMS:
                raise ValueError(f"a stream holds at most {MAX_PROBLEMS:,} problems. Split the file.")
            problem = _problem(entry, folders)
            niches.add(problem.niche)
            if len(niches) > MAX_NICHES:
                raise ValueError(f"'{problem.niche}' is one more than the limit of {MAX_NICHES} niches. Merge some.")
            if name := _chosen_name(entry.keys):
                if (first := lines.setdefault(name.casefold(), entry.line)) != entry.line:
                    raise ValueError(f"the id '{name}' is on line {first} too. Give each problem its own.")
                problem = replace(problem, name=name)
        except ValueError as error:
            raise error_at(file, entry.line, str(error)) from None
        problems.append((problem, bool(name)))
    return problems


def _problem(entry: StreamEntry, folders: _TaskFolders) -> StreamProblem:
    keys = entry.keys
    has_answer, has_cases = (value_of(keys, key) is not None for key in ("answer", "cases"))
    if not (has_answer or has_cases) and (folder := text_of(keys, "task", 4096).strip()):
        source = folders.load(folder)
        niche = _niche(keys, source.spec.name)
        return StreamProblem(source.spec.name, niche, "task", "{}", source, *_reward_range(keys, source.spec))
    if not (statement := statement_of(keys)):
        raise missing_key_error(keys, *(("problem",) if has_answer or has_cases else ("problem", "task")))
    if has_answer and has_cases:
        raise ValueError("a problem has 'answer' or 'cases', not both. Remove one.")
    if not (has_answer or has_cases):
        raise missing_key_error(keys, "answer", "cases")
    definition = define_answer(keys, statement) if has_answer else define_cases(keys, statement)
    name = f"problem-{entry.line}"
    return StreamProblem(name, _niche(keys, ""), "answer" if has_answer else "cases", definition, None, 0.0, 1.0)


def _niche(keys: Keys, default: str) -> str:
    written = text_of(keys, "niche", 1000) or default
    try:
        return niche_name(written)
    except ValueError:
        raise missing_key_error(keys, "niche") from None


def _chosen_name(keys: Keys) -> str:
    written = text_of(keys, "id", 1000)
    try:
        return written and task_name(written.strip())
    except ValueError as error:
        raise ValueError(f"id: {error}.") from None


def _with_unique_names(problems: list[tuple[StreamProblem, bool]]) -> tuple[StreamProblem, ...]:
    """An explicit id is kept. Any other name gets a number if it is taken."""
    taken = {problem.name.casefold() for problem, chosen in problems if chosen}
    counts: dict[str, int] = {}
    named = []
    for problem, chosen in problems:
        name = problem.name
        while not chosen and name.casefold() in taken:
            counts[problem.name] = counts.get(problem.name, 1) + 1
            name = f"{problem.name[:90]}-{counts[problem.name]}"
        taken.add(name.casefold())
        source = problem.source and replace(problem.source, spec=problem.source.spec.model_copy(update={"name": name}))
        named.append(replace(problem, name=name, source=source))
    return tuple(named)
