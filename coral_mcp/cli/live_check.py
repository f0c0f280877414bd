"""Runs and prints `doctor --live`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click

from coral_mcp import text
from coral_mcp.agents.population import parse_agents
from coral_mcp.agents.prices import how_to_price
from coral_mcp.cli import output
from coral_mcp.cli.signals import run_until_signalled
from coral_mcp.run.live_check import Check, check_live
from coral_mcp.server.http import serve_http
from coral_mcp.task.task import TaskSource


def check_agents(
    agents: str, source: TaskSource | None, sandbox: str | None, choices: Mapping[str, Any], as_json: bool
) -> None:
    wanted = parse_agents(agents)
    report = run_until_signalled(
        lambda: check_live(wanted, source, sandbox or "auto", choices, serve_http, output.aside)
    )
    if report is None:
        raise click.Abort
    if as_json:
        output.say_json(asdict(report))
    else:
        click.secho(f"Live requests, under {report.sandbox}", bold=True)
        for check in filter(None, (*report.agents, report.judge)):
            _say(check)
    if not report.ok:
        raise click.exceptions.Exit(1)


def _say(check: Check) -> None:
    mark = click.style("ok " if check.ok else "no ", fg="green" if check.ok else "red")
    click.echo(f"  {mark} {check.name:16} {text.one_line(_result(check), 4000)}")
    lines = [f"Uses {check.account}."] if check.account and check.account not in check.error else []
    lines += [f"Fix: {check.fix}"] if check.fix else []
    lines += [f"--max-cost needs its price. {how_to_price(check.model or 'MODEL')}"] if check.cost is None else []
    for line in lines:
        output.say(f"{'':23}{text.one_line(line, 1000)}")


def _result(check: Check) -> str:
    if not check.ok:
        return f"{check.model}: {check.error}" if check.status else check.error
    if check.model is None:
        return "It needs no model." if not check.account else "Its model answered."
    if check.cost is None:
        return f"{check.model} answered. Its price is unknown."
    return f"{check.model} answered, for {'~' * check.estimated}${check.cost:.6f}."
