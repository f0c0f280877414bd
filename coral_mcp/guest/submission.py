"""The `submission` that a grader is given. Each method is a request to the host."""

from __future__ import annotations

import importlib
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from coral_mcp.guest import values
from coral_mcp.guest.frames import Header, HostConnection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from coral_mcp.grader import Completed

current: RemoteSubmission | None = None
"""Set in a grader's sandbox, where `decoding` needs it to reach the host."""


def api() -> Any:
    """`coral_mcp.grader`, which is slow to import. A grader that only returns a number never loads it."""
    return importlib.import_module("coral_mcp.grader")


def _candidate_error(message: str, withheld: bool) -> Any:
    error = api().CandidateError(message)
    error.withheld = withheld
    return error


class RemoteCode:
    """Implements `coral_mcp.grader.Code`, for the submitted files or the seed's."""

    def __init__(self, host: HostConnection, lock: threading.Lock, *, is_baseline: bool) -> None:
        self._host = host
        self._lock = lock
        self._is_baseline = is_baseline
        self._thread = threading.local()

    @property
    def _secret(self) -> bool:
        return not getattr(self._thread, "public", False)

    def call(self, target: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(target, args, kwargs, timed=False)[0]

    def timed_call(self, target: str, /, *args: Any, **kwargs: Any) -> tuple[Any, float]:
        return self._call(target, args, kwargs, timed=True)

    def _call(self, target: str, args: Sequence[Any], kwargs: Mapping[str, Any], *, timed: bool) -> tuple[Any, float]:
        if not (isinstance(target, str) and all(target.partition(":"))):
            raise api().GraderError(f"call() takes 'module:function', not {target!r}")
        try:
            arguments = values.encode([args, kwargs])
        except TypeError as error:
            raise api().GraderError(f"call({target!r}): {error}") from error
        request = {"op": "call", "target": target, "input": self._secret and bool(args or kwargs), "timed": timed}
        reply, payload = self._request(request, arguments)
        try:
            return values.decode(payload), reply["seconds"]
        except ValueError as error:
            withheld = reply["withheld"]
            cause = withheld or f"{target} sent back something that is not a value."
            if self._is_baseline:
                raise api().GraderError(f"The seed's {cause}") from error
            raise _candidate_error(cause, bool(withheld)) from error

    def run(self, argv: Sequence[str], *, stdin: str | bytes = b"", timeout: float | None = None) -> Completed:
        if isinstance(argv, (str, bytes)) or not argv:
            raise api().GraderError(
                "run() takes a list such as ['python', 'main.py'], or ['sh', '-c', 'a command line']"
            )
        request = {"op": "run", "argv": [str(each) for each in argv], "timeout": timeout, "input": self._secret}
        reply, payload = self._request(request, stdin.encode() if isinstance(stdin, str) else stdin or b"")
        split = reply["stdout"]
        streams = payload[:split], payload[split:]
        completed: Completed = api().Completed(reply["exit_code"], *streams, reply["seconds"], reply["timed_out"])
        return completed

    def checkpoint(self) -> None:
        self._request({"op": "checkpoint"})

    def restart(self) -> None:
        self._request({"op": "restart"})

    def read(self, path: str) -> str:
        from coral_mcp.guest.decoding import Unreadable, to_text  # It imports this module.

        try:
            return to_text(self.read_bytes(path), str(path))
        except Unreadable as error:
            if self._is_baseline:
                raise api().GraderError(f"The seed's {error}") from None
            raise api().Invalid(str(error)) from None

    def read_bytes(self, path: str) -> bytes:
        return self._request({"op": "read", "path": str(path)})[1]

    def _request(self, request: Header, payload: bytes = b"") -> tuple[Header, bytes]:
        with self._lock:
            self._host.send({**request, "baseline": self._is_baseline}, payload)
            reply, payload = self._host.receive()
        if reply["op"] == "failed":
            raise _candidate_error(reply["text"], reply["withheld"])
        if reply["op"] == "invalid":
            raise api().Invalid(reply["text"])
        if reply["op"] == "unanswered":
            raise api().GraderError(reply["text"])
        return reply, payload


class RemoteSubmission(RemoteCode):
    """Implements `coral_mcp.grader.Submission`."""

    def __init__(self, host: HostConnection, request: Header) -> None:
        super().__init__(host, threading.Lock(), is_baseline=False)
        self.baseline = RemoteCode(host, self._lock, is_baseline=True)
        self.options: Mapping[str, Any] = request["options"]
        self.is_seed: bool = request["is_seed"]
        self.timeout: float = request["timeout"]
        self.confirming: bool = request["phase"] == "confirm"
        self.phase: str = "search" if self.confirming else request["phase"]
        self._encodings: dict[bytes, Sequence[str]] = {}

    @contextmanager
    def public(self) -> Iterator[None]:
        was_public, self._thread.public = not self._secret, True
        try:
            yield
        finally:
            self._thread.public = was_public

    def judge(self, prompt: str, *, system: str = "") -> str:
        return self._request({"op": "judge"}, json.dumps([str(system), str(prompt)]).encode())[1].decode()

    def detect_encoding(self, sample: bytes) -> Sequence[str]:
        if sample not in self._encodings:  # A folder of cases has thousands of files with the same sample.
            self._encodings[sample] = self._request({"op": "detect_encoding"}, sample)[0]["encodings"]
        return self._encodings[sample]
