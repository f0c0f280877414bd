"""Connects the code in a sandbox to the packages that were fetched for the task's `dependencies`."""

from __future__ import annotations

import contextlib
import json
import os


def set_import_path(root: str) -> list[str]:
    """Let each Python that starts later import the project from `root`. Returns the folders that it will search."""
    names = filter(None, os.environ.get("CORAL_IMPORT_FOLDERS", "").split(os.pathsep))
    folders = [os.path.normpath(os.path.join(root, name)) for name in names]
    if folders:
        os.environ.update(CORAL_IMPORT_PATH=os.pathsep.join(folders), CORAL_PROJECT=root)
    return folders


def link_node_modules(root: str) -> None:
    """Each `node_modules` is a real folder of links, since tools keep their caches in it."""
    store = os.environ.get("CORAL_NODE_MODULES", "")
    for folder, names, _ in os.walk(store) if store else ():
        if "node_modules" in names:
            names.remove("node_modules")
            target = os.path.normpath(os.path.join(root, os.path.relpath(folder, store), "node_modules"))
            with contextlib.suppress(OSError):  # A file in the way makes the project fail, but not the sandbox.
                _link_entries(os.path.join(folder, "node_modules"), target)
                _prefer_own_code(folder, target)
                with open(os.path.join(target, ".gitignore"), "x") as file:
                    file.write("*\n")


def _prefer_own_code(folder: str, node_modules: str) -> None:
    """A tool may depend on a published version of the project. The project's own tests must not import that."""
    with contextlib.suppress(OSError, KeyError), open(os.path.join(folder, "package.json"), "rb") as manifest:
        link = os.path.join(node_modules, json.load(manifest)["name"])
        os.unlink(link)
        os.symlink(os.path.dirname(node_modules), link)


def _link_entries(source: str, target: str) -> None:
    os.makedirs(target, exist_ok=True)
    for entry in list(os.scandir(source)):
        link = os.path.join(target, entry.name)
        if entry.name.startswith("@") or entry.name == ".bin":
            _link_entries(entry.path, link)
        elif not entry.name.startswith("."):
            if os.path.islink(link):
                os.unlink(link)
            # npm's own links are relative, so a copy of one leads to the project's code here, not to the seed's.
            with contextlib.suppress(FileExistsError):
                os.symlink(os.readlink(entry.path) if entry.is_symlink() else entry.path, link)
