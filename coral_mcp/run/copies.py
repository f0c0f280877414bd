"""Keeps a copy of a run folder from disturbing the run that it was copied from."""

import os
import secrets
from pathlib import Path

from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store


def separate_from_original(store: Store) -> None:
    """Give a run that is at a new path its own id, and a copy its own port. Call it before using either.

    A back end removes every sandbox that has its run's id. A copy also has the original's tokens, so on the same port
    it would take over the original's clients. A run that was only moved keeps its port, for its own clients.
    """
    here = str(store.folder.path)
    with store.transaction():
        if (before := store.settings.path) == here:
            return
        store.settings.id = secrets.token_hex(8)
        store.settings.path = here
        original = RunFolder(Path(before or here)).database
        if os.path.isfile(original) and not original.samefile(store.folder.database):
            store.settings.port = 0
            store.settings.url = None
