import json
import os
import uuid
from dataclasses import replace
from pathlib import Path

import anyio
import pytest

from coral_mcp.errors import SandboxError
from coral_mcp.sandbox import indexes, venvs
from coral_mcp.sandbox.docker import engine, images
from coral_mcp.sandbox.protocol import Program, Recipe
from tests.support.backends import require
from tests.support.sandboxes import MB, RESOURCES, opened

pytestmark = pytest.mark.anyio


def output(*command):
    import subprocess

    return subprocess.run(command, capture_output=True, text=True, timeout=100).stdout


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture(params=["bubblewrap", "process"])
def host_backend(request):
    require(request.param)
    return request.param


async def test_a_failed_install_is_retried_and_a_good_one_runs_once(index, make_wheel):
    index.replace_default()
    prepare = venvs.Venvs().prepare
    with pytest.raises(SandboxError, match="Could not install tiny"):
        await prepare(["tiny"], lambda _: None)
    make_wheel(index.folder / "tiny", "tiny")
    lines = []
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(prepare, ["tiny"], lines.append)
    assert (await prepare([" tiny", "tiny"], lines.append)).summary.endswith("with tiny 1.2")
    assert lines == ["Installing tiny"]


@pytest.mark.parametrize("requirement", ["--index-url=x", " -r file", "", "a\n--pre", "./folder"])
async def test_a_requirement_cannot_be_an_option(stage, requirement):
    with pytest.raises(SandboxError, match="is not a requirement"):
        await stage.backend.prepare(Recipe((requirement,)), lambda _: None)


def test_variables_win_over_pips_files_and_uvs_own_over_both(index, monkeypatch):
    index.replace_default()
    assert indexes.for_uv()["UV_INDEX_URL"].startswith("http://127.0.0.1:")
    monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1/pip")
    assert indexes.for_uv()["UV_INDEX_URL"] == "http://127.0.0.1/pip"
    monkeypatch.setenv("UV_INDEX_URL", "http://127.0.0.1/uv")
    assert indexes.for_uv()["UV_INDEX_URL"] == "http://127.0.0.1/uv"


async def test_a_missing_program_is_an_error_with_its_hint(host_backend):
    async with opened(host_backend) as stage:
        with pytest.raises(SandboxError, match=r"'coral-absent' is not .* Fetch it so\."):
            await stage.backend.prepare(Recipe(programs=(Program("coral-absent", (), "Fetch it so."),)), print)


async def test_a_host_program_brings_its_packages_and_none_of_its_neighbours(host_backend, tmp_path, monkeypatch):
    modules = tmp_path / "node_modules"
    files = [modules / "@fake/tool-linux/package.json", modules / "other/package.json", tmp_path / "bin/neighbour"]
    for file in files:
        script(file, json.dumps({"name": file.parent.name}))
    script(modules / "@fake/tool/package.json", json.dumps({"optionalDependencies": {"@fake/tool-linux": "1"}}))
    script(modules / "@fake/tool/bin/run", '#!/bin/sh\ncat "$@"\n')
    (tmp_path / "bin/fake-tool").symlink_to(modules / "@fake/tool/bin/run")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    async with opened(host_backend, recipe=Recipe(programs=(Program("fake-tool", (), ""),))) as stage:
        stage.needs("files")
        assert await stage.call(output, "fake-tool", *files) == '{"name": "tool-linux"}'


async def test_a_real_agent_cli_starts_under_the_memory_limit(monkeypatch):
    """Under bubblewrap, which gives it no way out."""
    require("bubblewrap")
    folder = os.environ.get("CORAL_MCP_TEST_CLIS")
    if not folder or not os.access(Path(folder, "claude"), os.X_OK):
        pytest.skip("CORAL_MCP_TEST_CLIS names no folder with agent CLIs")
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    async with opened("bubblewrap", recipe=Recipe(programs=(Program("claude", (), ""),))) as stage:
        said = await stage.call(output, "claude", "--version", resources=replace(RESOURCES, memory=2048 * MB))
    assert "Claude Code" in said


async def test_an_image_is_built_with_the_hosts_settings_and_keeps_none(monkeypatch):
    require("docker")
    secret, mark = uuid.uuid4().hex, uuid.uuid4().hex
    registry = f"http://user:{secret}'$(@127.0.0.1/"
    monkeypatch.setenv("npm_config_registry", registry)
    install = (
        f"""printf '#!/bin/sh\\necho %s {mark}\\n' "${{#npm_config_registry}}" > /usr/local/bin/fake-tool""",
        "chmod +x /usr/local/bin/fake-tool",
    )
    async with opened("docker", recipe=Recipe(programs=(Program("fake-tool", install, ""),))) as stage:
        assert await stage.call(output, "fake-tool") == f"{len(registry)} {mark}\n"
        assert await stage.call(output, "grep", "-rl", secret, "/opt", "/etc", "/usr/local") == ""
    with engine.connect() as api:
        history = api.history(stage.environment.location)
        records = [api.inspect_image(step["Id"]) for step in history if step["Id"] != "<missing>"]
        for tag in [tag for step in history for tag in step["Tags"] or ()][:2]:
            api.remove_image(tag)
    assert mark in repr(history)
    assert secret not in repr([history, records])


async def test_a_failed_image_build_shows_its_output_every_time():
    require("docker")
    recipe = Recipe(programs=(Program("sh", ("echo out of $((6 * 7)) luck && false && true", "true"), ""),))
    async with opened("docker") as stage:
        for _ in range(2):
            with pytest.raises(SandboxError, match="out of 42 luck"):
                await stage.backend.prepare(recipe, lambda _: None)


async def test_a_program_is_installed_once_for_all_tasks_and_gets_each_ones_packages():
    require("docker")
    tool = Program("fake-tool", ("ln -s /bin/true /usr/local/bin/fake-tool",), "")
    bare, recipe = Recipe(programs=(tool,)), Recipe(("numpy",), (tool,))
    assert images.layers(bare, (0, 0))[:-1] == images.layers(recipe, (0, 0))[:2]
    async with opened("docker", recipe=recipe) as stage:
        said = await stage.call(output, "sh", "-c", "fake-tool && python -c 'import numpy; print(numpy.ones(2).sum())'")
    assert said == "2.0\n"
