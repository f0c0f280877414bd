"""A task's own image, set-up commands and programs."""

import shutil
import uuid
from dataclasses import replace

import pytest

from coral_mcp.errors import CoralError, SandboxError
from coral_mcp.run.create import create_run
from coral_mcp.run.grading import open_run_backend
from coral_mcp.run.validate import validate
from coral_mcp.sandbox.docker import engine, images
from coral_mcp.sandbox.protocol import Program, Recipe, SystemRecipe
from coral_mcp.sandbox.specs import recipe_for
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from tests.support.backends import require
from tests.support.runs import write_files, write_task

pytestmark = pytest.mark.anyio
# Without apt, the step that adds shell tools is quick.
DOCKERFILE = """
FROM {base}
ENV PATH=/usr/local/bin:/usr/bin:/bin
RUN rm -rf /opt/coral/venv /usr/bin/apt-get
COPY . /context
RUN site=$(python3 -c 'import site; print(site.getsitepackages()[0])') && mkdir -p $site && cp /context/brought.py $site
"""
SOLUTION = """
import os, brought

def run():
    assert sorted(os.listdir("/context")) == ["Dockerfile", "brought.py", "seed"]
    return brought.VALUE + int(open("/made").read())
"""


def tags(recipe):
    return [layer.tag for layer in images.layers(recipe, (0, 0))]


@pytest.mark.full
async def test_a_dockerfile_and_set_up_are_built_once_and_a_failure_is_never_remembered(tmp_path):
    require("docker")
    write_task(tmp_path, seed={"solution.py": SOLUTION}, dockerfile="Dockerfile", setup="echo 2 > /made # two")
    own = {"Dockerfile": DOCKERFILE.format(base=tags(Recipe())[0]), "brought.py": f"VALUE = 40  # {uuid.uuid4()}"}
    source, said = load_task(str(write_files(tmp_path, own))), []
    with Store(create_run(source, tmp_path / "coral-runs" / "one")) as store:
        recipe = recipe_for(store.tasks.first().spec, "candidate")
        async with open_run_backend(store, "docker") as backend:
            for _ in range(2):
                with pytest.raises(SandboxError, match=r"Install it under 'setup': no-such-cc"):
                    await backend.prepare(Recipe(system=SystemRecipe(programs=("no-such-cc",))), print)
            attempt = await validate(source, None, "docker", print, runs=1)
            image = (await backend.prepare(recipe, said.append)).location
    with engine.connect() as api:
        for tag in (image, *reversed(tags(recipe)[:-1])):
            api.remove_image(tag)
    assert (attempt["score"], said) == (42, []), attempt


def test_the_run_keeps_a_context_that_holds_nothing_hidden(tmp_path):
    task = write_task(tmp_path / "my task", dockerfile="Dockerfile", data={"train": "data"})
    files = ["Dockerfile", "kept/a", "big/b", "data/c", ".git/d", "labels.csv", "old/run.db", "old/grader/grade.py"]
    write_files(task, {**dict.fromkeys(files, "x"), ".dockerignore": "big\n!grader\n"})
    (task / "grader" / "labels.csv").symlink_to("../labels.csv")
    (task / "alias").symlink_to("grader")
    with Store(create_run(load_task(str(task)), task / "run")) as store:
        spec = store.tasks.first().spec
        context = recipe_for(spec, "agent").system.dockerfile.parent
        shutil.rmtree(task / "kept")
        kept = sorted(str(path.relative_to(context)) for path in context.rglob("*") if path.is_file())
        assert kept == [".dockerignore", "Dockerfile", "kept/a", "seed/solution.py"]
        before = tags(recipe_for(spec, "candidate"))
        write_files(context, {"kept/a": "y"})
        assert set(before).isdisjoint(tags(recipe_for(spec, "candidate")))


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"dockerfile": "nowhere"}, "does not exist"),
        ({"dockerfile": "grader/grade.py"}, "out of the grader's folder"),
        ({"dockerfile": "Dockerfile", "image": "gcc"}, "not both"),
        ({"image": "gcc\nRUN true"}, "name one image"),
    ],
)
def test_a_wrong_base_is_named(tmp_path, keys, advice):
    with pytest.raises(CoralError, match=advice):
        create_run(load_task(str(write_task(tmp_path / "task", **keys))), tmp_path / "run")


def test_agents_share_the_candidates_system_and_only_the_grader_gets_its_requirements(tmp_path):
    keys = {"image": "GCC:14", "setup": "true", "requirements": "numpy", "grader": {"requirements": "scipy"}}
    spec = load_task(str(write_task(tmp_path, **keys))).spec
    agent = replace(recipe_for(spec, "agent"), programs=(Program("cli", (), ""),))
    candidate, grader = recipe_for(spec, "candidate"), recipe_for(spec, "grader")
    assert [each.requirements for each in (agent, candidate, grader)] == [("numpy",), ("numpy",), ("numpy", "scipy")]
    assert tags(agent)[:2] == tags(candidate)[:2] == tags(grader)[:2]
    assert b"FROM gcc:14\n" in images.layers(agent, (0, 0))[0].files["Dockerfile"]


async def test_the_host_runs_no_set_up_and_says_so(tmp_path):
    setup = f"touch {tmp_path}/ran"
    task = write_task(tmp_path / "task", image="gcc:14", setup=setup, programs="sh")
    attempt = await validate(load_task(str(task)), None, "process", print, runs=1)
    assert attempt["score"] == 1
    assert any("Only Docker can use the task's image and set-up commands" in gap for gap in attempt["gaps"])
    with pytest.raises(SandboxError, match=r"needs 'no-such-cc'.*--sandbox docker.*touch"):
        await validate(load_task(str(write_task(task, setup=setup, programs="no-such-cc"))), None, "process", print)
    assert not (tmp_path / "ran").exists()
