"""Data with an `at` appears in a workspace as a link to its own path, which every sandbox has read-only.

So it is never copied, and works alike under every back end. No snapshot holds the link, or anything in its way.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from coral_mcp.task.task import overlap
from coral_mcp.workspace.scan import Scan

DataLinks = Mapping[str, str]
"""Maps a path in the workspace to the absolute path of the data that appears there."""


def in_place_of_data(paths: Iterable[str], links: DataLinks) -> list[str]:
    """The files that are at a link's path, below it, or in the place of one of its folders."""
    return [path for path in paths if any(overlap(path, at) for at in links)] if links else []


def leads_to_data(path: Path, data: str) -> bool:
    return os.path.realpath(path) == data


def data_paths(root: Path, links: DataLinks) -> list[Path]:
    """What a scan of `root` must not read: the data, and the links to it."""
    return [*map(Path, links.values()), *(root / at for at, data in links.items() if leads_to_data(root / at, data))]


def without_data(scan: Scan, links: DataLinks, also: Iterable[str] = ()) -> Scan:
    """Leave out what is in the place of data, and say so. `also` names such paths that the scan skipped."""
    dropped = dict.fromkeys([*in_place_of_data(scan.files, links), *also])
    if not dropped:
        return scan
    files = {path: entry for path, entry in scan.files.items() if path not in dropped}
    notes = (f"{path} (gradings have the task's data in its place)" for path in dropped)
    return replace(scan, files=files, left_out=(*scan.left_out, *notes))
