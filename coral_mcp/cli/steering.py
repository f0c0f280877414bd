"""Commands that change a run from outside its server."""

from pathlib import Path

import click

from coral_mcp.cli import output
from coral_mcp.cli.params import FOLDER, json_option, open_run, run_and_item, run_argument
from coral_mcp.errors import CoralError
from coral_mcp.run.clients import CLIENTS, invitation, public_url


def _public_url(context: click.Context, parameter: click.Parameter, given: str | None) -> str | None:
    try:
        return None if given is None else public_url(given)
    except CoralError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@run_argument
@click.option("--name", required=True, help="The agent's name. A known name gets the same identity.")
@click.option("--client", type=click.Choice(list(CLIENTS), case_sensitive=False), help="Print lines for this one only.")
@click.option("--workspace", type=FOLDER, help="Work in this folder of yours. Unsaved work there is never overwritten.")
@click.option("--url", callback=_public_url, help="For a client on another machine: the server's public address.")
@json_option
def invite(
    run: Path | None, name: str, client: str | None, workspace: Path | None, url: str | None, as_json: bool
) -> None:
    """Admit an outside MCP client, and print the lines to paste."""
    from coral_mcp.run.members import invite

    with open_run(run) as store:
        agent = invite(store, name, None if client == "json" else client, workspace)
        remote, url = url is not None, url or store.settings.url
        path, live = store.agents.workspace(agent).path, store.folder.is_held()
    if as_json:
        output.say_json({"name": agent.name, "url": url, "token": agent.token, "workspace": str(path)})
    elif remote:
        output.say(invitation(url, agent.token, None, client))
        output.aside("\nThis client cannot see its workspace, so it submits with the argument 'files'.")
    else:
        output.say(invitation(url, agent.token, path, client))
        output.aside("\nThis client runs with your own file access, so it could read the grader.")
    if not live:
        output.aside("The run is stopped. Start it with 'coral-mcp resume'.")


@click.command()
@run_argument
def stop(run: Path | None) -> None:
    """Stop a run. What is pending is graded when it is resumed."""
    from coral_mcp.run import control

    with open_run(run) as store:
        output.say(f"{'Stopped' if control.stop(store) else 'Already stopped:'} {store.folder.path}")


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="[RUN] [AGENT] MESSAGE")
@click.option("--to", help="An agent, or all, which is the default.")
def say(words: tuple[str, ...], to: str | None) -> None:
    """Send a message to one agent or all."""
    from coral_mcp.run import control

    run, name = run_and_item(words[:-1], "agent, then the message in quotes")
    with open_run(run) as store:
        output.say(control.say(store, to or name or "all", words[-1]))


COMMANDS = (invite, say, stop)
