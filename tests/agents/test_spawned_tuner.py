"""The tuner as the relay's child, under the real command."""

import pytest

from tests.support.runs import coral_json, write_task


@pytest.mark.full("docker")
def test_a_tuner_with_nothing_to_search_finishes_with_its_reason_and_the_run_ends(tmp_path, backend_name):
    task = write_task(tmp_path / "task", seed={"solution.py": "def run():\n    return len('no numbers')\n"})
    ended = coral_json("run", task, "--agents=tuner", f"--sandbox={backend_name}", cwd=tmp_path)
    (agent,) = ended["agents"]
    assert agent["state"] == "finished"
    assert "constant" in agent["reason"]
