"""The command that takes results away."""

import sys
from pathlib import Path

import click

from coral_mcp import text
from coral_mcp.cli import output
from coral_mcp.cli.params import FOLDER, json_option, open_run, run_and_item

OF_ONE_ATTEMPT = ("folder", "patch", "branch", "picture")
KINDS = (*OF_ONE_ATTEMPT, "csv", "jsonl", "notes", "skills")
BY_SUFFIX = {".patch": "patch", ".diff": "patch", ".svg": "picture", ".csv": "csv", ".jsonl": "jsonl", ".md": "notes"}


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [ATTEMPT]")
@click.option("--as", "kind", type=click.Choice(KINDS, case_sensitive=False), help="By default as --output suggests.")
@click.option("--output", "-o", "to", type=click.Path(path_type=Path), help="A new file or folder, or - to print.")
@click.option("--branch", metavar="NAME", help="Make a branch with this name.")
@click.option("--repo", type=FOLDER, help="Make a branch here. By default in the repository that the seed came from.")
@click.option("--private", is_flag=True, help="With csv or jsonl: add private metrics, logs and held-out scores.")
@json_option
def export(
    words: tuple[str, ...],
    kind: str | None,
    to: Path | None,
    branch: str | None,
    repo: Path | None,
    private: bool,
    as_json: bool,
) -> None:
    """Take results away: by default the best attempt, as a new folder.

    \b
    folder, patch, branch, picture  one attempt, by default the best
    csv, jsonl                      a table of every attempt
    notes, skills                   Markdown, and Agent Skills folders

    Nothing is overwritten.
    """
    from coral_mcp.run.export import exporter

    run, attempt = run_and_item(words, "attempt")
    kind = kind or ("branch" if branch or repo else BY_SUFFIX.get(to.suffix.lower() if to else "", "folder"))
    printing = to == Path("-")
    mistakes = {
        f"--as {kind} covers the whole run, so name no attempt.": attempt and kind not in OF_ONE_ATTEMPT,
        "--branch and --repo go with --as branch.": (branch or repo) and kind != "branch",
        "A branch is placed with --branch and --repo, not --output.": to and kind == "branch",
        "--private goes with --as csv or --as jsonl.": private and kind not in ("csv", "jsonl"),
        "A folder cannot be printed. Choose a file with --as, such as patch.": printing
        and kind in ("folder", "skills"),
        "--json and '--output -' would both print. Use one.": printing and as_json,
    }
    if mistake := next((message for message, made in mistakes.items() if made), None):
        raise click.UsageError(mistake)
    with open_run(run) as store:
        request = exporter.Request(kind, attempt, to, _print if printing else None, private, branch, repo)
        done = exporter.export(store, request)
    for warning in done.warnings:
        output.aside(f"Warning: {warning}")
    if as_json:
        chosen = {"attempt": done.attempt.id, "score": done.attempt.score} if done.attempt else {}
        about = {"as": kind, "path": str(done.path), "command": done.command, "warnings": done.warnings}
        output.say_json(about | chosen | done.facts)
    elif not printing:
        output.say(f"Exported {done.what} to {done.path}")
        if done.command:
            output.say(f"To use it: {done.command}")


def _print(chunk: bytes) -> None:
    """A pipe gets the exact bytes, and a terminal nothing that could drive it."""
    click.echo(text.printable(chunk.decode(errors="replace")) if sys.stdout.isatty() else chunk, nl=False)


COMMANDS = (export,)
