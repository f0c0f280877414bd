import sys

from coral_mcp.sandbox import view
from coral_mcp.sandbox.protocol import Environment, Spec
from tests.support.sandboxes import RESOURCES


def test_another_installed_copy_of_the_package_is_covered(tmp_path, monkeypatch):
    copy = tmp_path / "lib/python3.12/site-packages/coral_mcp"
    copy.mkdir(parents=True)
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    mounts = view.mounts(Spec(Environment("", ""), "idle", RESOURCES), view.secrets([]), [tmp_path / "lib"])
    assert [(mount.path, mount.access) for mount in mounts] == [(tmp_path / "lib", "read_only"), (copy, "hidden")]


def test_a_hidden_folder_is_covered_where_a_link_shows_it(tmp_path):
    (tmp_path / "real/run").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    spec = Spec(Environment("", ""), "idle", RESOURCES, read_only=(tmp_path / "link",))
    assert view.mounts(spec, view.secrets([tmp_path / "real/run"]))[-1].path == tmp_path / "link/run"
