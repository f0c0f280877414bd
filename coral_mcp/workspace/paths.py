"""Which paths and links a snapshot can hold."""

from collections.abc import Collection

from coral_mcp import text
from coral_mcp.errors import Refused

MAX_DEPTH = 48
MAX_PATH = 1000


def is_valid_name(name: str) -> bool:
    return name.isprintable() and name not in ("", ".", "..") and name.lower() != ".git" and len(name.encode()) <= 255


def clean_path(path: str) -> str:
    """Normalise a relative path from an agent, or refuse it."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    shown = text.one_line(path, 100)
    if path.startswith("/") or ".." in parts:
        raise Refused(f"The path '{shown}' leaves its folder. Use a relative path with no '..', such as src/main.py.")
    if len(parts) > MAX_DEPTH or len(path.encode(errors="replace")) > MAX_PATH:
        raise Refused(f"The path '{shown}' is past the limit of {MAX_DEPTH} levels and {MAX_PATH:,} bytes.")
    if not parts or not all(map(is_valid_name, parts)):
        raise Refused(f"'{shown}' is not a valid file name. Use printable names of up to 255 bytes, other than .git.")
    return "/".join(parts)


def stays_inside(link: str, target: str) -> bool:
    """Whether a link cannot lead out of its tree.

    '..' is allowed only at the start, where it climbs real folders. After a name it could climb out of another link.
    """
    parts = [part for part in target.split("/") if part not in ("", ".")]
    climbs = parts.count("..")
    relative = target.isprintable() and not target.startswith("/")
    return relative and parts[:climbs] == [".."] * climbs and climbs <= link.count("/")


def folders_of(path: str) -> list[str]:
    """`a` and `a/b` for `a/b/c`."""
    folders, end = [], path.find("/")
    while end >= 0:
        folders.append(path[:end])
        end = path.find("/", end + 1)
    return folders


def check_no_clash(added: Collection[str], paths: Collection[str]) -> None:
    """Refuse a tree in which one name is both a file and a folder."""
    folders = {folder for path in paths for folder in folders_of(path)}
    for path in added:
        for clash in (path, *folders_of(path)):
            if clash in folders and clash in paths:
                raise Refused(f"'{clash}' would be both a file and a folder. Delete or rename one of them.")
