"""What stays out of a folder of the user's, against git itself."""

import os
import random
import subprocess

import pytest

from coral_mcp.workspace.scan import SizeLimits
from coral_mcp.workspace.seed import read_seed
from coral_mcp.workspace.snapshots import blob_id
from tests.support.repositories import commit_all, git
from tests.support.runs import write_files

PARTS = ["a", "b", "B", "*", "**", "*.x", "a*", "[ab]", "[[:digit:]].x", ".env", "seed", "pkg"]
FILES = [f"{folder}{name}" for folder in ("", "a/", "b/", "a/b/", "b/a/") for name in ("a.x", "1.x", "AB.X", ".env")]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    (tmp_path / "gitconfig").touch()
    return tmp_path / "gitconfig"


def taken(folder, hidden=()):
    return set(read_seed(blob_id, folder, SizeLimits(10**8, 10**5), hidden).files)


def rules(dice):
    lines = [
        dice.choice(["", "", "!", "/"])
        + "/".join(dice.choices(PARTS, k=dice.choice([1, 1, 2])))
        + dice.choice(["", "", "/"])
        for _ in range(dice.randint(0, 3))
    ]
    return dice.choice(["\n", "\r\n"]).join(lines).encode()


def test_a_seed_holds_what_git_tracks_or_does_not_ignore(tmp_path, config):
    dice, top, compared = random.Random(7), tmp_path / "repo", 0
    seed = write_files(top / "pkg" / "seed", dict.fromkeys(FILES, ""))
    git(top, "init", "-q")
    git(seed, "add", "a.x", "b/a/1.x")
    places = ["", "pkg/", "pkg/seed/", "pkg/seed/a/", "pkg/seed/b/a/"]
    for _ in range(200):
        write_files(top, {f"{place}.gitignore": rules(dice) for place in places} | {".git/info/exclude": rules(dice)})
        write_files(
            tmp_path, {"xdg/git/ignore": rules(dice), "repo/.git/config": f"[core]\nignoreCase = {dice.random() < 0.3}"}
        )
        if subprocess.run(["git", "check-ignore", "-q", "--no-index", "pkg/seed"], cwd=top).returncode:
            assert taken(seed) == set(git(seed, "ls-files", "--cached", "--others", "--exclude-standard").splitlines())
            compared += 1
    assert compared > 80


@pytest.mark.parametrize("blanket", ["*", "work/", "/work/seed", "work/*", "work/seed/*", "work/**", "seed"])
def test_a_rule_for_the_whole_seed_is_passed_over_and_the_others_apply(tmp_path, config, blanket):
    write_files(tmp_path / "repo", {".gitignore": f".env\n{blanket}\n", "work/seed/.env": "", "work/seed/src/a.py": ""})
    git(tmp_path / "repo", "init", "-q")
    assert taken(tmp_path / "repo/work/seed") == {"src/a.py"}


def test_a_list_of_allowed_names_applies(tmp_path, config):
    write_files(tmp_path / "repo", {".gitignore": "*\n!*/\n!*.py\n", "seed/.env": "", "seed/a.py": ""})
    git(tmp_path / "repo", "init", "-q")
    assert taken(tmp_path / "repo/seed") == {"a.py"}


def test_included_settings_worktrees_submodules_and_nested_repositories_count(tmp_path, config):
    main, library = write_files(tmp_path / "main", {"a.py": ""}), write_files(tmp_path / "library", {"kept.key": ""})
    commit_all(library)
    commit_all(main)
    write_files(tmp_path, {"keys": "*.key", "more": f"[core]\nexcludesFile = {tmp_path}/keys"})
    config.write_text(f'[includeIf "gitdir:{tmp_path}/"]\npath = more')
    git(main, "worktree", "add", "-q", tree := tmp_path / "tree")
    git(tree, "-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "sub")
    git(tree, "init", "-q", "nested")
    excludes = {
        git(tree / name, "rev-parse", "--path-format=absolute", "--git-path", "info/exclude"): name
        for name in (".", "sub", "nested")
    }
    write_files(tmp_path, {file: f"of-{name.strip('.')}" for file, name in excludes.items()})
    write_files(
        tree,
        dict.fromkeys(["of-", "a.key", "of-sub", "sub/of-sub", "sub/b.key", "nested/of-nested", "nested/c.py"], ""),
    )
    assert taken(tree) == {".gitmodules", "a.py", "of-sub", "sub/kept.key", "nested/c.py"}


def test_the_rules_hold_outside_a_repository_and_in_one_that_libgit2_cannot_open(tmp_path, config):
    config.write_text(f"[core]\nexcludesFile = {tmp_path}/ignore")
    write_files(tmp_path, {"ignore": ".env", "seed/.env": "", "seed/local": "", "seed/a.py": ""})
    assert taken(tmp_path / "seed") == {"a.py", "local"}
    git(tmp_path / "seed", "init", "-q", "--object-format=sha256")
    write_files(tmp_path / "seed", {".git/info/exclude": "local"})
    assert taken(tmp_path / "seed") == {"a.py"}


def test_a_pipe_or_a_hidden_file_is_not_read_as_rules(tmp_path, config):
    write_files(tmp_path, {"grader/labels": "cat", "seed/cat": ""})
    git(tmp_path / "seed", "init", "-q")
    git(tmp_path / "seed", "config", "core.excludesFile", tmp_path / "grader/labels")
    (tmp_path / "seed/.git/info/exclude").unlink()
    os.mkfifo(tmp_path / "seed/.git/info/exclude")
    assert taken(tmp_path / "seed", [tmp_path / "grader"]) == {"cat"}


def test_settings_chosen_by_the_remote_or_given_in_the_environment_count(tmp_path, config, monkeypatch):
    seed = write_files(tmp_path / "seed", {"a": "", "b": ""})
    write_files(tmp_path, {"only-a": "a", "only-b": "b", "work": f"[core]\nexcludesFile = {tmp_path}/only-a"})
    config.write_text('[includeIf "hasconfig:remote.*.url:https://example.org/**"]\npath = work')
    git(seed, "init", "-q")
    assert taken(seed) == {"a", "b"}
    git(seed, "remote", "add", "origin", "https://example.org/me/seed")
    assert taken(seed) == {git(seed, "ls-files", "--others", "--exclude-standard")} == {"b"}
    for name, value in {"COUNT": "1", "KEY_0": "core.excludesFile", "VALUE_0": f"{tmp_path}/only-b"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    assert taken(seed) == {git(seed, "ls-files", "--others", "--exclude-standard")} == {"a"}
