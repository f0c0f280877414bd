"""What a node's coral-mcp must share with the server's."""

import functools

from coral_mcp import __version__, locations
from coral_mcp.sandbox.cache import digest

_RUN_ON_NODES = ("cluster", "grading", "guest", "sandbox", "store", "task")


@functools.cache
def version() -> str:
    """With a digest of the code that grades, since two checkouts can differ under one number."""
    files = [file for name in _RUN_ON_NODES for file in sorted((locations.PACKAGE / name).rglob("*.py"))]
    files += [locations.PACKAGE / "grader.py", locations.PACKAGE / "charsets.py"]
    return f"{__version__}+{digest(*(file.read_bytes() for file in files))[:8]}"
