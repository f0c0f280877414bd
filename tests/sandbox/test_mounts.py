import sys

from coral_mcp.sandbox.mounts import base_mounts, hidden_paths, plan_mounts
from coral_mcp.sandbox.protocol import Environment, SandboxSpec
from tests.support.sandboxes import RESOURCES


def spec(**fields):
    return SandboxSpec(Environment("", ""), "probes:nothing", RESOURCES, **fields)


def test_another_installed_copy_of_the_package_is_covered(tmp_path, monkeypatch):
    copy = tmp_path / "lib/python3.12/site-packages/coral_mcp"
    copy.mkdir(parents=True)
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    hidden = hidden_paths([])
    mounts = plan_mounts(spec(), hidden, base_mounts([tmp_path / "lib"], hidden))
    assert [(mount.path, mount.access) for mount in mounts] == [(tmp_path / "lib", "read_only"), (copy, "hidden")]


def test_a_hidden_folder_is_covered_where_a_link_shows_it(tmp_path):
    (tmp_path / "real/run").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    mounts = plan_mounts(spec(read_only=(tmp_path / "link",)), hidden_paths([tmp_path / "real/run"]))
    assert mounts[-1].path == tmp_path / "link/run"
