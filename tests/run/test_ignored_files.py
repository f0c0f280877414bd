"""Files that git ignores reach no agent, can be brought in, and survive a checkout."""

import json
import re
import shlex

import anyio
import pytest

from coral_mcp import Run, RunConfig
from coral_mcp.concurrency import in_thread
from coral_mcp.run.create import create_run
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from tests.support.live import connect, live_run
from tests.support.repositories import commit_all, git
from tests.support.runs import coral_json, solution, started, write_files, write_task
from tests.support.stored_runs import cli

pytestmark = pytest.mark.anyio
NEEDS_DATA = "def run():\n    return int(open('data/table.txt').read())\n"


@pytest.fixture
def home(tmp_path):
    files = {".gitconfig": "[include]\npath = more", "more": "[core]\nexcludesFile = ~/ignore", "ignore": ".env"}
    return {"HOME": str(write_files(tmp_path / "home", files))}


def invite(folder, name):
    return json.loads(cli("invite", folder, "--name", name, "--json").stdout)


def names(listing):
    return {line.split()[0] for line in listing.partition("\n\n")[0].splitlines()[1:]}


async def files_of(member, attempt):
    return names(await member.text("read_peer_workspace", attempt=attempt["id"]))


async def test_what_git_ignores_for_the_user_reaches_no_agent(tmp_path, home):
    private = dict.fromkeys([".env", "parent.key", "excluded.txt"], "s3cret")
    repo = write_files(tmp_path / "repo", {".gitignore": "*.key", "mine/solution.py": solution(2)})
    task = write_task(repo / "task", seed={"solution.py": solution(1), "tracked.key": ""})
    commit_all(repo)
    git(repo, "add", "-f", "task/seed/tracked.key")
    write_files(repo, {".git/info/exclude": "excluded.txt"})
    write_files(task / "seed", private)
    mine = write_files(repo / "mine", private)
    with started("serve", task, "--sandbox", "process", cwd=tmp_path, env=home) as server:
        invited = coral_json("invite", server.folder, "--name", "ann", "--workspace", mine, cwd=tmp_path, env=home)
        write_files(repo, {".git/info/exclude": "later.txt", "mine/later.txt": "s3cret"})
        git(repo, "config", "core.excludesFile", "/dev/null")
        async with connect(**invited) as ann, connect(**invite(server.folder, "bob")) as bob:
            assert {each.name for each in bob.workspace.iterdir()} == {".git", "solution.py", "tracked.key"}
            assert names(await bob.text("read_peer_workspace", agent="ann")) == {"solution.py"}
            assert await files_of(bob, await ann.submit()) == {"solution.py"}
            skill = {"name": "x", "description": "d", "instructions": "i", "files": [{"path": ".env"}]}
            assert "unignored" in await ann.refused("publish_skill", **skill)


def test_a_seed_that_lacks_an_ignored_file_says_how_to_bring_it_in(tmp_path):
    seed = {
        "solution.py": NEEDS_DATA,
        ".gitignore": "data/\n*.txt\nold.bin\n.env",
        "data/table.txt": "7",
        ".env": "",
        "old.bin": "",
    }
    task = write_task(tmp_path / "task", seed=seed, grader={"show_output": True})

    async def what_an_agent_reads(invited):
        async with connect(**invited) as ann:
            return await ann.text("read_task") + await ann.text("read_attempt", attempt="a0")

    printed = []
    with Run.start(task, RunConfig(sandbox="process"), tmp_path / "run", progress=printed.append) as run:
        assert "old.bin" not in anyio.run(what_an_agent_reads, invite(run.path, "ann"))
        assert "git ignores them: data/, .env, old.bin." in " ".join([*printed, *run.startup_notes])
    validate = ["validate", task, "--sandbox", "process", "--runs", 1]
    said = cli(*validate, code=1).stderr
    flags, line = re.search(r"Pass (.*), or add to task.yaml: (.*)", said).groups()
    assert json.loads(cli(*validate, *shlex.split(flags), "--json").stdout)["score"] == 7
    spec = json.loads((task / "task.yaml").read_text())
    (task / "task.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in spec.items()) + line)
    result = json.loads(cli(*validate, "--json").stdout)
    assert (result["score"], "git ignores them: .env, old.bin." in result["warnings"][0]) == (7, True)


def test_a_solution_a_dockerfiles_context_and_another_systems_task_leave_ignored_files_out(tmp_path):
    task = write_task(tmp_path / "task", dockerfile="Dockerfile", include=["../wheels/*.whl"])
    evolve = {"initial_program.py": "x = 1", "evaluator.py": "def evaluate(path): return {'score': 1}", "lib/a.py": ""}
    write_files(tmp_path / "evolve", evolve | {"api.key": "", "lib/api.key": ""})
    write_files(task, {"Dockerfile": "FROM scratch", "api.key": "", "wheels/a.whl": "", "wheels/notes": ""})
    overlay = write_files(tmp_path / "try", {"new.py": "", "api.key": ""})
    git(tmp_path, "init", "-q")
    write_files(tmp_path, {".git/info/exclude": "*.key\nwheels/"})
    with Store(create_run(load_task(str(task)), tmp_path / "one", overlay)) as store:
        assert set(store.snapshots.files(store.attempts.get(0).tree)) == {"solution.py", "new.py"}
    create_run(load_task(str(tmp_path / "evolve")), tmp_path / "two")
    copied = {file.name for run in ("one", "two") for file in (tmp_path / run / "tasks").rglob("*")}
    assert copied & {"a.whl", "a.py", "api.key", "notes"} == {"a.whl", "a.py"}


def test_clients_settings_that_git_ignores_stay_out_of_a_dockerfiles_context(tmp_path):
    task = write_task(tmp_path / "task", dockerfile="Dockerfile", include=["../.agents/wanted.md"])
    private = [".mcp.json", "opencode.json", ".claude/settings.json", ".gemini/.env", ".agents/other.md"]
    write_files(task, dict.fromkeys(private, "s3cret") | {"Dockerfile": "FROM scratch", ".agents/wanted.md": ""})
    write_files(task, {".gitignore": ".mcp.json\nopencode.json\n.claude/\n.agents/", ".gemini/.gitignore": ".env"})
    image = next((create_run(load_task(str(task)), tmp_path / "run").path / "tasks").glob("*/image"))
    assert [name for name in private if (image / name).exists()] == []
    assert (image / ".agents/wanted.md").exists()


async def test_a_checkout_loses_no_ignored_file_and_sweeps_none_into_a_snapshot_even_after_a_resume(tmp_path):
    task = write_task(tmp_path / "task")
    mine = {"last.pt": "1", "runs/a/log": "2", "same.pt": "3", "out/x.pt": "4", "cache": "5"}
    theirs = {".gitignore": "!last.pt", "same.pt": "bob's", "out": "a file", "cache/y": ""}
    with await in_thread(Run.start, task, RunConfig(sandbox="process"), tmp_path / "run") as run:
        invited = [invite(run.path, name) for name in ("ann", "bob")]
        async with connect(**invited[0]) as ann, connect(**invited[1]) as bob:
            write_files(ann.workspace, mine | {".gitignore": "*.pt\nruns/\ncache\n*.md"})
            write_files(bob.workspace, theirs)
            await bob.submit()
            reply = await ann.text("checkout_attempt", attempt="a1")
            aside = ann.workspace / re.search(r"are now in (\S+):", reply)[1]
            assert [(aside / name).read_text() for name in ("same.pt", "out/x.pt", "cache")] == ["3", "4", "5"]
            assert (await ann.submit())["id"] == "a1"
            await ann.call("checkout_attempt", attempt="a0")
            await ann.call("checkout_attempt", attempt="a1")
    with await in_thread(Run.resume, tmp_path / "run") as run:
        async with connect(**invited[0] | {"url": run.url}) as ann:
            write_files(ann.workspace, {"next.pt": "6", "notes.md": ""})
            attempt = await ann.score(2)
            assert await files_of(ann, attempt) == {"solution.py", "notes.md", *theirs}
            assert "next.pt (you ignored it before a checkout" in attempt["hint"]
            assert [(ann.workspace / name).read_text() for name in ("last.pt", "runs/a/log")] == ["1", "2"]
            write_files(ann.workspace, {".gitignore": "!next.pt"})
            assert await files_of(ann, await ann.submit()) == {"solution.py", "notes.md", "next.pt", *theirs}


async def test_a_checkout_into_the_users_folder_keeps_its_ignored_files_private(tmp_path):
    async with live_run(tmp_path) as live:
        mine = write_files(tmp_path / "mine", {"solution.py": solution(2)})
        ann, bob = await live.join("ann", workspace=mine), await live.join("bob")
        write_files(mine, {".gitignore": ".env", ".env": "s3cret"})
        await ann.submit()
        await ann.call("checkout_attempt", attempt="a0")
        assert names(await bob.text("read_peer_workspace", agent="ann")) == {"solution.py"}
        assert (mine / ".env").read_text() == "s3cret"


async def test_a_file_of_an_attempt_that_its_own_rules_ignore_stays_in_the_next_attempt(tmp_path):
    async with live_run(tmp_path) as live:
        ann = await live.join("ann")
        await ann.submit(files=[{"path": ".gitignore", "content": "*.bin"}, {"path": "weights.bin", "content": "1"}])
        await ann.call("checkout_attempt", attempt="a1")
        assert "weights.bin" in await files_of(ann, await ann.score(2))
