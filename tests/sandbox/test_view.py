import sys

from coral_mcp.sandbox import mounts as view
from coral_mcp.sandbox.protocol import Environment, SandboxSpec
from tests.support.sandboxes import RESOURCES


def test_another_installed_copy_of_the_package_is_covered(tmp_path, monkeypatch):
    copy = tmp_path / "lib/python3.12/site-packages/coral_mcp"
    copy.mkdir(parents=True)
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    mounts = view.plan_mounts(
        SandboxSpec(Environment("", ""), "idle", RESOURCES), view.hidden_paths([]), [tmp_path / "lib"]
    )
    assert [(mount.path, mount.access) for mount in mounts] == [(tmp_path / "lib", "read_only"), (copy, "hidden")]


def test_a_hidden_folder_is_covered_where_a_link_shows_it(tmp_path):
    (tmp_path / "real/run").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    spec = SandboxSpec(Environment("", ""), "idle", RESOURCES, read_only=(tmp_path / "link",))
    assert view.plan_mounts(spec, view.hidden_paths([tmp_path / "real/run"]))[-1].path == tmp_path / "link/run"
