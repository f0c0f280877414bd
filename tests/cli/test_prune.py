"""`images` and `prune`, on a cache folder and a Docker engine of the test's own."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import anyio
import pytest

from coral_mcp import Run, RunConfig
from coral_mcp.sandbox.docker import images
from coral_mcp.sandbox.protocol import Recipe
from tests.support.backends import require
from tests.support.runs import coral, coral_json, eventually, invoke_json, started, write_files, write_task
from tests.support.sandboxes import opened

# In namespaces of its own, it cannot meet the machine's engine, its containerd or its bridge.
ENGINE = """
for each in /run/containerd /run/docker; do mkdir -p $each && mount -t tmpfs none $each; done
echo {} > daemon.json
exec dockerd --host unix://$PWD/docker.sock --data-root $PWD/data --exec-root $PWD/exec --pidfile $PWD/pid \
    --config-file daemon.json --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false --bridge=none
"""


@pytest.fixture
def own(tmp_path):
    """The variables that point at them."""
    require("docker")
    if os.getuid() or not shutil.which("dockerd"):
        pytest.skip("Starting an engine takes root and dockerd.")
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        env = {"DOCKER_HOST": f"unix://{folder}/docker.sock", "CORAL_MCP_CACHE": str(tmp_path / "cache")}
        engine = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-ec", ENGINE], cwd=folder)
        try:
            eventually(lambda: docker(env, "images", check=False))
            yield env
        finally:
            engine.terminate()
            engine.wait(120)


def docker(env, *arguments, check=True):
    command = ["docker", "--host", env["DOCKER_HOST"], *arguments]
    environment = os.environ | {"DOCKER_BUILDKIT": "0"}
    return subprocess.run(command, env=environment, check=check, capture_output=True, text=True).stdout.split()


def tags(env):
    return set(docker(env, "images", "--format={{.Repository}}:{{.Tag}}"))


def names(items, kind):
    return {item["name"] for item in items if item["kind"] == kind}


def test_prune_removes_our_unused_images_and_nothing_else(own, tmp_path):
    base, top, old, task = (f"coral-mcp:{kind}-{'0' * 16}" for kind in ("base", "guests", "program", "task"))
    chain = {"mine:1": "scratch", base: "mine:1", top: base, old: base, "coral-mcp:latest": "scratch", task: "scratch"}
    for size, (tag, parent) in enumerate(chain.items(), 1):
        folder = write_files(tmp_path / str(size), {"Dockerfile": f"FROM {parent}\nCOPY f /{size}", "f": "x" * size})
        docker(own, "build", "--tag", tag, folder)
    docker(own, "tag", task, "mine:2")
    docker(own, "create", "--name=mine", top, "true")

    listed = {item["name"]: item for item in coral_json("images", cwd=tmp_path, env=own)["items"]}
    seen = {name: (item["size"], item["in_use"]) for name, item in listed.items()}
    assert seen == {base: (2, True), top: (3, True), old: (4, False), task: (6, False)}
    assert abs(listed[old]["last_used"] - time.time()) < 600
    assert coral_json("prune", cwd=tmp_path, env=own)["removed"] == []
    assert "Would remove 2 items" in coral("prune", "--all", "--dry-run", cwd=tmp_path, env=own).stdout
    assert names(coral_json("prune", "--all", cwd=tmp_path, env=own)["removed"], "image") == {old, task}
    assert tags(own) == {"mine:1", "mine:2", "coral-mcp:latest", base, top}
    assert docker(own, "ps", "--all", "--format={{.Names}}") == ["mine"]


def test_prune_keeps_an_environment_until_its_server_has_gone_and_works_without_docker(tmp_path):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/absent", "CORAL_MCP_CACHE": str(tmp_path / "cache")}
    with started("serve", write_task(tmp_path / "task"), "--sandbox=process", cwd=tmp_path, env=env) as server:
        assert server.folder
        done = coral_json("prune", "--all", cwd=tmp_path, env=env)
        assert (done["removed"], [item["in_use"] for item in done["kept"]]) == ([], [True])
        assert "No engine answers" in done["docker_error"]
    (folder,) = names(done["kept"], "environment")
    assert names(coral_json("prune", "--all", cwd=tmp_path, env=env)["removed"], "environment") == {folder}
    assert not Path(folder).exists()


def test_a_process_that_outlives_its_run_does_not_keep_the_environment_from_prune(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    monkeypatch.setenv("CORAL_MCP_CACHE", str(tmp_path / "cache"))
    with Run.start(write_task(tmp_path / "task"), RunConfig(sandbox="process"), tmp_path / "run"):
        assert [item["in_use"] for item in invoke_json("images")["items"]] == [True]
    assert [item["kind"] for item in invoke_json("prune", "--all")["removed"]] == ["environment"]


def test_doctor_mentions_prune_when_much_has_gone_unused(tmp_path):
    folder = write_files(tmp_path / "cache/environments" / ("0" * 16), {"large": ""})
    os.truncate(folder / "large", 6 << 30)
    os.utime(folder, (0, 0))
    env = {"DOCKER_HOST": f"unix://{tmp_path}/absent", "CORAL_MCP_CACHE": str(tmp_path / "cache")}
    assert "Run: coral-mcp prune" in coral("doctor", cwd=tmp_path, env=env).stdout


async def our_base():
    async with opened("docker"):
        return images.layers(Recipe(), (0, 0))[0].tag


@pytest.mark.full
@pytest.mark.timeout(900)
def test_prune_spares_a_live_run_of_another_cache_and_clears_up_after_it_is_killed(own, tmp_path):
    subprocess.run(["docker", "save", "--output", tmp_path / "base.tar", anyio.run(our_base)], check=True)
    docker(own, "load", "--input", tmp_path / "base.tar")
    failing = write_task(tmp_path / "failing", setup="false")
    assert coral("validate", failing, "--sandbox=docker", cwd=tmp_path, env=own, check=False).returncode
    elsewhere = own | {"CORAL_MCP_CACHE": str(tmp_path / "another")}
    with started("serve", write_task(tmp_path / "task"), "--sandbox=docker", cwd=tmp_path, env=own) as server:
        eventually(lambda: server.status()["seed_score"])
        before = tags(own)
        for container in docker(own, "ps", "--quiet"):  # As in a run that has no sandbox at the moment.
            docker(own, "rm", "--force", container)
        assert names(coral_json("prune", "--all", cwd=tmp_path, env=elsewhere)["removed"], "container") == set()
        assert tags(own) == before - {"<none>:<none>"}
        server.kill()
    assert names(coral_json("prune", cwd=tmp_path, env=own)["removed"], "container")
    assert (docker(own, "ps", "--all", "--quiet"), tags(own)) == ([], before - {"<none>:<none>"})
    assert coral_json("prune", "--all", cwd=tmp_path, env=own)["freed"] > 100e6
    assert docker(own, "images", "--all", "--quiet") == []
