"""The options of each reusable grader, and their checks when a task loads. To add one, see `evaluators/README.md`."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from coral_mcp import text
from coral_mcp.guest.kit.cases import read_cases
from coral_mcp.guest.kit.files import Unreadable, heading
from coral_mcp.guest.kit.labels import inputs_of, read_labels
from coral_mcp.guest.kit.metrics import METRICS
from coral_mcp.guest.kit.rubric import read_rubric
from coral_mcp.task.direction import Direction
from coral_mcp.task.quantities import AnyCase, Command, Count, Duration, Number, Text, Texts
from coral_mcp.task.spec import GraderSpec, TaskSpec
from coral_mcp.task.yaml_file import FileModel, Location, YamlFile, path_from


def _function(target: str) -> str:
    if not re.fullmatch(r"[^:\s]+:[\w.]+", target):
        raise ValueError("write it as module:function, such as solution:solve")
    return target


def _pattern(source: str) -> str:
    try:
        re.compile(source)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"this is not a valid regular expression: {error}") from None
    return source


def _metric(value: object) -> str:
    name = heading(str(value)).replace("\u00b2", "2")
    name = {"roc_auc": "auc", "logloss": "log_loss", "f1_macro": "macro_f1"}.get(name, name)
    if name not in METRICS:
        raise ValueError(f"'{value}' is not a known metric. {text.did_you_mean(name, METRICS)}".rstrip("."))
    return name


def _class(value: object) -> object:
    return str(value) if isinstance(value, bool) else value


Function = Annotated[str, AfterValidator(_function)]
Pattern = Annotated[Text, AfterValidator(_pattern)]


class GraderOptions(FileModel):
    """The `grader.options` of one reusable grader. Its fields' docstrings go into the JSON Schema."""

    hidden_files: ClassVar[tuple[str, ...]] = ()
    """The options that name something in `grader.path`."""
    needs_judge: ClassVar[bool] = False
    gaps: ClassVar[tuple[str, ...]] = ()
    """Reasons to doubt this grader's scores, as sentences. Every attempt records them."""

    def read(self, option: str, folder: Path) -> None:
        """Read a hidden file as the grader will. Raises `Unreadable`."""

    def direction(self) -> tuple[Direction, str] | None:
        """The direction that the score must have, and what the score is."""
        return None

    def timed(self) -> bool:
        """Whether the score is a time, so that gradings must not run in parallel."""
        return False

    def _one_of(self, *names: str) -> None:
        if sum(getattr(self, name) is not None for name in names) != 1:
            raise ValueError(f"grader.options needs exactly one of {', '.join(map(repr, names))}")


class CommandOptions(GraderOptions):
    gaps = ("The score is self-reported: submitted code prints it, and could print any number.",)

    command: Command
    """A shell line, or a list of words, that prints the score."""
    build: Command | None = None
    """Runs first."""
    pattern: Pattern | None = None
    """A regular expression whose last match, or its first group, holds the score."""
    key: Text | None = None
    """The score's key in the JSON that the command prints. Dots lead into nested objects."""
    stream: Annotated[Literal["stdout", "stderr"], AnyCase] | None = None
    """Where the score is printed. By default, either."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a number such as `1,234` that fits both. By default, the seed's."""
    metrics: dict[str, Pattern] = Field(default_factory=dict)
    """More numbers to report, each by a pattern."""

    @model_validator(mode="after")
    def _one_selector(self) -> Self:
        if self.pattern and self.key:
            self._one_of("pattern", "key")
        return self


class CasesOptions(GraderOptions):
    hidden_files = ("cases",)

    cases: Text = "cases"
    """In `grader.path`: a folder of NAME.in and NAME.out, or a JSON, JSON Lines or CSV file."""
    command: Command | None = None
    """Runs once for each case, with its input on standard input."""
    function: Function | None = None
    """Or else `module:function`, called for each case."""
    build: Command | None = None
    """Runs first. The agent reads its errors."""
    compare: Annotated[Literal["tokens", "exact", "float"], AnyCase] = "tokens"
    """`tokens` ignores spacing, and `float` also lets numbers differ by `tolerance`."""
    tolerance: Annotated[Number, Field(ge=0)] = 1e-6
    """Absolute or relative, whichever allows more."""
    score: Annotated[Literal["passed", "time"], AnyCase] = "passed"
    """The share of cases passed, or the seconds that they took if all pass."""
    case_timeout: Duration | None = None
    """A command's time for one case."""
    decimal: Literal[".", ",", "none"] | None = None
    """The decimal mark in a table, where its numbers do not show it. With `none`, cells are taken as typed."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._one_of("command", "function")
        if self.function and self.case_timeout:
            raise ValueError("case_timeout can stop only a command; for a function, use grader.timeout")
        if "tolerance" in self.model_fields_set and self.compare != "float":
            raise ValueError("tolerance has no effect here; add 'compare: float'")
        return self

    def read(self, option: str, folder: Path) -> None:
        read_cases(folder / self.cases, for_function=bool(self.function), decimal=self.decimal)

    def direction(self) -> tuple[Direction, str]:
        return (Direction.MINIMIZE, "a time") if self.timed() else (Direction.MAXIMIZE, "the share of cases passed")

    def timed(self) -> bool:
        return self.score == "time"


class PredictionsOptions(GraderOptions):
    hidden_files = ("labels",)

    labels: Text = "labels.csv"
    """In `grader.path`: a table with the labels. A command or function is given all its other columns."""
    target: Text
    """The column to predict."""
    id: Text | None = None
    """The column that matches a file's rows to the labels. By default, the unique columns that both have."""
    metric: Annotated[str, BeforeValidator(_metric), Field(examples=list(METRICS))]
    positive: Annotated[Text, BeforeValidator(_class)] = "1"
    """The positive class, for `f1`, `auc` and `log_loss`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in `labels`, where its numbers do not show it."""
    file: Text | None = None
    """A table of predictions: as `build` writes it, or with no `build`, as submitted."""
    command: Command | None = None
    """Or else a command that reads the rows as CSV, and prints a prediction for each on a line."""
    function: Function | None = None
    """Or else `module:function`, which takes a list of rows and returns a list of predictions."""
    build: Command | None = None
    """Runs first. The agent reads its errors."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._one_of("file", "command", "function")
        return self

    def read(self, option: str, folder: Path) -> None:
        labels = read_labels(folder, self.model_dump())
        if not self.file:
            inputs_of(labels)

    def direction(self) -> tuple[Direction, str]:
        return Direction.MAXIMIZE if METRICS[self.metric].higher_is_better else Direction.MINIMIZE, self.metric


class RubricOptions(GraderOptions):
    hidden_files = ("rubric",)
    needs_judge = True
    gaps = ("A model judges the work. It can be swayed by what the work says, and may not agree with itself.",)

    rubric: Text = "rubric.md"
    """In `grader.path`: text in which each list item is a criterion. `- [3] ...` gives one a weight."""
    files: Annotated[Texts, Field(min_length=1)] = ("report.md",)
    """The submitted text files that the judge reads."""
    max_characters: Count = 100_000
    """Longer work is refused."""
    show_reasons: bool = False
    """Give agents the judge's marks and reasons, and with them the rubric."""

    def read(self, option: str, folder: Path) -> None:
        read_rubric(folder / self.rubric)

    def direction(self) -> tuple[Direction, str]:
        return Direction.MAXIMIZE, "the share of the rubric's marks"


class SpeedupOptions(GraderOptions):
    hidden_files = ("inputs",)

    function: Function | None = None
    """`module:function`, called with the arguments that `make` returns."""
    command: Command | None = None
    """Or else a command, which gets what `make` returns on standard input."""
    build: Command | None = None
    """Runs first, and is not timed. The agent reads its errors."""
    inputs: Text = "inputs.py"
    """In `grader.path`: a Python file whose `make(seed)` returns a different input for each seed."""
    compare: Annotated[Literal["exact", "tokens", "float"], AnyCase] = "exact"
    """`tokens` ignores spacing in text, and `float` also lets numbers differ by `tolerance`."""
    tolerance: Annotated[Number, Field(ge=0)] = 1e-6
    """Absolute or relative, whichever allows more."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._one_of("function", "command")
        if "tolerance" in self.model_fields_set and self.compare != "float":
            raise ValueError("tolerance has no effect here; add 'compare: float'")
        return self

    def direction(self) -> tuple[Direction, str]:
        return Direction.MAXIMIZE, "the seed's time over the candidate's"

    def timed(self) -> bool:
        return True


REUSABLE_GRADERS: dict[str, type[GraderOptions]] = {
    "command": CommandOptions,
    "cases": CasesOptions,
    "predictions": PredictionsOptions,
    "rubric": RubricOptions,
    "speedup": SpeedupOptions,
}
"""By the name in `grader.use`."""


def with_checked_options(file: YamlFile, spec: TaskSpec) -> TaskSpec:
    """Check a reusable grader's options and hidden files, and normalise the options, with every default filled in."""
    grader = spec.grader
    if grader.use not in REUSABLE_GRADERS:
        return spec
    options = _checked(file, spec, grader.options, ("grader", "options"))
    if options.needs_judge and not grader.judge:
        advice = "Under 'grader:', add 'judge: {api: anthropic, model: NAME}', or the same with 'api: openai'."
        raise file.error(("grader", "use"), f"this grader needs a model to judge. {advice}")
    changes: dict[str, Any] = {"options": options.model_dump(mode="json"), "timed": options.timed() or grader.timed}
    for phase, section in (("trial", grader.trial), ("final", grader.final)):
        if section:
            merged = _checked(file, spec, grader.options | section.options, ("grader", phase, "options"))
            plain = merged.model_dump(mode="json", include=set(section.options))
            changes[phase] = section.model_copy(update={"options": plain})
    return spec.model_copy(update={"grader": grader.model_copy(update=changes)})


def _checked(file: YamlFile, spec: TaskSpec, values: dict[str, Any], where: Location) -> GraderOptions:
    model = REUSABLE_GRADERS[str(spec.grader.use)]
    for key in values:
        if key in GraderSpec.model_fields and key not in model.model_fields:
            raise file.error((*where, key), f"'{key}' is not an option. Put it directly under 'grader:'.")
    options = file.part_as_model(model, values, where)
    if (needed := options.direction()) and needed[0] != spec.direction:
        raise file.error(("direction",), f"the score is {needed[1]}, so {needed[0].phrase}. Write '{needed[0]}'.")
    folder = path_from(file.path.parent, spec.grader.path).resolve()
    for option in options.hidden_files:
        try:
            if (name := getattr(options, option)) is not None:
                _check_present(folder, name, option)
                options.read(option, folder)
        except Unreadable as error:
            raise file.error((*where, option), text.one_line(str(error), 600)) from None
    return options


def _check_present(folder: Path, name: str, option: str) -> None:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise Unreadable(f"'{name}' must lie in the grader's folder, {folder}. Move it, and give its path from there.")
    try:
        if (folder / name).exists():
            return
    except OSError as error:
        raise Unreadable(f"'{name}' cannot be read: {error.strerror}.") from None
    present = sorted(str(each.relative_to(folder)) for each in (folder / name).parent.glob("*"))
    advice = f"Create it, or set '{option}' to a path within {folder}."
    raise Unreadable(f"{folder / name} does not exist. {text.did_you_mean(name, present) if present else ''} {advice}")
