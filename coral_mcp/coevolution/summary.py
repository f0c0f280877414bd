"""Puts the JSON of `figures` into sentences and tables, for the terminal, the dashboard and the report.

`pool` here is the key `competence` of a run's status.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from coral_mcp import text
from coral_mcp.analysis.tables import NONE, Json, Link, RowSpec, Table, cost, dollars, fraction, measure_table

MAX_INDENT = 8
_BARS = "▁▂▃▄▅▆▇█"
_BARS_IN_A_LINE = 40


def pool_fields(pool: Json) -> list[tuple[str, str]]:
    """Labelled lines for the terminal."""
    bars, totals = _index_as_bars(pool["specialization"]), pool["dream_totals"]
    return [
        ("Co-evolution", settings_in_words(pool["settings"])),
        ("Specialization", index_in_words(pool["specialization"])),
        *([("", bars)] if bars else []),
        ("Dreams", dreams_in_words(totals)),
        *([] if totals["cost"] is None else [("", cost_note(pool))]),
    ]


def pool_tables(pool: Json, rows: int, niches: int) -> list[Table]:
    """The competence table comes first, and has every member. The others are cut to `rows`, and their titles say so."""
    shown = main_niches(pool, niches)
    others = [_rounds(pool), _taught(pool, rows), _dreams(pool, rows), _insights(pool, rows)]
    others += [_family(pool, 5 * rows), _decisions(pool, rows)]
    return [_competence(pool, shown), *(table for table in others if table.rows)]


def stream_table(groups: Sequence[tuple[str, Json]], note: str = "") -> Table:
    """A stream's measures, with a column for each group: the brands of a run, or whole runs."""

    def in_niche(niche: str) -> RowSpec:
        return f"Mean reward in {niche}", lambda group: fraction(group["niches"].get(niche))

    specs: list[RowSpec] = [
        ("Agents", lambda group: f"{group['agents']:,}"),
        (Link("Problems done", "attempts", view="answers"), lambda group: f"{group['done']:,}"),
        ("With the full reward", lambda group: f"{group['solved']:,}"),
        ("Cost", cost),
        ("Cost per problem", lambda group: dollars(group["cost_per_problem"], group["spend"])),
        ("Mean reward", lambda group: fraction(group["reward"])),
        *map(in_niche, sorted({niche for _, group in groups for niche in group["niches"]})),
    ]
    note = f"Only a team's first answer counts, never a dream's retry. {note}".strip()
    return measure_table("The stream", note, specs, groups)


def answers_table(rows: Sequence[Json], note: str) -> Table:
    def score(row: Json) -> str:
        return text.score(row["score"]) + ("" if row.get("spread") is None else f" ± {row['spread']:.3g}")

    cells = tuple(
        (row["task"], row["niche"], f"{row['reward']:.3g}", row["id"], score(row), row["status"], row["agent"])
        for row in rows
    )
    return Table("The teams' answers", note, ("Problem", "Niche", "Reward", "Id", "Score", "Status", "Agent"), cells)


def stream_result(progress: Json) -> str:
    if not progress["done"]:
        return "no problem is done yet"
    niches = [f"{name} {each['reward']:.2f}" for name, each in progress["niches"].items() if each["done"]]
    by_niche = f" ({text.one_line(', '.join(niches))})" if len(niches) > 1 else ""
    return f"mean reward {progress['reward']:.3f} over {text.plural(progress['done'], 'problem')}{by_niche}"


def main_niches(pool: Json, limit: int) -> list[str]:
    """The most tried niches, in alphabetical order."""
    tasks: Counter[str] = Counter()
    for member in pool["members"]:
        tasks.update({niche: each["tasks"] for niche, each in member["niches"].items()})
    return sorted(sorted(pool["niches"], key=lambda niche: -tasks[niche])[:limit])


def current_members(pool: Json) -> list[Json]:
    return [member for member in pool["members"] if member["state"] != "removed"]


def settings_in_words(settings: Json) -> str:
    parts = ["dreams" if settings.get("dreams", True) else "no dreams"]
    parts += ["insights broadcast" if settings.get("routing") == "broadcast" else "insights to the weak"]
    parts += ["random teams" if settings.get("teams") == "random" else "teams by formula"]
    parts += [f"always {settings['structure']}" if settings.get("structure") else "anchors choose the structure"]
    return ", ".join([*parts, "lifecycle" if settings.get("lifecycle", True) else "no lifecycle"])


def index_in_words(index: Json) -> str:
    if index["now"] is None:
        return "no task is done yet"
    early = f" (it reads high until {index['window']} tasks are done)" if index["early"] else ""
    return f"{index['now']:.2f} now, {index['mean']:.2f} on average{early}"


def _index_as_bars(index: Json) -> str:
    """A one-line bar chart of the specialization index, from when its window was full."""
    points = [each for each in index["history"] if each["task"] >= index["window"]]
    if len(points) < 2:
        return ""
    values = [each["index"] for each in points][:: -((len(points) - 1) // _BARS_IN_A_LINE + 1)][::-1]
    top = max(values)
    bars = "".join(_BARS[round(max(value, 0) / top * (len(_BARS) - 1))] if top > 0 else _BARS[0] for value in values)
    return f"{bars} from task {points[0]['task']:,} to {points[-1]['task']:,}, on a scale of 0 to {top:.2f}"


def dreams_in_words(totals: Json) -> str:
    cost = "" if totals["cost"] is None else f", {text.dollars(totals['cost'])}"
    insights = f"{totals['verified']:,} of {text.plural(totals['insights'], 'insight')} verified"
    return f"{text.plural(totals['dreams'], 'dream')}, {insights}{cost}" if totals["dreams"] else "none yet"


def cost_note(pool: Json) -> str:
    other = "." if pool["stream"] else ", their other work included."
    return f"A dream's cost is all that its members spent while it lasted{other}"


def figures_in_words(figures: Json) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {_figure(value)}" for name, value in figures.items())


def _figure(value: object) -> str:
    if isinstance(value, Mapping):
        return f"({figures_in_words(value)})"
    return f"{value:.3g}" if isinstance(value, float) else NONE if value is None else str(value)


def _titled(title: str, shown: Sequence[object], total: int, which: str = "the latest") -> str:
    return title if len(shown) == total else f"{title}, {which} {len(shown):,} of {total:,}"


def _competence(pool: Json, niches: Sequence[str]) -> Table:
    def cell(found: Json | None) -> str:
        return f"{found['competence']:.2f} ({found['tasks']:,})" if found else NONE

    rows = tuple(
        (
            each["name"],
            *(cell(each["niches"].get(niche)) for niche in niches),
            fraction(each["rolling_reward"]),
            f"{each['lessons']:,}",
            each["speciality"] or "",
        )
        for each in current_members(pool)
    )
    title = _titled("Competence (tasks) by niche", niches, len(pool["niches"]), "the most tried")
    note = f"A moving average of rewards. An untried niche counts as {pool['settings'].get('start', 0.5):g}."
    return Table(title, note, ("Member", *niches, "Recent reward", "Lessons", "Speciality"), rows)


def _rounds(pool: Json) -> Table:
    structures = pool["rounds"]["structures"].items()
    rows = tuple((name, f"{each['count']:,}", fraction(each["reward"])) for name, each in structures)
    note = "Structures were used on different tasks, so these means do not rank them."
    return Table("Rounds", note, ("Structure", "Rounds", "Mean reward"), rows)


def _taught(pool: Json, limit: int) -> Table:
    rows = tuple((each["teacher"], each["pupil"], f"{each['insights']:,}") for each in pool["taught"][:limit])
    title = _titled("Who taught whom", rows, len(pool["taught"]), "the first")
    note = "Verified insights, from their authors to the members given them."
    return Table(title, note, ("Teacher", "Pupil", "Insights"), rows)


def _dreams(pool: Json, limit: int) -> Table:
    rows = tuple(
        (
            each["id"],
            each["cause"],
            each["niche"],
            ", ".join(each["team"]),
            NONE if each["cost"] is None else text.dollars(each["cost"]),
            f"under way: {each['phase']}" if each["ended"] is None else each["remark"],
        )
        for each in pool["dreams"][-limit:]
    )
    title = _titled("Dreams", rows, pool["dream_totals"]["dreams"])
    return Table(title, cost_note(pool), ("Id", "Cause", "Niche", "Team", "Cost", "Result"), rows)


def _insights(pool: Json, limit: int) -> Table:
    verified = [each for dream in pool["dreams"] for each in dream["insights"] if each["state"] == "verified"]
    rows = tuple(
        (each["id"], each["author"], each["scope"], f"{len(each['pupils']):,}", each["text"])
        for each in verified[-limit:]
    )
    title = _titled("Verified insights", rows, pool["dream_totals"]["verified"])
    return Table(title, "", ("Id", "Author", "Scope", "Pupils", "Text"), rows)


def _family(pool: Json, limit: int) -> Table:
    """If the tree has more than `limit` members, list only those still in the pool."""
    family = pool["family"]
    shown = family if len(family) <= limit else [each for each in family if not each["fate"]]
    rows = tuple(
        (
            (tree_indent(each["generation"]) if shown is family else "") + each["name"],
            f"fork of {each['parent']}" if each["parent"] else each["origin"],
            f"after task {each['joined']:,}" if each["joined"] else "at the start",
            each["fate"] or "in the pool",
        )
        for each in shown
    )
    return Table(
        _titled("Family tree", rows, len(family), "the living"), "", ("Member", "Origin", "Joined", "Fate"), rows
    )


def tree_indent(generation: int) -> str:
    return "· " * (min(generation, MAX_INDENT) - 1) + "└ " if generation else ""


def _decisions(pool: Json, limit: int) -> Table:
    rows = tuple(
        (f"{each['after']:,}", decision_in_words(each), figures_in_words(each["figures"]))
        for each in pool["decisions"][-limit:]
    )
    return Table(_titled("Decisions", rows, len(pool["decisions"])), "", ("After task", "Decision", "Figures"), rows)


def decision_in_words(decision: Json) -> str:
    other = f" {'from' if decision['operator'] == 'fork' else 'into'} {decision['other']}" if decision["other"] else ""
    niche = f" for {decision['niche']}" if decision["niche"] else ""
    return f"{decision['operator']} {decision['member']}{other}{niche}"
