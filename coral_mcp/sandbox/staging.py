"""The copy of the package that sandboxes see: the guests and the grader API, and no evaluator."""

import compileall
import shutil
import sys
import tempfile
from pathlib import Path
from py_compile import PycInvalidationMode

from coral_mcp import locations
from coral_mcp.sandbox import cache


def sources() -> dict[str, bytes]:
    """Each file by its path in the copy."""
    package = locations.PACKAGE
    files = [package / "grader.py", *sorted((package / "guest").rglob("*.py"))]
    contents = {f"coral_mcp/{file.relative_to(package)}": file.read_bytes() for file in files}
    return {"coral_mcp/__init__.py": b"", **contents}  # The real one holds the host's API.


def stage() -> Path:
    """Return the folder to put on a guest's `sys.path`."""
    files = sources()
    staged = cache.folder("guests") / cache.digest(sys.implementation.cache_tag, files)
    if not staged.is_dir():
        with cache.writing():
            _write(files, staged)
    return staged


def _write(files: dict[str, bytes], staged: Path) -> None:
    draft = Path(tempfile.mkdtemp(dir=staged.parent))
    try:
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        compileall.compile_dir(draft, ddir=staged, quiet=2, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)
        draft.rename(staged)
    except OSError:
        shutil.rmtree(draft)
        if not staged.is_dir():  # Otherwise another process got there first.
            raise
