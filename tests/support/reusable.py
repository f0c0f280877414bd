"""Tasks that use a reusable grader."""

import json

from tests.support.live import live_run
from tests.support.runs import write_files


def reusable_task(folder, use, options, *, seed=None, hidden=None, direction="maximize", **grader):
    grader = {"use": use, "workers": 1, **grader, "options": options}
    spec = {"name": "toy", "description": "Improve it.", "direction": direction, "grader": grader}
    write_files(folder / "task", {"task.yaml": json.dumps(spec, indent=1)})
    write_files(folder / "task" / "seed", seed or {"readme.txt": "Nothing yet."})
    write_files(folder / "task" / "grader", hidden or {})
    return folder / "task"


def reusable_run(folder, use, options, **settings):
    return live_run(folder, task=reusable_task(folder, use, options, **settings))


async def submit_files(agent, files):
    write_files(agent.workspace, files)
    return await agent.submit()


async def all_it_can_read(agent, result):
    return json.dumps(result) + (await agent.call("read_attempt", attempt=result["id"])).model_dump_json()
