"""Runs async code for a blocking caller.

The code gets a thread and an event loop of its own, so it does not matter whether the caller's thread has a loop.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import anyio

from coral_mcp.log import log, log_file

Result = TypeVar("Result")


class BackgroundTask(Generic[Result]):
    """Its thread is a daemon: a program that exits without waiting ends the task as a kill would."""

    def __init__(self, work: Callable[[], Awaitable[Result]], log_to: Path | None = None) -> None:
        self._work, self._log_to = work, log_to
        self._result: Result | None = None
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._cancel_requested: Future[None] = Future()

    @property
    def is_running(self) -> bool:
        return not self._done.is_set()

    def start(self) -> None:
        threading.Thread(target=self._run, name="coral-mcp", daemon=True).start()

    def wait(self, timeout: float | None = None) -> bool:
        return self._done.wait(timeout)

    def cancel(self) -> None:
        """Cancel the task, and wait until it has cleaned up."""
        self._cancel_requested.cancel()  # This may be repeated, and calls the callback only once.
        self.wait()

    def result(self) -> Result | None:
        """None if the task was cancelled. If it failed, the first call raises its error."""
        error, self._error = self._error, None
        if error:
            raise error
        return self._result

    def _run(self) -> None:
        log_file.set(self._log_to)
        try:
            self._result = anyio.run(self._main)
        except BaseException as error:  # noqa: BLE001 - Raised again in the caller's thread.
            self._error = error
        finally:
            self._done.set()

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
        task.wait()
    finally:
        task.cancel()
    return cast(Result, task.result())
