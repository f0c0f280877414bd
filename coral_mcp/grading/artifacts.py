"""Streams the files of `grader.keep` from a candidate's sandbox into the run folder, once the grader has its score.

Submitted code can forge every reply. So the host checks each name and size, and writes only plain files of its own.
A problem costs the files and never the score. It goes to the operator's log, since a name could spell a hidden input.
"""

import json
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from coral_mcp import text
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import Refused
from coral_mcp.grading.candidate import Candidate
from coral_mcp.grading.guest import TimeBudget
from coral_mcp.grading.outcome import Outcome, join_lines
from coral_mcp.guest.frames import Header
from coral_mcp.store.store import Store
from coral_mcp.task.spec import GraderSpec, KeepSpec, Limits
from coral_mcp.workspace import paths
from coral_mcp.workspace.ignore import IgnorePatterns
from coral_mcp.workspace.snapshots import sync_to_disk

Pieces = AsyncIterator[tuple[str, bytes]]
"""Paths, each with the next piece of that file."""
SaveArtifacts = Callable[[Pieces], Awaitable[str]]
"""Writes files where the run is, and returns the name of their folder. Raises `NotKept`."""

MAX_FILES = 10_000
_PIECE_BYTES = 1 << 20
_MAX_LISTING_BYTES = 32 << 20
_LISTING = TypeAdapter(dict[str, NonNegativeInt | None])


class NotKept(Exception):
    """The message says why, for the operator."""


async def with_artifacts(outcome: Outcome, candidate: Candidate, grader: GraderSpec, save: SaveArtifacts) -> Outcome:
    if grader.keep is None or outcome.score is None:
        return outcome
    fetch = partial(_fetch, candidate, TimeBudget(grader.own_timeout))
    try:
        sizes, skipped = await in_thread(_select, await fetch({"op": "list"}), grader.keep)
        if skipped:
            note = f"Not kept, since it is no plain file with a valid name: {text.one_line(', '.join(skipped), 500)}"
            outcome = replace(outcome, log=join_lines(outcome.log, note))
        _check(sizes, grader.keep)
        async with aclosing(_pieces(fetch, sizes)) as pieces:
            return replace(outcome, artifacts=await save(pieces))
    except NotKept as error:
        return replace(outcome, log=join_lines(outcome.log, f"No artifacts were kept. {error}"))


async def _fetch(candidate: Candidate, clock: TimeBudget, request: Header) -> bytes:
    try:
        with clock.spending():
            reply = await candidate.request_after_grading(request)
    except TimeoutError:
        raise NotKept("Copying them took longer than grader.own_timeout.") from None
    if reply is None:
        raise NotKept("The candidate's process had ended, or could not read them.")
    return reply


def _select(listing: bytes, keep: KeepSpec) -> tuple[dict[str, int], list[str]]:
    """The sizes of the files to keep, and the paths that match but cannot be kept."""
    if len(listing) > _MAX_LISTING_BYTES:
        raise NotKept("The candidate's folder has too many files to list.")
    try:
        found = _LISTING.validate_python(json.loads(listing), strict=True)
    except (ValidationError, ValueError, RecursionError):
        raise NotKept("The candidate's list of its files is garbled.") from None
    patterns = IgnorePatterns("\n".join(each[1:] if each.startswith("./") else each for each in keep.files))
    wanted = [path for path in found if len(path) <= paths.MAX_PATH and patterns.selects(path)]
    sizes = {path: size for path in wanted if (size := found[path]) is not None and _is_clean(path)}
    return sizes, [path for path in wanted if path not in sizes]


def _is_clean(path: str) -> bool:
    with suppress(Refused):
        return paths.clean_path(path) == path
    return False


def _check(sizes: dict[str, int], keep: KeepSpec) -> None:
    if not sizes:
        raise NotKept(f"The grading left no file that matches grader.keep: {', '.join(keep.files)}")
    if len(sizes) > MAX_FILES:
        raise NotKept(f"More than {MAX_FILES:,} files match grader.keep. Name fewer, or write an archive.")
    if sum(sizes.values()) > keep.size:
        raise NotKept(f"They are larger than {text.size(keep.size)} (grader.keep.size).")


async def _pieces(
    fetch: Callable[[Header], Awaitable[bytes]], sizes: dict[str, int]
) -> AsyncGenerator[tuple[str, bytes]]:
    for path, total in sizes.items():
        for offset in range(0, total or 1, _PIECE_BYTES):
            size = min(total - offset, _PIECE_BYTES)
            piece = await fetch({"op": "piece", "path": path, "offset": offset, "size": size})
            if len(piece) != size:
                raise NotKept(f"'{path}' changed while it was being read.")
            yield path, piece


async def save_artifacts(store: Store, limits: Limits, pieces: Pieces) -> str:
    folder = store.folder.artifacts / secrets.token_hex(8)
    try:
        async for path, piece in pieces:
            await in_thread(_append, store, limits, folder / path, piece)
        await in_thread(lambda: sync_to_disk([*folder.rglob("*"), folder, *folder.parents[:2]]))
    except BaseException as error:
        with anyio.CancelScope(shield=True):
            await in_thread(store.artifacts.discard, [folder.name])
        if isinstance(error, OSError):
            raise NotKept(f"They could not be written: {error.strerror}.") from None
        raise
    return folder.name


def _append(store: Store, limits: Limits, file: Path, piece: bytes) -> None:
    if store.rate_limits.free_disk() < store.rate_limits.disk_reserve(limits):
        raise NotKept("The run's disk is down to its reserve (limits.disk_reserve).")
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as stream:
        stream.write(piece)
