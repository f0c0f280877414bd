"""Runs a coroutine until it ends, or until Ctrl-C or a request to terminate cancels it."""

import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from coral_mcp.concurrency import task_group

Result = TypeVar("Result")


def run_until_signalled(work: Callable[[], Awaitable[Result]]) -> Result | None:
    """Returns None if a signal ended it. More signals do not cut its clean-up short."""

    async def main() -> Result | None:
        result = None
        # Under nohup a hang-up is ignored, and must stay so.
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hang_up) as signals:

            async def cancel_on_signal(scope: anyio.CancelScope) -> None:
                await anext(signals)
                scope.cancel()

            async with task_group() as tasks:
                tasks.start_soon(cancel_on_signal, tasks.cancel_scope)
                result = await work()
                tasks.cancel_scope.cancel()
        return result

    return anyio.run(main)
