import pytest

from coral_mcp.grading.protected import Protection, restore_protected
from coral_mcp.workspace.snapshots import FILE, LINK, FileEntry

OLD, NEW = FileEntry(FILE, "old", 1), FileEntry(FILE, "new", 1)
SEED = {"main.py": OLD, "tests/test_a.py": OLD}


def test_untouched_paths_bring_no_news():
    files = SEED | {"main.py": NEW}
    assert restore_protected(files, SEED, Protection(("./tests/",))) == (files, "")


def test_a_deleted_file_comes_back_and_a_bare_name_is_protected_at_any_depth():
    files, _ = restore_protected(
        {"main.py": NEW, "deep/conftest.py": NEW}, SEED, Protection(("tests/*.py", "conftest.py"))
    )
    assert files == SEED | {"main.py": NEW}


def test_a_link_in_place_of_a_folder_or_a_folder_in_place_of_a_file_gives_way():
    sent = {"tests": FileEntry(LINK, "elsewhere", 1), "main.py/inner": NEW}
    assert restore_protected(sent, SEED, Protection(("tests/*.py", "main.py")))[0] == SEED


@pytest.mark.parametrize(
    ("editable", "protected", "allowed", "fixed"),
    [
        (["src/"], ["*_test.go"], ["src/a.go", "lib/src/b.go"], ["src/a_test.go", "README.md", "src"]),
        (["./src", "!src/gen/", "src/gen/mine.c"], [], ["src/a.c", "src/gen/mine.c"], ["src/gen/b.c", "lib/src/a.c"]),
        (["*.py", "!tests/"], [], ["a.py", "pkg/b.py"], ["tests/a.py", "a.pyi", "pkg/conftest.py"]),
        (["src/"], [], [], ["src/sitecustomize.py", "src/sitecustomize/__init__.py", "src/usercustomize.pyc"]),
        (["src/"], [], ["src/model.pth"], ["src/pytest.ini", "src/a.dist-info/entry_points.txt"]),
        (["src/", "src/conftest.py"], [], ["src/conftest.py"], ["src/deep/conftest.py"]),
    ],
)
def test_only_what_the_allow_list_selects_is_editable(editable, protected, allowed, fixed):
    assert Protection(tuple(protected), tuple(editable)).covered([*allowed, *fixed]) == set(fixed)


def test_an_editable_file_cannot_take_the_place_of_one_that_is_not():
    seed, sent = {"README": OLD, "docs.py/a.md": OLD}, {"README/a.py": NEW, "docs.py": NEW}
    assert restore_protected(sent, seed, Protection(editable=("README/*.py", "*.py", "!*.md")))[0] == seed
