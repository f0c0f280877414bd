"""A CLI's post-tool hook: fetches the agent's notices, and prints them in the form that the CLI passes to its model.

It runs by path after every tool call, with the name of the CLI's event. So it imports little, and whatever goes wrong,
it says nothing and exits 0: the notices then wait for another way to reach the agent.
"""

import contextlib
import json
import os
import socket
import sys

_SECONDS = 5


def fetch(url: str, token: str) -> str:
    address = url.split("/")[2]
    host, _, port = address.rpartition(":")
    request = f"POST /notices HTTP/1.0\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\nContent-Length: 0\r\n\r\n"
    with socket.create_connection((host, int(port)), _SECONDS) as connection, connection.makefile("rb") as reply:
        connection.sendall(request.encode())
        head, _, body = reply.read().partition(b"\r\n\r\n")
    return body.decode(errors="replace") if head.split()[1] == b"200" else ""


def main() -> None:
    notices = ""
    with contextlib.suppress(OSError, LookupError, ValueError):
        sys.stdin.buffer.read()  # A CLI that cannot write its event takes the hook for broken.
        notices = fetch(os.environ["CORAL_URL"], os.environ["CORAL_TOKEN"])
    output = {"hookSpecificOutput": {"hookEventName": sys.argv[-1], "additionalContext": notices}}
    sys.stdout.write(json.dumps(output if notices else {}))


if __name__ == "__main__":
    main()
