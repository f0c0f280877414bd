"""Keeps other sites out, and tells the browser to trust nothing but this server's own files.

There is no cookie: a browser would send one to every port of the host, and with another site's requests too.
"""

import ipaddress
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Plotly adds its rules to an empty style element, and this is the hash of nothing.
_EMPTY = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY}; img-src data:; connect-src 'self';"
        " base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "X-Frame-Options": "DENY",
}


class Guard:
    def __init__(self, app: ASGIApp, bound: str) -> None:
        self._app = app
        # Beyond loopback any Host is right, and the token is the guard.
        names = {"127.0.0.1", "localhost", "[::1]", f"[{bound}]" if ":" in bound else bound}
        self._names = names if ipaddress.ip_address(bound).is_loopback else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("Cache-Control", "no-cache")
            await send(message)

        refusal = PlainTextResponse("Open the dashboard by the link that 'coral-mcp dashboard' prints.", 403)
        await (self._app if self._is_own(Headers(scope=scope)) else refusal)(scope, receive, send_guarded)

    def _is_own(self, headers: Headers) -> bool:
        host = headers.get("host", "")
        if self._names is not None and re.sub(r":\d+$", "", host) not in self._names:
            return False
        return headers.get("origin") in (None, f"http://{host}", f"https://{host}")
