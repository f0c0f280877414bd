"""Runs async code for a blocking caller.

The code gets a thread and an event loop of its own, so it does not matter whether the caller's thread has a loop.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import anyio

from coral_mcp.log import log, log_file

Result = TypeVar("Result")


class BackgroundTask(Generic[Result]):
    """Its thread is a daemon: a program that exits without waiting ends the task as a kill would."""

    def __init__(self, work: Callable[[], Awaitable[Result]], log_to: Path | None = None) -> None:
        self.future: Future[Result | None] = Future()
        """Its result is None if the task was cancelled."""
        self._work, self._log_to = work, log_to
        self._cancel_requested: Future[None] = Future()
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._run, name="coral-mcp", daemon=True).start()

    def cancel(self) -> None:
        """Cancel the task, and wait until it has cleaned up."""
        with self._lock:
            if not self._cancel_requested.done():
                self._cancel_requested.set_result(None)
        wait([self.future])

    def _run(self) -> None:
        log_file.set(self._log_to)
        try:
            self.future.set_result(anyio.run(self._main))
        except BaseException as error:  # noqa: BLE001 - Raised again in the caller's thread.
            self.future.set_exception(error)

    async def _main(self) -> Result | None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_log_unhandled)
        with anyio.CancelScope() as scope:

            def cancel_scope(_: object) -> None:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(scope.cancel)

            self._cancel_requested.add_done_callback(cancel_scope)
            return await self._work()
        return None


def _log_unhandled(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    log.error(context["message"], exc_info=context.get("exception"))


def run_blocking(work: Callable[[], Awaitable[Result]], log_to: Path | None = None) -> Result:
    """Return the work's result. On Ctrl-C, cancel it and let it clean up before KeyboardInterrupt is raised."""
    task = BackgroundTask(work, log_to)
    task.start()
    try:
        return cast(Result, task.future.result())
    finally:
        task.cancel()
