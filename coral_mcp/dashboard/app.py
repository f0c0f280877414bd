"""Keeps other sites out, and tells the browser to trust nothing but this server's own files.

There is no cookie: a browser would send one to every port of the host, and with another site's requests too.
"""

import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from urllib.parse import parse_qsl

import anyio
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route, request_response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coral_mcp.dashboard import actions, pages
from coral_mcp.dashboard.rendering import plotly_script
from coral_mcp.dashboard.updates import EventStreams
from coral_mcp.errors import CoralError, Refused
from coral_mcp.log import log
from coral_mcp.run.run import Run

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


class SecurityMiddleware:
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


# The dashboard's routes. The static files hold nothing of the run, and all else takes the operator's token.


PATH = "/dashboard"
"""Where the server mounts the dashboard."""
STATIC = Path(__file__).with_name("static")
THREADS = 2
_KEEP = {"Cache-Control": "max-age=86400"}

Endpoint = Callable[[Request], Awaitable[Response]]


class Dashboard:
    def __init__(self, run: Run, token: str, bound: str) -> None:
        self._run = run
        self._authorization = f"Bearer {token}".encode()
        # Its own threads, so that no page delays an agent, and no slow page delays the stop button.
        self._reading, self._steering = anyio.CapacityLimiter(THREADS), anyio.CapacityLimiter(1)
        self._updates = EventStreams(run.views, self._html)
        routes = [
            Route("/api/pages/{name}", self._private(self._page)),
            Route("/api/actions/{name}", self._private(self._action), methods=["POST"]),
            Route("/api/changes", self._private(self._changes)),
            Route("/plotly.min.js", _plotly),
            Mount("/", StaticFiles(directory=STATIC, html=True, check_dir=False)),
        ]
        handlers = {CoralError: _refusal, Refused: _refusal, Exception: _fault}
        self._app = SecurityMiddleware(Starlette(routes=routes, exception_handlers=handlers), bound)
        self.welcome = SecurityMiddleware(
            request_response(lambda request: FileResponse(STATIC / "welcome.html")), bound
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._updates.note_request()
        await self._app(scope, receive, send)

    async def close(self) -> None:
        """Send open pages their final contents, and end the event streams, which the server would wait for."""
        await self._updates.finish()

    def _private(self, endpoint: Endpoint) -> Endpoint:
        async def checked(request: Request) -> Response:
            if not hmac.compare_digest(request.headers.get("authorization", "").encode(), self._authorization):
                advice = "This needs the operator's link, whole and with its token. 'coral-mcp dashboard' prints it."
                return PlainTextResponse(advice, 401, {"WWW-Authenticate": "Bearer"})
            response = await endpoint(request)
            response.headers["Cache-Control"] = "no-store"
            return response

        return checked

    async def _page(self, request: Request) -> Response:
        return HTMLResponse(await self._html(f"{request.path_params['name']}?{request.query_params}"))

    async def _html(self, address: str) -> str:
        name, _, query = address.partition("?")
        render = partial(pages.render, self._run.views, name, dict(parse_qsl(query, keep_blank_values=True)))
        return await anyio.to_thread.run_sync(render, limiter=self._reading, abandon_on_cancel=True)

    async def _action(self, request: Request) -> Response:
        async with request.form(max_files=0) as form:
            fields = {key: str(value) for key, value in form.items()}
        perform = partial(actions.perform, self._run, request.path_params["name"], fields)
        return PlainTextResponse(await anyio.to_thread.run_sync(perform, limiter=self._steering))

    async def _changes(self, request: Request) -> Response:
        events = self._updates.events(request.query_params.get("page", "overview"), request.query_params.get("hidden"))
        return StreamingResponse(events, media_type="text/event-stream")


def _plotly(request: Request) -> Response:
    return Response(plotly_script(), headers=_KEEP, media_type="text/javascript")


async def _refusal(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 400)


async def _fault(request: Request, error: Exception) -> Response:
    log.error("The dashboard failed on %r", request.url.path, exc_info=error)
    return PlainTextResponse(
        "The dashboard failed here, which does not affect the run. The server's log says why.", 500
    )
