"""`load_task`, the entry point for everything that a run can be started on."""

import os
from collections.abc import Sequence

from coral_mcp.errors import CoralError
from coral_mcp.task.readers import read_task
from coral_mcp.task.streams.load import Stream, load_stream
from coral_mcp.task.task import Task


def load_task(
    reference: str | os.PathLike[str], requirements: Sequence[str] = (), include: Sequence[str] = ()
) -> Task | Stream:
    """Load a task, or a stream of problems, from a folder, a file or the name of a bundled one.

    `requirements` (the flag `--with`) and `include` add to the lists of those names in `task.yaml`.
    Raises `CoralError`, with the file and line, if anything is missing or invalid.
    """
    stream = load_stream(os.fspath(reference), requirements)
    if stream is None:
        return read_task(reference, requirements, include)
    if include:
        raise CoralError(f"{stream.name} is a stream. Instead of --include, add 'include' to the task that needs it.")
    return stream
