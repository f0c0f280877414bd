"""Runs one command for `submission.run`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from typing import IO

from coral_mcp.guest.frames import Header

_LAST_OUTPUT_SECONDS = 0.5
"""How long to go on reading after the exit, in case a child that was left behind holds the pipes open."""


def run(request: Header, stdin: bytes, root: str) -> tuple[Header, bytes]:
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            request["argv"], stdin=pipe, stdout=pipe, stderr=pipe, cwd=root, start_new_session=True
        )
    except OSError as error:
        return {"op": "ran", "exit_code": 127, "stdout": 0}, f"{request['argv'][0]}: {error.strerror}\n".encode()
    output, errors = bytearray(), bytearray()
    timed_out = threading.Event()

    def kill() -> None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)

    def expire() -> None:
        timed_out.set()
        kill()

    def collect(stream: IO[bytes], into: bytearray) -> None:
        with stream:
            while chunk := os.read(stream.fileno(), 1 << 16):
                into += chunk
                if len(output) + len(errors) > request["max_output"]:
                    kill()
                    return

    def feed(stream: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stream:
            stream.write(stdin)

    jobs = [(collect, (process.stdout, output)), (collect, (process.stderr, errors)), (feed, (process.stdin,))]
    threads = [threading.Thread(target=job, args=args, daemon=True) for job, args in jobs]  # type: ignore[arg-type]
    timer = threading.Timer(request["timeout"] or threading.TIMEOUT_MAX, expire)
    for thread in (*threads, timer):
        thread.start()
    code = process.wait()
    timer.cancel()
    for thread in threads[:2]:
        thread.join(_LAST_OUTPUT_SECONDS)
    first = bytes(output)
    reply = {"op": "ran", "exit_code": code if code >= 0 else 128 - code, "stdout": len(first)}
    return {**reply, "timed_out": timed_out.is_set()}, first + errors
