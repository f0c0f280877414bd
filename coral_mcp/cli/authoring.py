"""Commands about tasks."""

import shlex
from pathlib import Path

import click

from coral_mcp import text
from coral_mcp.cli import output
from coral_mcp.cli.params import FOLDER, SANDBOXES, json_option, with_option
from coral_mcp.task.direction import Direction

TEMPLATES = ("python", "command", "cases", "predictions", "rubric")


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=FOLDER)
@click.option("--template", type=click.Choice(TEMPLATES, case_sensitive=False), help="The grader.  [default: python]")
@click.option(
    "--from",
    "repository",
    metavar="REPO",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Make a task around this folder, which stays unchanged.",
)
@click.option("--command", help="With --from: a shell command whose last printed number is the score.")
@click.option("--direction", metavar="maximize|minimize", help="With --from: which way is better.")
def init(
    folder: Path | None, template: str | None, repository: Path | None, command: str | None, direction: str | None
) -> None:
    """Write a new task that works at once, from a template or around a repository."""
    from coral_mcp.task import scaffold

    if repository and template not in (None, "command"):
        raise click.UsageError("--from uses the command grader, so leave out --template.")
    if repository:
        new = scaffold.around(repository, folder, command, _direction(direction))
    elif command or direction:
        raise click.UsageError("--command and --direction describe a repository. Name it with --from.")
    elif folder is None:
        raise click.UsageError("Name a folder for the task, or a repository with --from.")
    else:
        new = scaffold.from_template(folder, template or "python")
    where = shlex.quote(f"./{new.folder}" if str(new.folder).startswith("-") else str(new.folder))
    output.say("\n".join([f"Wrote {where}: {', '.join(new.files)}", *new.notes]))
    output.say(f"\nNext, describe your problem in {new.folder / 'task.yaml'}, and:")
    output.say(f"  coral-mcp validate {where}")
    if template != "rubric":  # The tuner changes only numbers.
        output.say(f"  coral-mcp run {where} --agents tuner --max-attempts 20")
    output.say(f"  coral-mcp run {where} --agents claude-code:2 --max-cost 10")


def _direction(word: str | None) -> Direction | None:
    try:
        return None if word is None else Direction(word)
    except ValueError:
        raise click.BadParameter("write maximize or minimize", param_hint="--direction") from None


@click.command()
def schema() -> None:
    """Print the JSON Schema of task.yaml, for editors."""
    from coral_mcp.task.schema import schema_text

    click.echo(schema_text(), nl=False)


@click.command()
@click.argument("task")
@click.option(
    "--solution", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Lay these files over the seed."
)
@click.option("--sandbox", type=SANDBOXES, default="auto", show_default=True)
@with_option
@click.option(
    "--runs",
    type=click.IntRange(1, 1000),
    help="Gradings, to see if the score varies. 1 skips that.  [default: 3, or fewer if slow or paid]",
)
@json_option
def validate(
    task: str, extras: tuple[str, ...], solution: Path | None, sandbox: str, runs: int | None, as_json: bool
) -> None:
    """Grade a task's seed, and warn of leaks and noise. Exits 0 only with a score."""
    from coral_mcp.cli.signals import run_until_signalled
    from coral_mcp.run.validate import validate
    from coral_mcp.task.load import load_task

    source, overlay = load_task(task, extras), solution.resolve() if solution else None
    attempt = run_until_signalled(lambda: validate(source, overlay, sandbox, output.aside, runs))
    if attempt is None:
        raise click.Abort
    output.say_json(attempt) if as_json else output.say_attempt(attempt)
    for warning in attempt["warnings"]:
        output.aside(f"Warning: {warning}")
    if attempt["score"] is None:
        raise click.ClickException(f"There is no score: the attempt's status is {attempt['status']}.")


@click.command()
@json_option
def tasks(as_json: bool) -> None:
    """List the bundled tasks."""
    from coral_mcp.task.load import bundled_names, load_bundled

    sources = [load_bundled(name) for name in bundled_names()]
    found = [
        each.spec.model_dump(mode="json", include={"name", "direction", "description"})
        | {"path": str(each.file.parent)}
        for each in sources
    ]
    if as_json:
        return output.say_json({"tasks": found})
    rows = [
        (each["name"], each["direction"], text.one_line(each["description"].split("\n\n")[0], 110)) for each in found
    ]
    return output.say_table(("Task", "Direction", "Description"), rows)


COMMANDS = (init, validate, schema, tasks)
