"""The server's log. Each run writes to its own file, and the host program's logging set-up is left alone."""

import logging
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

log_file: ContextVar[Path | None] = ContextVar("log_file", default=None)
"""Set where a run's work starts. Its tasks and worker threads inherit it."""


class RunLogHandler(logging.Handler):
    """Appends to the current run's log file, or writes to standard error outside a run."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        if (file := log_file.get()) is None:
            logging.StreamHandler().handle(record)
            return
        # A full disk is what the log most often reports, and that must not become a second error.
        with suppress(OSError), file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(f"{self.format(record)}\n")


log = logging.Logger("coral_mcp")  # Not from `getLogger`, so it is outside the process's tree of loggers.
log.addHandler(RunLogHandler())
