"""Commands about tasks."""

from pathlib import Path

import click

from coral_mcp import text
from coral_mcp.cli import output
from coral_mcp.cli.params import SANDBOXES, json_option, with_option


@click.command()
@click.argument("task")
@click.option(
    "--solution", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Lay these files over the seed."
)
@click.option("--sandbox", type=SANDBOXES, default="auto", show_default=True)
@with_option
@json_option
def validate(task: str, extras: tuple[str, ...], solution: Path | None, sandbox: str, as_json: bool) -> None:
    """Grade a task's seed. Exits 0 only with a score."""
    from coral_mcp.cli.signals import run_until_signalled
    from coral_mcp.run.validate import validate
    from coral_mcp.task.load import load_task

    source, overlay = load_task(task, extras), solution.resolve() if solution else None
    attempt = run_until_signalled(lambda: validate(source, overlay, sandbox, output.aside))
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


COMMANDS = (validate, tasks)
