"""The command that opens a run's dashboard."""

from pathlib import Path

import click

from coral_mcp.cli import output
from coral_mcp.cli.params import open_run, run_argument


@click.command()
@run_argument
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="For a stopped run. By default, a free one.")
def dashboard(run: Path | None, port: int) -> None:
    """Print the link to a live run's dashboard, or serve that of a stopped run until Ctrl-C."""
    from coral_mcp.analysis.status import run_state
    from coral_mcp.dashboard.link import link

    with open_run(run) as store:
        if run_state(store)[0] != "stopped" and store.settings.url:
            output.say(link(store))
            return
        from coral_mcp.cli.signals import run_until_signalled
        from coral_mcp.server.http import serve_dashboard

        def announce(address: str) -> None:
            output.say(link(store, address))
            output.aside("The run is stopped. Its dashboard is served until Ctrl-C.")

        run_until_signalled(lambda: serve_dashboard(store, port, announce))


COMMANDS = (dashboard,)
