"""What a report says of one run. It is made to be passed on, so it holds nothing that is for the operator only."""

import base64
import html
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from coral_mcp import text
from coral_mcp.analysis.ancestry import PathStep
from coral_mcp.analysis.competence_tables import switches
from coral_mcp.analysis.trust import Trust
from coral_mcp.analysis.views import Views
from coral_mcp.store.attempts import Attempt

MAX_POINTS = 5000
MAX_NOTES = 50
MAX_DIFF = 60_000
MAX_ANSWERS = 500
LEADERS = 10


@dataclass(frozen=True)
class Content:
    label: str
    status: dict[str, Any]
    measures: dict[str, Any]
    setup: str
    trust: Trust
    inherited_from: str | None
    notes: list[dict[str, object]]
    course: dict[str, Any] | None
    """A co-evolving run's reward and specialization over time."""
    differences: list[str] = field(default_factory=list)
    """What its score depends on that is not as in the report's first run."""
    answers: list[dict[str, Any]] = field(default_factory=list)
    """A stream has these, and none of what follows."""
    chart: dict[str, Any] = field(default_factory=dict)
    leaders: list[Attempt] = field(default_factory=list)
    path: list[PathStep] = field(default_factory=list)
    """From the seed to the best."""
    diff: str = ""
    picture: str = ""
    """A data URL. As an image, SVG can run and load nothing."""

    @property
    def stream(self) -> dict[str, Any] | None:
        found: dict[str, Any] | None = self.status.get("competence", {}).get("stream")
        return found


def content_of(views: Views, label: str) -> Content:
    found = views.status()
    content = Content(
        label=label,
        status=found,
        measures=views.measures(),
        setup=_setup(views, found),
        trust=views.trust(),
        inherited_from=views.inherited_from(),
        notes=[views.note_json(note) for note in views.notes(MAX_NOTES)],
        course=_course(found["competence"], label) if "competence" in found else None,
    )
    if content.stream:
        return replace(content, answers=views.answer_rows(views.team_answers()[-MAX_ANSWERS:]))
    return _with_best(views, content)


def _course(pool: dict[str, Any], label: str) -> dict[str, Any]:
    index = pool["specialization"]
    points = {"rewards": pool["rewards"], "index": index["history"], "window": index["window"]}
    return points | {"label": html.escape(label, quote=False)}


def _with_best(views: Views, content: Content) -> Content:
    task = views.task()
    leaders = views.attempts(task, "best", LEADERS)
    best = leaders[0] if leaders else views.attempt(task.seed)
    picture = views.picture(best)
    return replace(
        content,
        chart=_chart(views, content.label),
        leaders=leaders,
        path=views.path_to(best),
        diff=text.cut(views.diff(best, views.attempt(task.seed)), MAX_DIFF),
        picture=f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}" if picture else "",
    )


def _chart(views: Views, label: str) -> dict[str, Any]:
    """Plotly reads tags in labels, so each is escaped."""
    columns, task = views.timeline(), views.task()
    total = len(columns["number"])
    stride = total // MAX_POINTS + 1
    kept = [index for index in range(total) if index % stride == 0 or columns["record"][index] or index == total - 1]
    chart = {
        name: [columns[name][index] for index in kept]
        for name in ("agent", "score", "best", "count", "seconds", "cost")
    }
    titles = [(columns["number"][index], columns["record"][index]) for index in kept]
    return chart | {
        "hover": [_hover(views, number, is_record or stride == 1) for number, is_record in titles],
        "label": html.escape(label, quote=False),
        "stride": stride,
        "sign": task.direction.merit(1),
        "references": {html.escape(name, quote=False): score for name, score in task.references.items()},
    }


def _hover(views: Views, number: int, with_title: bool) -> str:
    title = text.one_line(views.attempt(number).title, 70) if with_title else ""
    return html.escape(f"a{number} {title}", quote=False)


def _setup(views: Views, found: dict[str, Any]) -> str:
    founders = [agent for agent in found["agents"] if views.is_founder(agent["name"])]
    kinds = ["/".join(filter(None, (agent["brand"], agent["model"]))) for agent in founders]
    population = ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds)) or "No agents"
    off = [name for name, on in asdict(views.sharing()).items() if not on]
    sharing = f"not shared: {', '.join(off)}" if off else "everything shared"
    pool = f"; co-evolving ({switches(found['competence']['settings'])})" if "competence" in found else ""
    return f"{population}; {sharing}; {found['sandbox'] or 'no'} sandbox{pool}"
