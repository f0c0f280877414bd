"""The command that checks this machine."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from coral_mcp import text
from coral_mcp.cli import output
from coral_mcp.cli.flags import AGENTS_HELP, agent_options, choices_from
from coral_mcp.cli.params import FOLDER, SANDBOXES, json_option

_HEADINGS = {
    "sandbox": "Sandboxes",
    "machine": "Machine",
    "image": "Images",
    "cli": "Agent CLIs",
    "credential": "Credentials",
}


@click.command()
@click.argument("task", required=False)
@click.option("--run-dir", type=FOLDER, help="Where runs will go. By default ./coral-runs.")
@json_option
@click.option("--live", is_flag=True, help="Send one small, paid request for each agent. The flags below go with this.")
@click.option("--agents", help=AGENTS_HELP)
@click.option("--sandbox", type=SANDBOXES, help="By default the first that works.")
@agent_options
def doctor(
    task: str | None,
    run_dir: Path | None,
    as_json: bool,
    live: bool,
    agents: str | None,
    sandbox: str | None,
    **flags: Any,
) -> None:
    """Show what this machine can do, and the fix for each gap.

    It starts a sandbox under each back end, for which Docker first builds its base image, and spends nothing.
    With TASK, the images are those of that task. It exits 1 only if no sandbox works.

    With --live, it starts each agent's CLI instead, and shows the model that answers and the cost, or the provider's
    error. It exits 1 if any fails.
    """
    import anyio

    from coral_mcp.run.doctor import diagnose
    from coral_mcp.task.load import load_task
    from coral_mcp.task.task import TaskSource

    choices = choices_from(flags)
    if live and agents is None:
        raise click.UsageError("--live needs the agents to check, such as --agents claude-code,codex.")
    if not live and (agents is not None or sandbox or choices):
        raise click.UsageError(
            "--agents, --sandbox and the flags for agents go with --live, which sends paid requests."
        )
    loaded = load_task(task) if task else None
    source = loaded if isinstance(loaded, TaskSource) else None
    if agents is not None:
        from coral_mcp.cli.live_check import check_agents

        check_agents(agents, source, sandbox, choices, as_json)
        return
    found = anyio.run(diagnose, source, run_dir, output.aside)
    if as_json:
        output.say_json(asdict(found))
    for topic, heading in () if as_json else _HEADINGS.items():
        if listed := [each for each in found.findings if each.topic == topic]:
            click.secho(heading, bold=True)
        for each in listed:
            mark = click.style("ok " if each.ok else "no ", fg="green" if each.ok else "yellow")
            click.echo(f"  {mark} {each.name:12} {text.one_line(each.found, 1000)}")
            if each.fix:
                output.say(f"{'':19}Fix: {text.one_line(each.fix, 4000)}")
    working = [each.name for each in found.findings if each.topic == "sandbox" and each.ok]
    if not working:
        raise click.ClickException("No sandbox works here, so nothing can be graded. Apply one of the fixes.")
    if not as_json and found.sandbox not in working:
        output.say(f"\nRuns would use {found.sandbox}, and fail. Apply its fix, or pass --sandbox {working[0]}.")
    elif not as_json:
        output.say(f"\nRuns will use {found.sandbox}. Ready to spawn: {', '.join(found.ready)}.")


COMMANDS = (doctor,)
