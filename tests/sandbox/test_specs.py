import pytest

from coral_mcp.errors import CoralError
from coral_mcp.sandbox.protocol import Environment, Resources
from coral_mcp.sandbox.specs import sandbox_spec
from coral_mcp.task.load import load_task
from coral_mcp.task.spec import GB, MB
from tests.support.live import live_run
from tests.support.runs import write_files, write_task

READER = """
import os

def run():
    path = os.path.join(os.environ["CORAL_DATA_TRAIN"], "rows.txt")
    try:
        open(path, "w")
    except OSError:
        return int(open(path).read())
"""


@pytest.mark.anyio
async def test_a_candidate_reads_a_data_folder_and_cannot_change_it(tmp_path, backend_name):
    data = write_files(tmp_path / "task" / "my data", {"rows.txt": "42"})
    async with live_run(tmp_path, sandbox=backend_name, data={"train": "my data"}) as live:
        ann = await live.join("ann")
        assert (await ann.submit(READER))["score"] == 42
        assert f"{data} ($CORAL_DATA_TRAIN)" in await ann.text("read_task")


@pytest.mark.parametrize("path", [".", "grader"])
def test_a_data_folder_cannot_show_the_grader(tmp_path, path):
    with pytest.raises(CoralError, match="overlaps the grader's"):
        load_task(str(write_task(tmp_path, data={"all": path})))


def test_each_role_gets_its_own_resources(tmp_path):
    limits = {"memory": "100MB", "cpus": 2, "gpus": 1}
    spec = load_task(str(write_task(tmp_path, limits=limits, agent_limits={"memory": "8GB", "gpus": 0}))).spec
    found = [sandbox_spec(spec, role, Environment("", "")).resources for role in ("candidate", "agent", "grader")]
    assert found == [
        Resources(memory, 2 * GB, 1024, *rest)
        for memory, *rest in [(100 * MB, 2, 1), (8 * GB, 2, 0), (4 * GB, None, 0)]
    ]
