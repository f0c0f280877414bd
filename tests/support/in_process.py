"""Runs the real commands inside the test's process, which saves starting Python for each."""

import json

from click.testing import CliRunner

from coral_mcp.cli import main


def invoke(*words, check=True):
    done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert not check or done.exit_code == 0, done.output
    return done


def invoke_json(*words, check=True):
    return json.loads(invoke(*words, "--json", check=check).stdout)


def error_of(*words):
    done = invoke(*words, check=False)
    assert done.exit_code, done.output
    return done.stderr


def validate(task, *flags, sandbox="process", runs=1):
    """The attempt that `validate` reports, whether or not it has a score."""
    return invoke_json("validate", task, "--sandbox", sandbox, "--runs", runs, *flags, check=False)
