from pathlib import Path

from coral_mcp.sandbox import etc
from coral_mcp.sandbox.mounts import Mount

SYSTEM = [Path("/etc/passwd"), Path("/usr")]
MOUNTS = [Mount(path, "read_only", path) for path in SYSTEM]


def test_the_copy_holds_only_what_would_have_been_mounted():
    copy, usr = etc.as_one_mount(MOUNTS, SYSTEM)
    assert (copy.path, copy.access, usr) == (Path("/etc"), "read_only", MOUNTS[1])
    assert {each.name: each.read_bytes() for each in copy.source.iterdir()} == {"passwd": SYSTEM[0].read_bytes()}


def test_a_hidden_path_in_etc_keeps_its_own_mounts():
    mounts = [*MOUNTS, Mount(Path("/etc/fonts/grader"), "hidden", Path("/etc/fonts/grader"))]
    assert etc.as_one_mount(mounts, SYSTEM) == mounts
