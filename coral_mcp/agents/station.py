"""An agent's sandbox, with the relay in it and the services behind its listeners."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from anyio import to_thread

from coral_mcp.agents.gateway import Gateway
from coral_mcp.agents.launch import Surroundings
from coral_mcp.agents.preparation import Kit
from coral_mcp.agents.relay import Relay
from coral_mcp.agents.site import Site
from coral_mcp.agents.traffic import Traffic
from coral_mcp.agents.tunnel import Service, pipe_to
from coral_mcp.errors import SandboxError
from coral_mcp.sandbox.needs import sandbox_spec
from coral_mcp.store.store import Store


@dataclass(frozen=True)
class Station:
    relay: Relay
    surroundings: Surroundings
    traffic: Traffic


@asynccontextmanager
async def open_station(site: Site, name: str, kit: Kit) -> AsyncIterator[Station]:
    """Raises `SandboxError` if it does not come up."""
    home, workspace = await to_thread.run_sync(_folders, site.store, name)
    task, traffic = await to_thread.run_sync(site.store.tasks.first), Traffic()
    async with AsyncExitStack() as stack:
        services: dict[str, Service] = {"mcp": partial(pipe_to, site.mcp_address)}
        placeholder = ""
        if kit.credential:
            client = await stack.enter_async_context(await to_thread.run_sync(kit.credential.client))
            gateway = Gateway(kit.credential, client, traffic)
            services["model"], placeholder = gateway.serve, gateway.placeholder
        spec = sandbox_spec(task.spec, "agent", kit.environment)
        spec = replace(spec, writable=(home, workspace), listeners=len(services))
        sandbox = await stack.enter_async_context(site.backend.start(spec))
        relay = await stack.enter_async_context(Relay.over(sandbox, list(services.values())))
        if not relay.lost:
            urls = {service: f"http://127.0.0.1:{port}" for service, port in zip(services, relay.ports, strict=True)}
            addresses = (f"{urls['mcp']}/mcp", urls.get("model", ""), placeholder)
            yield Station(relay, Surroundings(str(home), str(workspace), relay.scratch, *addresses), traffic)
            return
    raise SandboxError(relay.lost)


def _folders(store: Store, name: str) -> tuple[Path, Path]:
    home = store.folder.home(name)
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SandboxError(f"its home {home} cannot be made: {error.strerror}") from None
    return home, store.agents.workspace(store.agents.get(name)).path
