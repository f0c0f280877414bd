"""python -m benchmarks.faults --kills 200 --seed 1"""

import shutil
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click

from benchmarks.faults import processes, rounds
from benchmarks.faults.table import report
from coral_mcp.sandbox import BACKENDS


@click.command()
@click.option("--kills", type=click.IntRange(1), default=20, help="In all. Each kind of fault comes at least once.")
@click.option("--seed", default=1, help="Fixes the order of the faults, but not what the run is doing at the time.")
@click.option("--sandbox", "chosen", type=click.Choice(list(BACKENDS)), multiple=True, help="By default all that work.")
def main(kills: int, seed: int, chosen: tuple[str, ...]) -> None:
    """Break a busy run at random, and check it after each recovery. Exits 1 if a check fails or none could be made."""
    if sys.platform != "linux":
        raise click.ClickException("The harness needs Linux.")
    confined = processes.confine(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    wanted = dict.fromkeys(chosen or BACKENDS)
    skipped = {name: why for name in wanted if (why := rounds.skip_reason(name, confined))}
    usable = [name for name in wanted if name not in skipped]
    (work := Path(tempfile.mkdtemp(prefix="coral-faults-")).resolve()).chmod(0o755)
    began, say, results = time.monotonic(), partial(click.echo, err=True), []
    try:
        for name in usable:
            results.append(rounds.run_round(name, rounds.shares(kills, usable)[name], seed, work / name, confined, say))
    finally:
        if failed := any(each.failure for each in results):
            say(f"The run folder and the server's output are kept in {work}")
        else:
            shutil.rmtree(work, ignore_errors=True)
    command = f"python -m benchmarks.faults --kills {kills} --seed {seed}"
    command += "".join(f" --sandbox {name}" for name in chosen)
    click.echo(report(command, results, skipped, time.monotonic() - began))
    sys.exit(failed or not results)


if __name__ == "__main__":
    main()
