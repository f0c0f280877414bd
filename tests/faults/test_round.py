"""A short round of the real harness, with every kind of fault."""

import itertools
import subprocess
import sys
from random import Random

import pytest

from benchmarks.faults import rounds
from benchmarks.faults.faults import FAULTS
from benchmarks.faults.table import report
from coral_mcp import locations


@pytest.mark.timeout(900)  # It may have to build the image.
@pytest.mark.parametrize("sandbox", ["bubblewrap", pytest.param("docker", marks=pytest.mark.full)])
def test_a_busy_run_loses_nothing_to_any_kind_of_fault(sandbox):
    command = [sys.executable, "-m", "benchmarks.faults", "--kills=1", "--seed=1", f"--sandbox={sandbox}"]
    done = subprocess.run(command, cwd=locations.SHIPPED, capture_output=True, text=True, check=False, timeout=880)
    if skipped := [line for line in done.stdout.splitlines() if line.startswith("Skipped")]:
        pytest.skip(skipped[0])
    assert done.returncode == 0, done.stdout + done.stderr
    cells = dict(line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| "))
    assert all(int(cells[fault.name]) > 0 for fault in FAULTS if sandbox == "docker" or fault.needs != "engine")
    assert cells["Checks"] == "all held"


def test_the_seed_fixes_the_order_of_the_faults():
    def order(seed):
        return list(itertools.islice(rounds.schedule(FAULTS, Random(seed)), 40))

    assert order(1) == order(1) != order(2)


def test_the_back_ends_share_exactly_the_kills_asked_for():
    assert rounds.shares(200, ["docker", "bubblewrap", "process"]) == {"docker": 40, "bubblewrap": 80, "process": 80}


def test_what_could_not_be_injected_is_shown_as_skipped():
    assert "root" in rounds.skip_reason("docker", confined=False)
    shown = report("faults", [rounds.Result("process", skipped={"Disk filled": "it takes root"})], {}, 60)
    assert "| Disk filled | skipped |" in shown
    assert "Skipped: Disk filled, since it takes root" in shown
