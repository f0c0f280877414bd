"""Credentials that expire: a subscription login that its CLI renews, and tokens from a command or a cloud."""

import base64
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import anyio
import httpx2
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from coral_mcp import text
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.gateway.cli_settings.host import host_path
from coral_mcp.gateway.providers import Key, LoginSpec, Renewal
from coral_mcp.sandbox import cache

HEADER_VALUE = re.compile(r"[!-~]+")
_MAX_BYTES = 1 << 20
_LOGIN_RENEW_AHEAD = 300
_RENEW_SECONDS = 60
_COMMAND_SECONDS = 120
_RENEW_AHEAD = 120
_REFRESH_INTERVAL = 300
"""Minimum seconds between two runs of the `refresh` command, which may open a browser."""
_CLOUD_SECONDS = 900
"""Maximum seconds to cache a cloud's credentials, since another program may replace them."""
_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSWORD|KEY")
_CLOUDS = {
    "aws": ("AWS credentials", "botocore", "Check them with 'aws sts get-caller-identity', or run 'aws sso login'."),
    "google": ("Google Cloud credentials", "google-auth", "Run 'gcloud auth application-default login'."),
    "azure": ("Microsoft Entra ID credentials", "azure-identity", "Run 'az login'."),
}


@dataclass(frozen=True)
class Login:
    spec: LoginSpec
    file: Path

    @classmethod
    def find(cls, spec: LoginSpec) -> "Login | None":
        """None unless the file holds a token. The same file may hold only an API key."""
        if spec.file is None:
            return None
        login = cls(spec, host_path(spec.file))
        return login if login.token() else None

    def content(self) -> object:
        """The parsed file, or None. Blocks."""
        try:
            if not self.file.is_file():
                return None
            with self.file.open("rb") as stream:
                return json.loads(stream.read(_MAX_BYTES))
        except (OSError, ValueError, RecursionError):
            return None

    def token(self) -> str:
        return _header_value(self.content(), self.spec.token)

    async def headers(self) -> dict[str, str]:
        """Reread the file each time, since the user's own CLI may have renewed the login."""
        content = await in_thread(self.content)
        if self._seconds_left(content) < _LOGIN_RENEW_AHEAD:
            async with cache.locked(f"login-{cache.digest(str(self.file))}"):  # Other runs may share it.
                content = await self._renewed()
        more = {name.lower(): _header_value(content, place) for name, place in self.spec.headers.items()}
        bearer = {"authorization": f"Bearer {_header_value(content, self.spec.token)}"}
        return bearer | {name: value for name, value in more.items() if value}

    async def _renewed(self) -> object:
        content = await in_thread(self.content)
        expiring = _header_value(content, self.spec.token) and self._seconds_left(content) < _LOGIN_RENEW_AHEAD
        if expiring and self.spec.renew:
            await _renew(self.spec.renew)
            content = await in_thread(self.content)
        if self._seconds_left(content) <= 0:
            raise CoralError(f"The {self.spec.description} in {self.file} is gone or has run out. {self.spec.how}.")
        return content

    def _seconds_left(self, content: object) -> float:
        if not (token := _header_value(content, self.spec.token)):
            return 0
        try:
            return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"]) - time.time()
        except (LookupError, ValueError, TypeError):  # Not a JWT, so its expiry is unknown.
            return float("inf")


def _header_value(content: object, place: str) -> str:
    for key in place.split("."):
        content = content.get(key) if isinstance(content, dict) else None
    return content if isinstance(content, str) and HEADER_VALUE.fullmatch(content) else ""


async def _renew(renewal: Renewal) -> None:
    """The caller rereads the file for the result. Shielded, since an interrupted renewal can lose the login."""
    failures = (OSError, anyio.BrokenResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound)
    with anyio.move_on_after(_RENEW_SECONDS, shield=True), suppress(*failures):
        async with await anyio.open_process(renewal.command, stderr=subprocess.DEVNULL, cwd=Path.home()) as process:
            await _send_renewal_requests(process, renewal)


async def _send_renewal_requests(process: Process, renewal: Renewal) -> None:
    assert process.stdin
    assert process.stdout
    replies = BufferedByteReceiveStream(process.stdout)
    for request in renewal.requests:
        await process.stdin.send(json.dumps(request).encode() + b"\n")
        while "id" in request and not _is_response_to(await replies.receive_until(b"\n", _MAX_BYTES), request["id"]):
            pass
    await process.stdin.aclose()
    async for _ in replies:
        pass


def _is_response_to(line: bytes, number: object) -> bool:
    try:
        message = json.loads(line)
    except ValueError:
        return False
    return isinstance(message, dict) and message.get("id") == number and "method" not in message


class SigningError(CoralError):
    """No token could be obtained. This may be temporary: a token server can be down, and a user can log in again."""


class Signer:
    """Gets a token from a command, and caches it until it expires or is refused. Shared by a brand's agents."""

    def __init__(self, source: str, command: Sequence[str], env: Mapping[str, str], seconds: float, key: Key) -> None:
        self.source = source
        self._refresh = key.refresh
        self._also_in = key.also_in.lower()
        self.secrets: set[str] = set()
        self._command = command
        self._env = env
        self._seconds = seconds
        self._token: dict[str, Any] = {}
        self._valid_until = 0.0
        self._lock = anyio.Lock()
        self._refused = False
        self._refreshed = 0.0

    async def headers(self, name: str, prefix: str, url: httpx2.URL, body: bytes) -> dict[str, str]:
        found = await self._current()
        project = {"x-goog-user-project": found["quota_project"]} if found.get("quota_project") else {}
        return {name: prefix + found["token"], **project} | ({self._also_in: found["token"]} if self._also_in else {})

    def is_refusal(self, reply: httpx2.Response) -> bool:
        return reply.status_code in (401, 403)

    def invalidate(self) -> None:
        self._valid_until, self._refused = 0, True

    async def _current(self) -> dict[str, Any]:
        async with self._lock:
            if time.time() >= self._valid_until:  # The wall clock, which goes on while the machine sleeps.
                self._token = await self._fetch()
                self.secrets.update(self._token.get(key, "") for key in ("token", "access_key", "secret_key"))
                expires = self._token.get("expires") or float("inf")
                self._valid_until = min(time.time() + self._seconds, expires - _RENEW_AHEAD)
            return self._token

    async def _fetch(self) -> dict[str, Any]:
        refused, self._refused = self._refused, False
        if self._refresh and time.time() - self._refreshed > _REFRESH_INTERVAL:
            with suppress(SigningError):
                if not refused:
                    return self._parse(await self._output(self._command))
            self._refreshed = time.time()
            with suppress(SigningError):  # The next command shows whether it worked.
                await self._output(shell(self._refresh))
        return self._parse(await self._output(self._command))

    def _parse(self, output: str) -> dict[str, Any]:
        if not HEADER_VALUE.fullmatch(output):
            raise SigningError(f"Cannot use {self.source}: it must print a key and nothing else.")
        return {"token": output}

    async def _output(self, command: Sequence[str]) -> str:
        """Its standard error is dropped, since a script can print secrets there."""
        try:
            process = await anyio.open_process(
                command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=self._env, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise SigningError(f"Cannot use {self.source}: {error}.") from None
        assert process.stdout
        async with process:
            try:
                with anyio.fail_after(_COMMAND_SECONDS):
                    output = b"".join([data async for data in process.stdout])
                    code = await process.wait()
            except BaseException as error:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                if isinstance(error, TimeoutError):
                    raise SigningError(f"Cannot use {self.source}: no answer in {_COMMAND_SECONDS} seconds.") from None
                raise
        if code:
            raise SigningError(f"Cannot use {self.source}: it exited with code {code}. Run it in a shell to see why.")
        return output.decode(errors="replace").strip()


class _CloudSigner(Signer):
    def __init__(self, key: Key, source: str, argument: str, env: Mapping[str, str]) -> None:
        assert key.signer
        program = [sys.executable, "-P", str(Path(__file__).with_name("cloud_tokens.py")), key.signer, argument]
        super().__init__(source, shell(key.command) if key.command else program, env, _CLOUD_SECONDS, key)
        self._advice = _CLOUDS[key.signer][2]

    def is_refusal(self, reply: httpx2.Response) -> bool:
        """A 403 means that the account lacks the model. Claude Code gets several as it tries which models there are."""
        return reply.status_code == 401

    def _parse(self, output: str) -> dict[str, Any]:
        try:
            found = dict(json.loads(output))
            if not found.keys() & {"error", "token"}:
                found = _parse_aws_export(found.get("Credentials", found))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SigningError(f"Cannot use {self.source}: it must print the credentials as JSON.") from None
        if problem := found.get("error"):
            for name, value in self._env.items():
                problem = problem.replace(value, "[key]") if _SECRET_NAME.search(name) and len(value) >= 8 else problem
            raise SigningError(f"Cannot use {self.source}: {text.one_line(problem, 600).rstrip('.')}. {self._advice}")
        return found


def _parse_aws_export(keys: dict[str, Any]) -> dict[str, Any]:
    """Parse the output of `aws sts assume-role` or `aws configure export-credentials`."""
    expires = keys.get("Expiration") and datetime.fromisoformat(keys["Expiration"]).timestamp()
    found = {"access_key": str(keys["AccessKeyId"]), "secret_key": str(keys["SecretAccessKey"])}
    return found | {"token": str(keys.get("SessionToken") or ""), "expires": expires}


def shell(command: str) -> list[str]:
    return ["/bin/sh", "-c", command]


class _AwsSigner(_CloudSigner):
    def __init__(self, key: Key, source: str, values: Mapping[str, str], env: Mapping[str, str]) -> None:
        super().__init__(key, source, values.get("profile", ""), env)
        self._scope = values.get("service") or "bedrock", values.get("region", "")

    async def headers(self, name: str, prefix: str, url: httpx2.URL, body: bytes) -> dict[str, str]:
        return await in_thread(self._sign, await self._current(), url, body)

    def is_refusal(self, reply: httpx2.Response) -> bool:
        """AWS answers 403 to expired keys too, and names the cause in a header."""
        denied = reply.headers.get("x-amzn-errortype", "").startswith("AccessDenied")
        return reply.status_code == 401 or (reply.status_code == 403 and not denied)

    def _sign(self, found: dict[str, Any], url: httpx2.URL, body: bytes) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        request = AWSRequest("POST", str(url), data=body)
        keys = Credentials(found["access_key"], found["secret_key"], found["token"] or None)
        SigV4Auth(keys, *self._scope).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


def signer_for(key: Key, values: Mapping[str, str], env: Mapping[str, str]) -> Signer:
    """Blocks, and uses no network. Raises `CoralError` if the cloud's extra is not installed."""
    if (cloud := key.signer) is None:
        seconds = float(key.seconds) if re.fullmatch(r"\d+(\.\d+)?", key.seconds) else 300
        return Signer(key.source or "the key command", shell(key.command), env, seconds, key)
    what, package, _ = _CLOUDS[cloud]
    try:
        importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise CoralError(f"{what} need {package}. Install it with: pip install 'coral-mcp[{cloud}]'") from None
    if cloud != "aws":
        return _CloudSigner(key, f"your {what}", values.get("scope", ""), env)
    profile = values.get("profile")
    source = f"the {what} of the profile {profile}" if profile else f"your {what}"
    return _AwsSigner(key, key.source if key.command and key.source else source, values, env)
