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
