"""MCP clients that submit, write notes and publish skills, and repeat each call until it is acknowledged."""

import itertools
import json
import random
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CallToolResult

from benchmarks.faults.ledger import Ledger, Receipt

RETRY_PAUSE = 0.2
WAIT = 1
"""Seconds for a grade. A client that waited for long would be slow to meet a full disk."""


@dataclass
class SharedState:
    """What the clients share."""

    url: str
    ledger: Ledger
    levels: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    refusals: list[str] = field(default_factory=list)
    storage_errors: int = 0


class Worker:
    def __init__(self, shared: SharedState, name: str, token: str, workspace: Path, seed: str) -> None:
        self._shared, self._ledger = shared, shared.ledger
        self._name, self._token, self._workspace = name, token, workspace
        self._random = random.Random(seed)
        self._last_heard: list[str] = []

    async def work(self) -> None:
        """Never returns."""
        headers = {"Authorization": f"Bearer {self._token}"}
        async with httpx2.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=120) as http:
            transport = streamable_http_client(self._shared.url, http_client=http, keep_open_on_network_error=True)
            async with Client(transport) as self._client:  # One for the whole run, as a user's would be.
                for turn in itertools.count(1):
                    await self.submit()
                    await (self.write_note if turn % 2 else self.publish_skill)(f"{self._name}-{turn}")

    async def submit(self) -> None:
        level = next(self._shared.levels)
        title = f"Level {level}"
        content = json.dumps({"level": str(level), "width": 0.5, "height": 1.5}, indent=2)
        arguments: dict[str, Any] = {"title": title, "wait_seconds": self._random.choice((0, WAIT))}
        if self._random.random() < 0.5:
            arguments |= {"parent": "a0", "files": [{"path": "settings.json", "content": content}]}
        else:
            await self._write(content)
        attempt = (await self._call("submit_attempt", **arguments)).structured_content
        number = int(attempt["id"][1:])
        self._ledger.attempts.append(Receipt(self._name, title, content, number))
        while attempt["status"] == "pending":
            attempt = (await self._call("read_attempt", attempt=attempt["id"], wait_seconds=WAIT)).structured_content
        self._ledger.grades.append((number, attempt["score"]))

    async def write_note(self, title: str) -> None:
        body = self._text()
        said = _text_of(await self._call("write_note", title=title, body=body))
        self._ledger.notes.append(Receipt(self._name, title, body, _number(r"note n(\d+)", said)))

    async def publish_skill(self, name: str) -> None:
        content = self._text()
        files = [{"path": "data.txt", "content": content}]
        said = _text_of(await self._call("publish_skill", name=name, description=name, instructions=name, files=files))
        self._ledger.skills.append(Receipt(self._name, name, content, _number(r"version (\d+)", said)))

    def _text(self) -> str:
        """Often several blocks long, so that a full disk can cut it short."""
        return self._random.randbytes(self._random.randint(10, 4000)).hex()

    async def _write(self, content: str) -> None:
        while True:
            try:
                await anyio.Path(self._workspace, "settings.json").write_text(content)
                return
            except OSError:
                await anyio.sleep(RETRY_PAUSE)

    async def _call(self, tool: str, **arguments: Any) -> CallToolResult:
        while True:
            began = time.time()
            try:
                result = await self._client.call_tool(tool, arguments)
            except (MCPError, httpx2.HTTPError):
                self._ledger.may_repeat += self._last_heard
                self._last_heard = []
            else:
                if not result.is_error:
                    self._last_heard = [self._name] * _text_of(result).count("[heartbeat: reflect]")
                    self._ledger.reflections += self._last_heard
                    self._ledger.last_calls[self._name] = began
                    return result
                self._shared.refusals.append(_text_of(result))
                self._shared.storage_errors += (result.meta or {}).get("code") == "storage_error"
            await anyio.sleep(RETRY_PAUSE)


def _text_of(result: CallToolResult) -> str:
    return "\n".join(block.text for block in result.content if block.type == "text")


def _number(pattern: str, said: str) -> int:
    return int(re.findall(pattern, said)[0])
