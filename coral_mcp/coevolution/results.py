"""How the operator's fronts present a co-evolving run, on a single task or on a stream."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from coral_mcp import text
from coral_mcp.analysis.results import Headline, Json, Listing, ReportPart, Results
from coral_mcp.analysis.tables import Table, brand_columns
from coral_mcp.analysis.trust import Conditions, Trust, task_conditions, trust
from coral_mcp.coevolution import figures, pages, summary
from coral_mcp.coevolution.pool import Pool
from coral_mcp.errors import CoralError
from coral_mcp.store.attempts import Attempt, View
from coral_mcp.store.tasks import StoredTask

STATUS_ROWS = 8
STATUS_NICHES = 8
REPORT_ANSWERS = 500


class PoolResults(Results):
    """The usual results of one task, with the pool's beside them."""

    templates = (Path(__file__).with_name("templates"),)
    template_globals = MappingProxyType({"words": summary})
    menu = MappingProxyType({"coevolution": "Co-evolution"})

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.store)
        self.pool = pool

    def amend_status(self, status: Json, *, whole: bool) -> Json:
        return status | {"competence": figures.competence(self.pool, _states(status)) if whole else {"stream": None}}

    def status_fields(self, status: Json) -> list[tuple[str, str]]:
        return summary.pool_fields(status["competence"])

    def status_tables(self, status: Json) -> list[Table]:
        return summary.pool_tables(status["competence"], STATUS_ROWS, STATUS_NICHES)

    def page(self, name: str, query: Mapping[str, str], status: Json, usual: Callable[[], Json]) -> Json:
        pool = self.pool
        match name:
            case "coevolution":
                return pages.pool_page(pool, _states(status))
            case "meetings":
                return pages.meetings_page(pool, query) | {"section": "coevolution"}
            case "meeting":
                return pages.meeting_page(pool, query) | {"section": "coevolution"}
            case "agent":
                return usual() | pages.member_lessons(pool, query) | {"template": "member"}
            case "attempt":
                values = usual()
                rounds = pool.meetings.rounds_of_attempt(values["attempt"].number)
                return values | {"template": "team_attempt", "round": next(iter(rounds), None)}
        return usual()

    def report(self, status: Json, label: str) -> ReportPart:
        competence = status["competence"]
        added = frozenset(each["name"] for each in competence["members"] if each["origin"] != "founder")
        setup = f"co-evolving ({summary.settings_in_words(competence['settings'])})"
        index = competence["specialization"]
        chart = {"label": label, "rewards": competence["rewards"], "index": index["history"], "window": index["window"]}
        return ReportPart("pool_report.html", {"pool": competence, "chart": chart, "answers": []}, setup, added)


class StreamResults(PoolResults):
    """A stream's result is the mean reward of its teams' answers."""

    single_task = False

    def name(self) -> str:
        return self.pool.stream["name"]

    def task(self, name: str | None = None) -> StoredTask:
        if not name:
            meeting = self.pool.meetings.last()
            return super().task(meeting.task if meeting else None)
        if self.pool.problems.named(name) and name not in self.store.tasks.names():
            raise CoralError(f"The stream has not reached '{text.one_line(name, 60)}', so it has no attempts yet.")
        return super().task(name)

    def best(self, agent: str | None = None) -> None:
        return None

    def require_best(self, command: str) -> None:
        raise CoralError(
            f"This run is a stream, so it has no single best attempt. Name one, as in 'coral-mcp {command} a17'."
            " 'coral-mcp leaderboard' lists each problem's answer, and 'coral-mcp export --as csv' every attempt."
        )

    def trust(self) -> Trust:
        sql = "SELECT DISTINCT gaps FROM meetings JOIN attempts ON number = attempt WHERE kind = 'round'"
        return trust(self.store, None, [gap for (gaps,) in self.store.db.tuples(sql) for gap in json.loads(gaps)])

    def conditions(self) -> Conditions:
        problems = self.pool.problems.all()
        tasks = [self.store.tasks.get(each.task) for each in problems if each.kind == "task" and each.task]
        return {
            "task": ("stream", self.pool.stream["name"]),
            "problems": [(each.name, each.definition, each.worst, each.best) for each in problems],
            "graders or seeds": [task_conditions(self.store, task) for task in tasks],
        }

    def measures(self) -> Json:
        return figures.stream_measures(self.pool)

    def amend_status(self, status: Json, *, whole: bool) -> Json:
        status = status | {"direction": "maximize", "seed_score": None}
        if whole:
            return super().amend_status(status, whole=True)
        return status | {"competence": {"stream": figures.stream_progress(self.pool, figures.team_answers(self.pool))}}

    def export_columns(self) -> Callable[[Attempt], Json]:
        niches = {each.name: each.niche for each in self.pool.problems.all()}
        rewards = {each.attempt: each.reward for each in figures.team_answers(self.pool)}
        return lambda attempt: {"niche": niches[attempt.task], "reward": rewards.get(attempt.number)}

    def headline(self, status: Json) -> Headline:
        stream = status["competence"]["stream"]
        problems = text.plural(stream["problems"], "problem")
        progress = f"{stream['done']:,} of {problems}"
        return Headline("Stream", f"a stream of {problems}", progress, summary.stream_result(stream))

    def overall_leaderboard(self, view: View, limit: int) -> Listing:
        answers = figures.team_answers(self.pool)
        rows = figures.answer_rows(self.pool, (answers[::-1] if view == "recent" else answers)[:limit])
        progress = figures.stream_progress(self.pool, answers)
        note = f"\nResult: {summary.stream_result(progress)}"
        if len(answers) > limit:
            which = "latest" if view == "recent" else "first"
            note = f"The {which} {limit:,} of {len(answers):,}. --limit lists more.\n{note}"
        return Listing(
            {"direction": "maximize", "attempts": rows, "stream": progress}, summary.answers_table(rows, note)
        )

    def measure_tables(self, measures: Json) -> list[Table]:
        note = "A brand's rewards are those of the teams that had one of its members."
        return [summary.stream_table(brand_columns(measures), note)]

    def comparison_tables(self, columns: Sequence[tuple[str, Json]]) -> list[Table]:
        return [summary.stream_table(columns)]

    def page(self, name: str, query: Mapping[str, str], status: Json, usual: Callable[[], Json]) -> Json:
        if name == "overview":
            progress = status["competence"]["stream"]
            return usual() | pages.stream_overview(self.pool) | {"template": "stream", "stream": progress}
        if name == "attempts" and not query.get("task"):
            answers = query.get("view") == "answers" and not query.get("q", "").strip()
            return (pages.answers_page(self.pool, query) if answers else usual()) | {"template": "stream_attempts"}
        return super().page(name, query, status, usual)

    def report(self, status: Json, label: str) -> ReportPart:
        part, answers = super().report(status, label), figures.team_answers(self.pool)[-REPORT_ANSWERS:]
        return replace(part, values=part.values | {"answers": figures.answer_rows(self.pool, answers)})


def _states(status: Json) -> dict[str, str]:
    return {agent["name"]: agent["state"] for agent in status["agents"]}
