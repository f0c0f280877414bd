import json

from click.testing import CliRunner

from benchmarks import __main__ as command
from benchmarks.speed import table


def test_a_real_server_is_measured_beside_its_floor():
    flags = ["--quick", "--only=submit", "--sandbox=process", "--json"]
    (row,) = json.loads(CliRunner().invoke(command.main, flags, catch_exceptions=False).stdout)["rows"]
    assert (row["measure"], row["met"]) == ("Submit to score, process", None)
    assert row["values"].keys() == {"seconds", "slowest", "python_start"}


def test_a_missing_back_end_is_not_measured_and_not_judged(tmp_path):
    runner = CliRunner(env={"DOCKER_HOST": f"unix://{tmp_path}/none"})
    done = runner.invoke(command.main, ["--only=submit", "--sandbox=docker", "--json"], catch_exceptions=False)
    (row,) = json.loads(done.stdout)["rows"]
    assert (row["figure"].startswith("not measured: "), "No engine answers" in row["figure"]) == (True, True)
    assert row["met"] is None


def test_a_miss_is_shown_as_one():
    rows = [table.Row("one", "One", "1 ms", "2 ms", met=False), table.Row("two", "Two", "1 ms", "0 ms", met=True)]
    assert table.markdown(rows).splitlines()[2:] == [
        "| One | 1 ms | 2 ms |  | MISSED |",
        "| Two | 1 ms | 0 ms |  | met |",
    ]
