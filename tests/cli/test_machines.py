"""Machines that differ from the one that the tests run on. All are simulated."""

import os
from dataclasses import replace
from pathlib import Path

import docker
import pytest

from coral_mcp.errors import CoralError
from coral_mcp.sandbox.backends import open_backend
from coral_mcp.sandbox.docker import engine
from coral_mcp.sandbox.docker.backend import OWNER_LABEL
from coral_mcp.sandbox.protocol import Environment, Resources, SandboxSpec
from coral_mcp.store import disk
from tests.support import runs
from tests.support.backends import require
from tests.support.fake_machine import machine, overlay
from tests.support.runs import coral, coral_json, eventually, write_files, write_task
from tests.support.sandboxes import opened


def findings(folder, *flags, **env):
    found = coral_json("doctor", *flags, cwd=folder, env={"DOCKER_HOST": f"unix://{folder}/none", **env})
    return {each["name"]: each for each in found["findings"] if each["topic"] in ("sandbox", "machine")}


def on_nfs(folder):
    """The kernel's list of mounts, as the command reads it, gains one."""
    (folder / "shared home").mkdir(exist_ok=True)
    mount = f"files:/home {folder}/shared\\040home nfs4 rw,vers=4.2 0 0\n"
    write_files(folder, {"mounts": (Path("/proc/self/mounts").read_text() + mount).encode()})
    return machine(f"mount --bind {folder}/mounts /proc/$$/mounts")


def with_bwrap(folder, script):
    (write_files(folder, {"bin/bwrap": script}) / "bin/bwrap").chmod(0o755)
    return f"{folder}/bin:{os.environ['PATH']}"


def test_a_new_run_on_a_network_file_system_is_refused_and_doctor_says_so(tmp_path):
    task, home = write_task(tmp_path / "task"), tmp_path / "shared home"
    with on_nfs(tmp_path):
        said = coral("serve", task, cwd=home, check=False, timeout=60).stderr
        found = findings(tmp_path, "--run-dir", home / "later/run")
    assert all("network file system (nfs4)" in each for each in (said, found["run folder"]["fix"]))
    assert (found["run folder"]["ok"], list(home.glob("*/*"))) == (False, [])


@pytest.mark.full
def test_a_run_that_is_on_a_network_file_system_already_resumes_with_a_warning(tmp_path):
    folder = tmp_path / "shared home/run"
    with runs.started(
        "serve", write_task(tmp_path / "task"), "--sandbox=process", "--run-dir", folder, cwd=tmp_path
    ) as s:
        s.wait_for("Sandbox ")
    with on_nfs(tmp_path), runs.started("resume", folder, cwd=tmp_path) as server:
        server.wait_for("This run is on a network file system (nfs4)")


def test_a_file_system_whose_locks_keep_nobody_out_cannot_hold_a_run(tmp_path, monkeypatch):
    disk.check_file_system(tmp_path)
    monkeypatch.setattr(disk.fcntl, "flock", lambda *_: None)
    with pytest.raises(CoralError, match="does not support file locks"):
        disk.check_file_system(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_sandbox_that_starts_but_cannot_write_through_a_mount_fails_doctor_and_the_start(tmp_path):
    require("bubblewrap")
    read_only = """#!/bin/bash
        PATH=${PATH#*:}:/usr/bin exec bwrap "${@/#--bind/--ro-bind}"
    """
    path = with_bwrap(tmp_path, read_only)
    found = findings(tmp_path, PATH=path)
    assert (found["bubblewrap"]["ok"], found["process"]["ok"]) == (False, True)
    flags = ("--sandbox=bubblewrap", "--agents=tuner:1")
    said = coral("run", write_task(tmp_path / "task"), *flags, cwd=tmp_path, env={"PATH": path}, check=False).stderr
    for each in (said, found["bubblewrap"]["fix"]):
        assert (f"cannot write in {tmp_path}" in each, "Read-only file system" in each) == (True, True), each
    assert not list(tmp_path.rglob(".check-*"))


def test_where_apparmor_forbids_bwrap_doctor_prints_the_profile_that_allows_it(tmp_path):
    path = with_bwrap(tmp_path, "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n")
    setting = "mount -t tmpfs none /proc/sys/kernel; echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
    with machine(setting, patch="import os; os.getuid = lambda: 1000"):
        found = findings(tmp_path, PATH=path)
    assert f"profile bwrap {tmp_path}/bin/bwrap flags=(unconfined) {{ userns, }}" in found["bubblewrap"]["fix"]
    assert found["process"]["ok"]


def test_a_desktop_is_kept_awake_until_the_server_is_gone_even_by_a_kill(tmp_path):
    inhibit = f'#!/bin/sh\necho "$1" >{tmp_path}/held\nshift 3\n"$@"\nrm {tmp_path}/held\n'
    write_files(tmp_path, {"bin/systemd-inhibit": inhibit, "etc/systemd/system/display-manager.service": ""})
    (tmp_path / "bin/systemd-inhibit").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    brand = "{description: Waits, command: sh, start: [-c, sleep 600, '{{ prompt }}']}"
    flags = ("--sandbox=process", f"--agents={write_files(tmp_path, {'waiter.yaml': brand})}/waiter.yaml:1")
    with (
        machine("mount -t tmpfs none /run; mkdir -p /run/systemd/system", overlay(tmp_path / "etc", "/etc")),
        runs.started("run", write_task(tmp_path / "task"), *flags, cwd=tmp_path, env=env) as server,
    ):
        server.wait_for("This machine is kept awake")
        assert (tmp_path / "held").read_text() == "--what=sleep\n"
        server.kill()
        eventually(lambda: not (tmp_path / "held").exists())


@pytest.mark.anyio
async def test_a_rootless_engine_on_old_cgroups_reports_that_it_sets_no_limits(monkeypatch):
    require("docker")
    real, rootless = docker.APIClient.info, {"SecurityOptions": ["name=rootless"], "CgroupVersion": "1"}
    monkeypatch.setattr(docker.APIClient, "info", lambda self: real(self) | rootless)
    backend = await open_backend("docker", "rootless-test", ())
    await backend.close()
    assert ["cannot limit memory" in gap.text for gap in backend.gaps] == [True]


def waits():
    import time

    time.sleep(60)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("info", "user", "unlabelled"),
    [
        pytest.param({"OperatingSystem": "Docker Desktop"}, "0:0", False, marks=pytest.mark.full),
        ({"SecurityOptions": ["name=seccomp,profile=builtin", "name=selinux"]}, None, True),
    ],
)
async def test_containers_suit_docker_desktop_and_selinux(tmp_path, monkeypatch, info, user, unlabelled):
    require("docker")
    real = docker.APIClient.info
    monkeypatch.setattr(docker.APIClient, "info", lambda self: real(self) | info)
    async with opened("docker", owner=str(tmp_path)) as stage, stage.start(waits, writable=(tmp_path,)):
        with engine.connect() as api:
            (listed,) = api.containers(filters={"label": f"{OWNER_LABEL}={tmp_path}"})
            container = api.inspect_container(listed)
    assert ("label=disable" in container["HostConfig"]["SecurityOpt"]) == unlabelled
    assert user in (None, container["Config"]["User"])


@pytest.mark.full
def test_podmans_socket_is_found_where_there_is_no_docker(tmp_path):
    require("docker")
    with engine.connect() as api:
        socket = os.path.realpath(api._custom_adapter.socket_path)
    (tmp_path / "socket").touch()
    moved = (f"mount --bind {socket} {tmp_path}/socket", "mount -t tmpfs none /run", "mkdir /run/podman")
    with machine(*moved, f"ln -s {tmp_path}/socket /run/podman/podman.sock"):
        assert findings(tmp_path, DOCKER_HOST="")["docker"]["ok"]


@pytest.mark.anyio
async def test_podman_gets_gpus_by_cdi_and_does_not_copy_hidden_files_into_their_cover(tmp_path, monkeypatch):
    """As far as the engine's door, since CI has no Podman."""
    require("docker")
    real = docker.APIClient.info
    monkeypatch.setattr(docker.APIClient, "info", lambda self: real(self) | {"BuildahVersion": "1.43.1"})
    hidden = write_files(tmp_path / "grader", {"answers": "42"})
    backend = await open_backend("docker", "podman-test", [hidden])
    try:
        spec = SandboxSpec(
            Environment("", "image"), "idle", Resources(1, 1, 1, gpus=1, gpu_ids=("GPU-5",)), writable=(tmp_path,)
        )
        sent = backend._config(spec)["HostConfig"]
        assert sent["DeviceRequests"] == [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=GPU-5"]}]
        assert "notmpcopyup" in sent["Tmpfs"][str(hidden)].split(",")
        with pytest.raises(CoralError, match="has ',' in it"):
            backend._config(replace(spec, writable=(write_files(tmp_path / "a,ro", {"file": ""}),)))
    finally:
        await backend.close()
