"""Commands that correct or check a run's scores."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from coral_mcp import text
from coral_mcp.cli import output
from coral_mcp.cli.params import SANDBOXES, json_option, open_run, run_and_items, run_argument

if TYPE_CHECKING:
    from coral_mcp.store.store import Store

_sandbox = click.option("--sandbox", type=SANDBOXES, help="For a stopped run. By default the one that it used.")
_top = click.option("--top", type=click.IntRange(1, 10**9), help="Only this many of the leading attempts.")


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="[RUN] ATTEMPT...")
@click.option("--reason", default="", help="Agents are told this.")
@click.option("--descendants", is_flag=True, help="Also strike out all that was built on them.")
@json_option
def void(words: tuple[str, ...], reason: str, descendants: bool, as_json: bool) -> None:
    """Strike out attempts that gamed the grader. 'regrade ATTEMPT' brings one back."""
    from coral_mcp.analysis.ancestry import ranked_descendants
    from coral_mcp.run import corrections

    run, references = run_and_items(words)
    if not references:
        raise click.UsageError("Name an attempt, such as a17.")
    with open_run(run) as store:
        struck = corrections.void(store, references, reason, descendants=descendants)
        heirs = ranked_descendants(store, struck)
        ids = [each.id for each in struck]
        _conclude(
            store, f"Struck out: {', '.join(ids) or 'nothing new'}.", {"void": ids, "descendants": heirs}, as_json
        )
    if heirs:
        output.aside(f"Built on them, and still ranked: {text.one_line(', '.join(heirs), 300)}. See --descendants.")


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [ATTEMPT]...")
@click.option("--task", help="Take the grader from this task. By default from the one that the run came from.")
@_top
@click.option("--reason", default="", help="Agents are told this.")
@_sandbox
@json_option
def regrade(
    words: tuple[str, ...], task: str | None, top: int | None, reason: str, sandbox: str | None, as_json: bool
) -> None:
    """Take in a fixed grader, and grade the attempts again.

    The grader is tried on the seed first. Earlier scores stay in each attempt's history.
    """
    from coral_mcp.cli.signals import run_until_signalled
    from coral_mcp.run import corrections
    from coral_mcp.run.new_grader import checked_source

    run, references = run_and_items(words)
    with open_run(run) as store:
        for each in references:
            store.attempts.named(each)
        source = run_until_signalled(lambda: checked_source(store, task, sandbox, output.aside))
        if source is None:
            raise click.Abort
        count = corrections.begin_regrade(store, source, references, top, reason)
        output.aside(f"Grading {text.plural(count, 'attempt')} again")
        _grade(store, sandbox)
        rest = " The others keep their earlier scores." if references or top else ""
        _conclude(store, f"Regraded {text.plural(count, 'attempt')}.{rest}", {"regraded": count}, as_json)


@click.command()
@run_argument
@_top
@_sandbox
@json_option
def final(run: Path | None, top: int | None, sandbox: str | None, as_json: bool) -> None:
    """Give the leading attempts their held-out grading now.

    A run does this itself when it reaches a limit. Agents never see the result.
    """
    from coral_mcp.analysis.held_out import held_out
    from coral_mcp.run.doorbell import ring
    from coral_mcp.run.results import ask_for_finals

    with open_run(run) as store:
        ask_for_finals(store, top)
        ring(store)
        _grade(store, sandbox)
        rows = held_out(store)
    output.say_json({"final": rows}) if as_json else output.say_held_out(rows)


def _grade(store: "Store", sandbox: str | None) -> None:
    from coral_mcp.cli.signals import run_until_signalled
    from coral_mcp.grading.jobs import all_done
    from coral_mcp.run.graders import grade_what_is_owed

    run_until_signalled(lambda: grade_what_is_owed(store, sandbox, output.aside))
    if not all_done(store):
        raise click.ClickException("Interrupted. The run's server grades the rest, now or on 'coral-mcp resume'.")
    if left := store.attempts.count_to_regrade():
        raise click.ClickException(
            f"The cost budget is spent, with {left:,} left to regrade. 'coral-mcp resume --max-cost' with more goes on."
        )


def _conclude(store: "Store", done: str, figures: dict[str, object], as_json: bool) -> None:
    from coral_mcp.analysis.status import status

    found = status(store)
    if as_json:
        output.say_json(figures | {"best": found["best"]})
    else:
        output.say(f"{done}\n{'  '.join(output.result_field(found))}")


COMMANDS = (regrade, void, final)
