"""What one grading reserves, and which nodes have that much."""

import importlib.util
import math
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

from coral_mcp import text
from coral_mcp.cluster import address as addresses
from coral_mcp.cluster.node import version
from coral_mcp.cluster.wire import ConnectionLost, Header, Wire, wire_on
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.task.spec import Limits

Reservation = Mapping[str, float]
"""Amounts, by Ray's names for resources."""


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    resources: Reservation

    def room(self, bundle: Reservation) -> int:
        """How many such gradings it holds when it is otherwise idle."""
        return min(math.floor(self.resources.get(name, 0) / amount + 1e-9) for name, amount in bundle.items())


def reservation_for(limits: Limits) -> Reservation:
    cpus = limits.cpus or 1
    bundle = {"CPU": math.ceil(cpus) if cpus > 1 else cpus, "memory": limits.memory}  # Ray splits only a single CPU.
    return bundle | ({"GPU": limits.gpus} if limits.gpus else {})


def describe_reservation(bundle: Reservation) -> str:
    cpus, gpus = bundle.get("CPU", 0), int(bundle.get("GPU", 0))
    parts = [f"{cpus:g} CPU{'' if cpus == 1 else 's'}", f"{text.size(int(bundle.get('memory', 0)))} of memory"]
    return ", ".join(parts + ([text.plural(gpus, "GPU")] if gpus else []))


def why_no_node(bundle: Reservation, nodes: Sequence[Node], refusals: Mapping[str, str]) -> str | None:
    """None if some node that has not refused is large enough."""
    large = [node for node in nodes if node.room(bundle)]
    if any(node.id not in refusals for node in large):
        return None
    if large:
        reasons = {refusals[node.id]: node.name for node in large}
        return "\n".join(["No node can grade this task.", *(f"Node {name}: {why}" for why, name in reasons.items())])
    kinds = "; ".join(sorted({describe_reservation(node.resources) for node in nodes}))
    return (
        f"No node is large enough for one grading, which reserves {describe_reservation(bundle)}. The nodes have: {kinds}. "
        "Add a larger node, or lower the task's limits.cpus, limits.memory or limits.gpus."
    )


# The server's hold on a cluster: a driver process, which is started again whenever it has ended.


_KNOCK_SECONDS = 10
_JOIN_SECONDS = 120
_BY_CHANCE = "Starting Ray client server failed"
"""The head forks for each client, and gRPC does not always survive that."""
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working folder, with any run and grader in it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Otherwise Ray keeps a killed server's sandboxes going for this long.
    "RAY_CLIENT_RECONNECT_GRACE_PERIOD": "0",
}


class ClusterUnreachable(CoralError):
    """Waiting may be the remedy."""


class ClusterClient:
    def __init__(self, address: str, log: Path) -> None:
        if not all(map(importlib.util.find_spec, ("ray", "grpc"))):
            raise CoralError("Grading on a cluster needs Ray. Install coral-mcp[ray], or use --grade-on here.")
        self.address = addresses.parse_address(address)
        self._log = log
        self._driver: _Driver | None = None
        self._joining = anyio.Lock()

    @asynccontextmanager
    async def ask(self, request: Header) -> AsyncIterator[Wire]:
        """A connection to the driver. Raises `ClusterUnreachable`, or at any time `ConnectionLost`."""
        driver = await self._joined()
        async with driver.connect(request) as wire:
            yield wire

    async def nodes(self) -> list[Node]:
        try:
            async with self.ask({"op": "nodes"}) as wire:
                return [Node(**each) for each in (await wire.receive())[0]["nodes"]]
        except ConnectionLost:
            await self.close()
            raise self._unreachable("the connection broke") from None

    async def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            with anyio.CancelScope(shield=True):
                await in_thread(driver.end)

    async def _joined(self) -> "_Driver":
        async with self._joining:
            if self._driver is None or self._driver.has_ended():
                await self.close()
                await self._knock()
                self._driver = await self._join()
            return self._driver

    async def _knock(self) -> None:
        """Ray takes minutes to give up on an address where nothing listens."""
        if endpoint := addresses.endpoint(self.address):
            try:
                with anyio.fail_after(_KNOCK_SECONDS):
                    await (await anyio.connect_tcp(*endpoint)).aclose()
            except (OSError, UnicodeError):
                raise self._unreachable("nothing answers there") from None

    async def _join(self, tries: int = 3) -> "_Driver":
        driver, error = await in_thread(_Driver, self.address, self._log), "it did not answer in time"
        try:
            with anyio.move_on_after(_JOIN_SECONDS):
                async with driver.connect({"op": "join"}) as wire:
                    error = (await wire.receive())[0].get("error", "")
        except ConnectionLost:
            error = f"Ray's client ended, and {self._log} may say why"
        finally:
            if error:
                driver.end()
        if _BY_CHANCE in error and tries > 1:
            return await self._join(tries - 1)
        if error:
            raise self._unreachable(text.one_line(error, 600).rstrip("."))
        return driver

    def _unreachable(self, why: str) -> ClusterUnreachable:
        return ClusterUnreachable(f"The Ray cluster at {self.address} cannot be reached: {why}.")


class _Driver:
    def __init__(self, address: str, log: Path) -> None:
        env = os.environ | _SETTINGS
        if not addresses.endpoint(env.get("RAY_ADDRESS", "")):  # `auto` follows it, and `local` would start a cluster.
            env.pop("RAY_ADDRESS", None)
        command = [sys.executable, "-P", "-Wignore", "-m", "coral_mcp.cluster.driver", address, version()]
        self._control, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=output, stderr=output, env=env, start_new_session=True
            )
        self._control.setblocking(False)

    @asynccontextmanager
    async def connect(self, request: Header) -> AsyncIterator[Wire]:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                try:
                    socket.send_fds(self._control, [b"."], [theirs.fileno()])
                except OSError:
                    raise ConnectionLost from None
            async with wire_on(ours) as wire:
                await wire.send(request)
                yield wire

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()
