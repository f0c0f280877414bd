"""Commands that hold a run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from coral_mcp.cli import output
from coral_mcp.cli.params import FOLDER, SANDBOXES, Duration, Finite, json_option, open_run, run_argument
from coral_mcp.run.options import Options

_BUDGET = ("max_attempts", "max_time", "target")
_AGENTS = "BRAND[/MODEL][:COUNT], separated by commas, such as claude-code/opus:2,tuner."
_run_dir = click.option(
    "--run-dir", type=FOLDER, help="A new or empty folder for the run. By default under ./coral-runs."
)
_consent = click.option(
    "--allow-unsandboxed", is_flag=True, help="Start agent CLIs even where nothing can confine them."
)


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--max-attempts", type=click.IntRange(1, 10**12), help="End after this many attempts in all."),
        click.option("--max-time", type=Duration(), help="End after this much running time in all, such as 90s or 8h."),
        click.option("--target", type=Finite(), help="End when an attempt reaches this score."),
        click.option("--sandbox", type=SANDBOXES, help="By default the first that works."),
        click.option("--host", help="The address to listen on. By default loopback."),
        click.option("--port", type=click.IntRange(0, 65535), help="0 picks a free one, as does the default."),
        json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _options(flags: dict[str, Any]) -> Options:
    budget = {name: value for name in _BUDGET if (value := flags.pop(name)) is not None}
    return Options(budget=budget, **flags)


@click.command()
@click.argument("task")
@click.option("--agents", required=True, help=_AGENTS)
@_run_dir
@_shared_options
@_consent
def run(task: str, run_dir: Path | None, as_json: bool, **flags: Any) -> None:
    """Start a run, and spawn a population to work on it."""
    from coral_mcp.cli import session

    session.start(task, run_dir, _options(flags), as_json)


@click.command()
@click.argument("task")
@_run_dir
@_shared_options
@click.option("--stdio", is_flag=True, help="Speak MCP on standard streams. Such clients of one task share a run.")
@click.option("--name", help="With --stdio: the agent's name. A known name gets the same identity.")
@click.option("--workspace", type=FOLDER, help="With --stdio: work in this folder of yours.")
def serve(
    task: str, run_dir: Path | None, as_json: bool, stdio: bool, name: str | None, workspace: Path | None, **flags: Any
) -> None:
    """Start a run, and open it to MCP clients."""
    if not stdio and (name or workspace):
        raise click.UsageError("--name and --workspace go with --stdio. Over HTTP, give them to 'coral-mcp invite'.")
    from coral_mcp.cli import session

    if stdio:
        passed = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items() if value is not None]
        session.bridge(task, run_dir, passed, name, workspace)
    else:
        session.start(task, run_dir, _options(flags), as_json)


@click.command()
@run_argument
@click.option("--agents", help=f"Change the population. {_AGENTS}")
@_shared_options
@_consent
@click.option("--for-stdio", "until_clients_leave", is_flag=True, hidden=True)
def resume(run: Path | None, as_json: bool, **flags: Any) -> None:
    """Carry on with a stopped, killed or paused run.

    It keeps its port, tokens and budget. A limit given here replaces the old one, and counts what is already used.
    """
    from coral_mcp.run.control import unpause

    options = _options(flags)
    with open_run(run) as store:
        if unpause(store, options):
            return output.say(f"Unpaused {store.folder.path}")
    from coral_mcp.cli import session

    return session.carry_on(store.folder, options, as_json)


COMMANDS = (run, serve, resume)
