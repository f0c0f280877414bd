"""Agent CLIs run on a Node that is new enough, whatever the task's image or the host has."""

import ast
import json
import os
import subprocess

import pytest

from coral_mcp import locations
from coral_mcp.agents.brands import load_brand
from coral_mcp.sandbox.protocol import Recipe
from tests.support import runs
from tests.support.backends import require
from tests.support.clis import coral, require_cli
from tests.support.sandboxes import opened
from tests.support.scripted_model import ScriptedModel, Shell

pytestmark = pytest.mark.timeout(900)  # It may have to build the images.


def shell(command):
    import subprocess

    return subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


@pytest.mark.anyio
@pytest.mark.full
async def test_a_cli_brings_a_node_that_the_agents_shell_does_not_see():
    require_cli("codex", "docker")
    async with opened("docker", recipe=Recipe(programs=load_brand("codex").programs)) as stage:
        said = await stage.call(shell, "codex --version 2>/dev/null; command -v node npm")
    assert said == f"codex-cli {load_brand('codex').version}\n"


def debian(suite, folder):
    """An image of that release with its own Node, made without a registry."""
    require("docker")
    image = f"coral-test-base:{suite}-node"
    if subprocess.run(["docker", "image", "inspect", image], capture_output=True).returncode:
        subprocess.run(["mmdebstrap", "--variant=apt", "--include=nodejs", suite, folder / "base.tar"], check=True)
        subprocess.run(["docker", "import", folder / "base.tar", image], check=True)
    return image


@pytest.mark.full
@pytest.mark.parametrize(("suite", "node"), [("bullseye", "v12."), ("bookworm", "v18.")])
def test_gemini_cli_works_on_an_old_debian_whose_node_stays_the_tasks(tmp_path, suite, node):
    task = runs.write_task(tmp_path / "task", image=debian(suite, tmp_path))
    installing = {name: value for name, value in runs.environment().items() if name not in ("PATH", "HOME")}
    seen = []

    def script():
        seen.append((yield Shell("echo node=$(node --version)")).result)

    with (
        ScriptedModel({"gemini-1": script}) as model,
        coral(tmp_path, model, "run", task, "--agents=gemini", "--sandbox=docker", env=installing) as process,
    ):
        while not seen and process.poll() is None:
            try:
                process.wait(1)
            except subprocess.TimeoutExpired:
                continue
    assert f"node={node}" in seen[0]


@pytest.mark.full
def test_the_tuner_improves_a_task_on_python_3_9(tmp_path):
    seed = {"solution.py": "import sys\nassert sys.version_info < (3, 10)\n\ndef run(x=1.0):\n    return x\n"}
    task = runs.write_task(tmp_path / "task", seed=seed, image=debian("bullseye", tmp_path))
    flags = ("--agents=tuner", "--sandbox=docker", "--max-attempts=12", "--run-dir=run")
    runs.coral("run", task, *flags, cwd=tmp_path, timeout=800)
    assert runs.coral_json("status", "run", cwd=tmp_path)["best"]["score"] > 1


def test_guest_programs_use_no_syntax_newer_than_python_3_9():
    for file in (locations.PACKAGE / "guest").rglob("*.py"):
        ast.parse(file.read_text(), str(file), feature_version=(3, 9))


@pytest.mark.parametrize(("wanted", "named"), [(">=22", "22"), ("^24 || >=20.19.1", "20.19.1")])
@pytest.mark.full
def test_a_host_node_that_is_too_old_is_named_before_the_run_starts(tmp_path, wanted, named):
    require("bubblewrap")
    package = tmp_path / "node_modules/@google/gemini-cli"
    runs.write_files(package, {"package.json": json.dumps({"engines": {"node": wanted}})})
    runs.write_files(tmp_path, {"bin/node": "#!/bin/sh\necho v20.9.0\n", package / "cli.js": "#!/usr/bin/env node\n"})
    (tmp_path / "bin/gemini").symlink_to(package / "cli.js")
    for command in (tmp_path / "bin").iterdir():
        command.chmod(0o755)
    env = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}", "GEMINI_API_KEY": "dummy"}
    env["GOOGLE_GEMINI_BASE_URL"] = "http://127.0.0.1:9"
    flags = ("--agents=gemini", "--sandbox=bubblewrap", "--max-time=5s")
    done = runs.coral("run", runs.write_task(tmp_path / "task"), *flags, cwd=tmp_path, env=env, check=False)
    assert done.returncode == 1
    assert f"'gemini' needs Node {named} or later, and {tmp_path}/bin/node is v20.9.0" in " ".join(done.stderr.split())
