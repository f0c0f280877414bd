"""Renders a report, with its script, style and plotting library inside it."""

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from coral_mcp import __version__, text
from coral_mcp.analysis import competence_tables, tables
from coral_mcp.analysis.comparison import Conditions, differences
from coral_mcp.analysis.views import Views
from coral_mcp.dashboard.plotting import plotly_script
from coral_mcp.dashboard.report.content import Content, content_of
from coral_mcp.dashboard.scores import ScoreFormat
from coral_mcp.errors import CoralError
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store

HERE = Path(__file__).parent
MARK = '<meta name="generator" content="coral-mcp'
MAX_RUNS = 20
TOKEN = re.compile(r"coral-(?:agent|operator)-[0-9a-f]{40}")
"""An agent may have written its own into a note or a file."""


def write_report(folders: Sequence[RunFolder], target: Path) -> None:
    """An earlier report is replaced, and any other file is not."""
    if len(folders) > MAX_RUNS:
        raise CoralError(f"A report compares up to {MAX_RUNS} runs. Name fewer.")
    try:
        if target.exists() and not _is_report(target):
            raise CoralError(f"{target} exists and is not a report. Move it, or choose another --output.")
        page = _render(_contents(folders))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(TOKEN.sub("[token]", page), encoding="utf-8")
    except OSError as error:
        raise CoralError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from None


def _is_report(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(500)
    return not start or MARK.encode() in start


def _contents(folders: Sequence[RunFolder]) -> list[Content]:
    runs, first = [], None
    for folder, label in zip(folders, _labels(folders), strict=True):
        with Store(folder) as store:
            own: Conditions = Views(store).conditions() if len(folders) > 1 else {}
            first = first or own
            runs.append(replace(content_of(Views(store), label), differences=differences(first, own)))
    return runs


def _labels(folders: Sequence[RunFolder]) -> list[str]:
    names = [text.one_line(folder.path.name, 60) for folder in folders]
    return [f"{name} ({index})" if names.count(name) > 1 else name for index, name in enumerate(names, 1)]


def _comparison(runs: list[Content]) -> list[tables.Table]:
    """Each table starts with what keeps its columns from being compared, so that no figure is read without it."""
    found = []
    for on_streams in (True, False):
        if group := [run for run in runs if bool(run.stream) == on_streams]:
            columns = [(run.label, run.measures["all"]) for run in group]
            made = [tables.streams_side_by_side(columns)] if on_streams else tables.side_by_side(columns)
            caveats = [
                (f"Differs from {runs[0].label} in", *(", ".join(run.differences) for run in group)),
                ("Started with the knowledge of", *(run.inherited_from or "" for run in group)),
            ]
            leading = [(label, *(cell or tables.NONE for cell in cells)) for label, *cells in caveats if any(cells)]
            found += [replace(table, rows=(*leading, *table.rows)) for table in made]
    return found


def _score_format(runs: list[Content]) -> ScoreFormat:
    """One for all the runs, so that their best scores can be told apart too."""
    scores: list[float | None] = []
    for run in runs:
        scores += [*run.chart.get("best", ()), *(each.score for each in run.leaders)]
        scores += [each["final_score"] for each in run.status["final"]]
    return ScoreFormat({score for score in scores if score is not None})


def _render(runs: list[Content]) -> str:
    scripts = [plotly_script(), (HERE / "report.js").read_text(encoding="utf-8")]
    scores = _score_format(runs)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(score=scores, shortened=scores.within, duration=text.duration, plural=text.plural)
    environment.globals.update(tables_of=tables.tables, latest_record=tables.latest_record, cost_of=tables.cost)
    environment.filters.update(fraction=tables.fraction)
    environment.globals.update(words=competence_tables)
    return environment.get_template("report.html.j2").render(
        runs=runs,
        comparison=_comparison(runs),
        same_task=len({(run.status["task"], run.status["direction"], bool(run.stream)) for run in runs}) == 1,
        scripts=scripts,
        hashes=" ".join(
            f"'sha256-{base64.b64encode(hashlib.sha256(each.encode()).digest()).decode()}'" for each in scripts
        ),
        style=(HERE / "report.css").read_text(encoding="utf-8"),
        version=__version__,
    )
