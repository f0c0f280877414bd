"""Measures the server's speed, each figure beside its floor, and prints the table of docs/performance.md.

Run it from the repository's root: python -m benchmarks
"""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import anyio
import click

from benchmarks.speed import suite, table
from benchmarks.speed.sizes import FULL, QUICK
from coral_mcp.sandbox import BACKENDS


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice(suite.MEASURES), help="Take this measure. Can be repeated.")
@click.option("--sandbox", multiple=True, type=click.Choice(list(BACKENDS)), help="Use this back end. Can be repeated.")
@click.option("--quick", is_flag=True, help="Small sizes and few samples, which are not judged against the targets.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, which holds more figures.")
def main(only, sandbox, quick, as_json):
    size, hardware = QUICK if quick else FULL, table.hardware()
    with tempfile.TemporaryDirectory(prefix="coral-speed-", ignore_cleanup_errors=True) as folder:
        rows = anyio.run(suite.measure, Path(folder), size, only or suite.MEASURES, sandbox or suite.SANDBOXES)
    rows = [row.unjudged() for row in rows] if quick else rows
    if as_json:
        click.echo(json.dumps({"hardware": hardware, "size": asdict(size), "rows": list(map(asdict, rows))}, indent=2))
    else:
        click.echo(f"{table.markdown(rows)}\n\n{hardware}")


if __name__ == "__main__":
    main()
