"""An MCP server on standard streams that passes every message to the run's server, for agents that lack HTTP."""

from __future__ import annotations

import base64
import contextlib
import http.client
import json
import os
import sys
import threading
from typing import Any
from urllib.parse import urlsplit

_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_INTERNAL_ERROR = -32603

Message = dict[str, Any]


class StdioProxy:
    def __init__(self, url: str, token: str) -> None:
        self._url = urlsplit(url)
        # With `confirms`, the server sends a reply's notices again unless a second request follows on its connection.
        self._identity = {"Authorization": f"Bearer {token}", "Coral-Connection": "confirms"}
        self._version = ""
        self._pending: set[str] = set()
        self._print_lock = threading.Lock()

    def serve(self) -> None:
        for line in sys.stdin.buffer:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                message = json.loads(line)
                if message["method"] == "notifications/cancelled":
                    self._pending.discard(repr(message["params"]["requestId"]))
                elif "id" in message:  # The server keeps no session, so other notifications mean nothing to it.
                    self._pending.add(repr(message["id"]))
                    threading.Thread(target=self._forward, args=(message, line), daemon=True).start()

    def _forward(self, request: Message, body: bytes) -> None:
        key = repr(request["id"])
        with contextlib.closing(http.client.HTTPConnection(self._url.netloc)) as connection:
            try:
                connection.request("POST", self._url.path, body, self._headers(request))
                reply = _reply(connection.getresponse())
            except (OSError, http.client.HTTPException, ValueError) as error:
                reply = {"error": {"code": _INTERNAL_ERROR, "message": f"The run's server failed: {error}"}}
            if request["method"] == "initialize":
                self._version = reply.get("result", {}).get("protocolVersion", "")
            if key not in self._pending:
                return
            self._pending.discard(key)
            with self._print_lock:
                print(json.dumps({**reply, "jsonrpc": "2.0", "id": request["id"]}), flush=True)
            if "result" in reply:
                with contextlib.suppress(OSError, http.client.HTTPException):
                    connection.request("HEAD", "/notices", headers=self._identity)
                    connection.getresponse()

    def _headers(self, request: Message) -> dict[str, str]:
        """From revision 2026-07-28, each request names its revision, and HTTP repeats parts of it in headers."""
        params = request.get("params") or {}
        name = str(params.get("name") or params.get("uri") or "")
        if not (name.isascii() and name.isprintable() and name == name.strip()):
            name = f"=?base64?{base64.b64encode(name.encode()).decode()}?="
        headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": (params.get("_meta") or {}).get(_VERSION_KEY, self._version),
            "Mcp-Method": request["method"],
            "Mcp-Name": name,
        }
        return self._identity | {key: value for key, value in headers.items() if value}


def _reply(response: http.client.HTTPResponse) -> Message:
    """The run's server answers in plain JSON, never with a stream."""
    body = response.read()
    with contextlib.suppress(ValueError):
        if "jsonrpc" in (reply := json.loads(body)):
            return dict(reply)
    raise ValueError(f"HTTP {response.status}: {body[:300].decode(errors='replace')}")


def main() -> None:
    StdioProxy(os.environ["CORAL_URL"], os.environ["CORAL_TOKEN"]).serve()
    os._exit(0)  # A thread may hold the lock of standard output, which a normal exit would wait for.
