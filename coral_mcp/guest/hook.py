"""A CLI's post-tool hook: fetches the agent's notices, and prints them in the form that the CLI passes to its model.

A copy of this file runs after every tool call, with the name of the CLI's event as its argument, so it imports nothing
from the package. On any error it prints `{}` and exits 0, and the notices reach the agent by another route.
"""

import contextlib
import json
import os
import socket
import sys

_TIMEOUT = 5


def deliver(url: str, token: str) -> bool:
    """Print the notices, if there are any. The server sends them again unless a second request confirms this."""
    address = url.split("/")[2]
    host, _, port = address.rpartition(":")
    headers = f"Host: {address}\r\nAuthorization: Bearer {token}\r\nCoral-Connection: confirms\r\nContent-Length: 0"
    request = f" /notices HTTP/1.1\r\n{headers}\r\n\r\n".encode()
    with (
        socket.create_connection((host, int(port)), _TIMEOUT) as connection,
        connection.makefile("rb") as reply,
    ):
        connection.sendall(b"POST" + request)
        status, length = reply.readline().split()[1], -1
        while line := reply.readline().strip():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        body = reply.read(length)
        if status != b"200" or not body or len(body) < length:
            return False
        output = {"hookEventName": sys.argv[-1], "additionalContext": body.decode(errors="replace")}
        _print(json.dumps({"hookSpecificOutput": output}))
        with contextlib.suppress(OSError):
            connection.sendall(b"HEAD" + request)
            reply.readline()
    return True


def _print(output: str) -> None:
    """Write at once, so that a closed pipe shows here and not as the interpreter exits."""
    with open(sys.stdout.fileno(), "w", encoding="ascii", closefd=False) as stream:
        stream.write(output)


def main() -> None:
    delivered = False
    with contextlib.suppress(OSError, LookupError, ValueError):
        sys.stdin.buffer.read()  # A CLI that cannot write its event treats the hook as broken.
        delivered = deliver(os.environ["CORAL_URL"], os.environ["CORAL_TOKEN"])
    if not delivered:
        with contextlib.suppress(OSError):
            _print("{}")


if __name__ == "__main__":
    main()
