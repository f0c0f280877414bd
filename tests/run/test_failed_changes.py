"""A change that cannot work is refused, and leaves the run as resumable as it was."""

import os
import shutil
from contextlib import nullcontext

import pytest

from coral_mcp import Run, RunConfig
from coral_mcp.agents.population import AgentSpec
from coral_mcp.guest.launch import landlock
from coral_mcp.run import members
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.settings import Budget
from coral_mcp.store.store import Store
from tests.support.runs import coral, coral_json, invoke, write_task

ENV = {"PATH": os.defpath}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    write_task(folder / "task", seed={"solution.py": "RATE = 0.5\n\n\ndef run():\n    return RATE\n"})
    config = RunConfig(sandbox="process", agents="tuner", max_attempts=1, max_cost=5)
    with Run.start(folder / "task", config, folder / "run") as run:
        run.wait()
    return folder


@pytest.fixture
def store(stopped, tmp_path):
    shutil.copytree(stopped / "run", tmp_path / "run", symlinks=True)
    with Store(RunFolder(tmp_path / "run")) as store:
        yield store


def test_an_agent_that_could_not_start_is_not_added_to_a_stopped_run(store, tmp_path):
    brand = "description: Mine\ncommand: sh\ndefault_model: unpriced\n"
    (tmp_path / "mine.yaml").write_text(brand)
    (tmp_path / "absent.yaml").write_text(brand.replace("sh", "no-such-program"))
    for agents, cause in [
        ("tuner,claude-code", "ANTHROPIC_API_KEY"),
        ("absent.yaml", "PATH"),
        ("mine.yaml", "--price"),
    ]:
        done = coral("agents", "run", "add", agents, cwd=tmp_path, env=ENV, check=False)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert (store.agents.names(), list(store.folder.brands.glob("*"))) == (["tuner-1"], [])


@pytest.mark.parametrize("live", [False, True], ids=["stopped", "live"])
def test_an_agent_that_needs_consent_to_run_unsandboxed_is_not_added_without_it(store, tmp_path, monkeypatch, live):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    brand = tmp_path / "bold.yaml"
    brand.write_text("description: Bold\ncommand: sh\nskips_permissions: true\n")
    store.settings.budget = Budget()
    add = ["agents", str(store.folder.path), "add", str(brand)]
    with store.folder.server_lock() if live else nullcontext():
        refused = invoke(*add, check=False)
        assert (refused.exit_code, "--allow-unsandboxed" in refused.output) == (1, True), refused.output
        assert store.agents.names() == ["tuner-1"]
        store.settings.choices = {"allow_unsandboxed": True}
        invoke(*add)


def test_the_flags_of_a_resume_that_fails_are_not_kept(store, tmp_path):
    store.settings.path = str(store.folder.path)  # Not a copy, which would give up its port.
    keys = ("budget", "choices", "sharing", "coevolution", "port")
    before = [getattr(store.settings, key) for key in keys]
    flags = ["--agents=claude-code", "--auth=subscription", "--max-attempts=99", "--coevolve", "--port=0"]
    assert "setup-token" in coral("resume", "run", *flags, cwd=tmp_path, env=ENV, check=False).stderr
    assert [getattr(store.settings, key) for key in keys] == before


def test_a_copy_does_not_get_the_originals_address_back_from_a_resume_that_fails(store, tmp_path):
    assert (
        "ANTHROPIC_API_KEY" in coral("resume", "run", "--agents=claude-code", cwd=tmp_path, env=ENV, check=False).stderr
    )
    assert (store.settings.port, store.settings.url) == (0, None)


def test_an_invitation_to_a_copy_does_not_lead_to_the_original(store):
    refused = invoke("invite", store.folder.path, "--name", "ada", check=False)
    assert (refused.exit_code, "no address yet" in refused.output) == (1, True), refused.output


def test_a_run_that_holds_an_agent_with_no_key_and_a_refused_version_resumes(store, tmp_path):
    with store.transaction():
        members.spawn(store, [AgentSpec("claude-code", "sonnet")])
        store.settings.choices = {"versions": {"no-such-brand": "1"}}
    found = coral_json("resume", "run", "--max-attempts=3", cwd=tmp_path, env=ENV)
    assert store.attempts.used() == 3
    assert ["ANTHROPIC_API_KEY" in each["reason"] for each in found["agents"] if each["state"] == "parked"] == [True]
