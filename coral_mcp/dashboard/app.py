"""The dashboard's ASGI application.

The static files are public and hold no data. Everything under `api/` needs the operator's token, which is sent in a
header. A cookie would be unsafe: a browser sends it to every port of the host, and with other sites' requests too.
"""

import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable, Mapping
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

from coral_mcp import text
from coral_mcp.dashboard import pages
from coral_mcp.dashboard.rendering import plotly_script
from coral_mcp.dashboard.updates import EventStreams
from coral_mcp.errors import CoralError
from coral_mcp.log import log
from coral_mcp.run.run import Run

PATH = "/dashboard"
"""Where the server mounts the dashboard."""
STATIC = Path(__file__).with_name("static")
PAGE_THREADS = 2
MAX_LIST_LENGTH = 300

Endpoint = Callable[[Request], Awaitable[Response]]

# Plotly adds its CSS rules to an empty <style> element, so the policy allows the hash of the empty string.
_EMPTY_HASH = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_HASH}; img-src data:; connect-src 'self';"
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
    """Rejects cross-origin and DNS-rebinding requests, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, bound_address: str) -> None:
        self._app = app
        # On a public address the server may be reached by any name, so only the token protects it.
        names = {"127.0.0.1", "localhost", "[::1]", f"[{bound_address}]" if ":" in bound_address else bound_address}
        self._allowed_hosts = names if ipaddress.ip_address(bound_address).is_loopback else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-cache")
            await send(message)

        refusal = PlainTextResponse("Open the dashboard with the link that 'coral-mcp dashboard' prints.", 403)
        await (self._app if self._is_allowed(Headers(scope=scope)) else refusal)(scope, receive, send_with_headers)

    def _is_allowed(self, headers: Headers) -> bool:
        host = headers.get("host", "")
        if self._allowed_hosts is not None and re.sub(r":\d+$", "", host) not in self._allowed_hosts:
            return False
        return headers.get("origin") in (None, f"http://{host}", f"https://{host}")


class Dashboard:
    """`welcome` is a second application, for the server's root page."""

    def __init__(self, run: Run, token: str, bound_address: str) -> None:
        self._run = run
        self._authorization = f"Bearer {token}".encode()
        # Separate thread limits, so that pages never delay agents, and a slow page never delays the stop button.
        self._page_threads, self._action_thread = anyio.CapacityLimiter(PAGE_THREADS), anyio.CapacityLimiter(1)
        self._streams = EventStreams(run.views, self._render)
        routes = [
            Route("/api/pages/{name}", self._authenticated(self._page)),
            Route("/api/actions/{name}", self._authenticated(self._action), methods=["POST"]),
            Route("/api/changes", self._authenticated(self._changes)),
            Route("/plotly.min.js", _plotly),
            Mount("/", StaticFiles(directory=STATIC, html=True, check_dir=False)),
        ]
        handlers = {CoralError: _bad_request, Exception: _internal_error}
        self._app = SecurityMiddleware(Starlette(routes=routes, exception_handlers=handlers), bound_address)
        self.welcome = SecurityMiddleware(
            request_response(lambda request: FileResponse(STATIC / "welcome.html")), bound_address
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._streams.note_request()
        await self._app(scope, receive, send)

    async def close(self) -> None:
        """Send open pages their final contents, and end the event streams, which would otherwise delay shutdown."""
        await self._streams.finish()

    def _authenticated(self, endpoint: Endpoint) -> Endpoint:
        async def checked(request: Request) -> Response:
            if not hmac.compare_digest(request.headers.get("authorization", "").encode(), self._authorization):
                advice = "The operator's token is missing or wrong. Use the link from 'coral-mcp dashboard'."
                return PlainTextResponse(advice, 401, {"WWW-Authenticate": "Bearer"})
            response = await endpoint(request)
            response.headers["Cache-Control"] = "no-store"
            return response

        return checked

    async def _page(self, request: Request) -> Response:
        return HTMLResponse(await self._render(f"{request.path_params['name']}?{request.query_params}"))

    async def _render(self, address: str) -> str:
        name, _, query = address.partition("?")
        render = partial(pages.render, self._run.views, name, dict(parse_qsl(query, keep_blank_values=True)))
        return await anyio.to_thread.run_sync(render, limiter=self._page_threads, abandon_on_cancel=True)

    async def _action(self, request: Request) -> Response:
        async with request.form(max_files=0) as form:
            fields = {key: str(value) for key, value in form.items()}
        perform = partial(_perform, self._run, request.path_params["name"], fields)
        return PlainTextResponse(await anyio.to_thread.run_sync(perform, limiter=self._action_thread))

    async def _changes(self, request: Request) -> Response:
        events = self._streams.events(request.query_params.get("page", "overview"), request.query_params.get("hidden"))
        return StreamingResponse(events, media_type="text/event-stream")


def _perform(run: Run, action: str, form: Mapping[str, str]) -> str:
    """Carry out a form with one method of `Run`, and return a sentence that says what happened."""
    later = " That takes effect once the run is resumed." if run.views.state() == "stopped" else ""
    match action:
        case "say":
            return run.say(form.get("body", ""), form.get("to", "all"))
        case "pause":
            return f"Paused {run.pause_agents(form.get('agent', ''))[0].name}."
        case "resume":
            return f"Resumed {run.resume_agents(form.get('agent', ''))[0].name}.{later}"
        case "add":
            return f"Added {', '.join(agent.name for agent in run.add_agents(form.get('agents', '')))}.{later}"
        case "void":
            voided = run.void(form.get("attempt", ""), reason=form.get("reason", ""), descendants="descendants" in form)
            ids = text.one_line(", ".join(each.id for each in voided), MAX_LIST_LENGTH) or "nothing new"
            ranked = text.one_line(", ".join(run.views.ranked_descendants(voided)), MAX_LIST_LENGTH)
            return f"Struck out: {ids}." + (f" Built on it, and still ranked: {ranked}." if ranked else "")
        case "unpause":
            return "The run has resumed." if run.unpause() else "The run is not paused."
        case "stop":
            return "The run is stopping." if run.stop(wait=False) else "The run has already stopped."
    raise CoralError(f"There is no action '{text.one_line(action, 40)}'. Reload the page.")


def _plotly(request: Request) -> Response:
    return Response(plotly_script(), headers={"Cache-Control": "max-age=86400"}, media_type="text/javascript")


async def _bad_request(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 400)


async def _internal_error(request: Request, error: Exception) -> Response:
    log.error("The dashboard failed on %r", request.url.path, exc_info=error)
    return PlainTextResponse("The dashboard had an internal error. The run is not affected. See the server's log.", 500)
