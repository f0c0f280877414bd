"""The command that writes a report."""

from pathlib import Path

import click

from coral_mcp.cli import output
from coral_mcp.cli.params import json_option


@click.command()
@click.argument("runs", nargs=-1, type=click.Path(path_type=Path), metavar="[RUN]...")
@click.option("--output", "-o", "target", type=click.Path(path_type=Path), default="report.html", show_default=True)
@json_option
def report(runs: tuple[Path, ...], target: Path, as_json: bool) -> None:
    """Write one self-contained HTML file about a run. With several runs, compare them."""
    from coral_mcp.dashboard.report.page import write_report
    from coral_mcp.store.folder import RunFolder

    folders = list(dict.fromkeys(RunFolder.find(run) for run in runs or [None]))
    write_report(folders, target)
    if as_json:
        output.say_json({"report": str(target.resolve()), "runs": [str(folder.path) for folder in folders]})
    else:
        output.say(f"Wrote {target}")


COMMANDS = (report,)
