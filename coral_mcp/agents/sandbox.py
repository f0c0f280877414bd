"""Slows an agent that prints without end: its pipe fills, and it waits."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread

from coral_mcp import text
from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage
from coral_mcp.agents.jobs import BackgroundJobs
from coral_mcp.agents.launch import LaunchEnvironment
from coral_mcp.agents.relay import JobSupport, Relay, Service
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import SandboxError
from coral_mcp.gateway.choices import choices_of
from coral_mcp.gateway.client import Gateway, Traffic
from coral_mcp.gateway.credentials import Credential
from coral_mcp.gateway.egress import EgressProxy, allowlist_of
from coral_mcp.gateway.exchange import pipe_to
from coral_mcp.gateway.meter import Meter
from coral_mcp.rates import TokenBucket
from coral_mcp.sandbox.protocol import Resources
from coral_mcp.sandbox.specs import sandbox_spec
from coral_mcp.store.store import Store


class OutputThrottle:
    def __init__(self, store: Store, name: str, per_minute: int) -> None:
        self._store = store
        self._name = name
        self._bucket = TokenBucket(per_minute, 60)
        self._news = f"prints more than {text.size(per_minute)} a minute (agent_limits.output), and is slowed."

    async def __call__(self, size: int) -> None:
        if wait := self._bucket.take(size):
            if news := self._news:
                self._news = ""
                await in_thread(self._store.rate_limits.warn, self._name, news)
            await anyio.sleep(wait)


# An agent's sandbox, with the relay in it and the services behind its listeners.


@dataclass(frozen=True)
class AgentSandbox:
    relay: Relay
    surroundings: LaunchEnvironment
    traffic: Traffic
    resources: Resources
    jobs: BackgroundJobs


@asynccontextmanager
async def open_sandbox(
    site: RunContext, name: str, kit: AgentImage, new_meter: Callable[..., Meter] = Meter
) -> AsyncIterator[AgentSandbox]:
    """Raises `SandboxError` if it does not come up."""
    home, workspace = await to_thread.run_sync(_folders, site, name)
    task, traffic = await to_thread.run_sync(lambda: site.store.tasks.get(site.store.agents.get(name).task)), Traffic()
    reach, credential = await to_thread.run_sync(allowlist_of, site.store), kit.credential
    egress = EgressProxy(reach.plus(credential.hosts if credential else ()), partial(site.store.refusals.add, name))
    async with AsyncExitStack() as stack:
        services: dict[str, Service] = {"mcp": partial(pipe_to, site.mcp_address), "proxy": egress.serve}
        placeholder = ""
        if credential and credential.metered:
            client = await stack.enter_async_context(await to_thread.run_sync(credential.client))
            meter = await to_thread.run_sync(_meter, new_meter, site.store, name, credential, reach.web)
            gateway = Gateway(credential, client, traffic, meter)
            services["model"], placeholder = gateway.serve, gateway.placeholder
        spec = sandbox_spec(task.spec, "agent", kit.environment)
        spec = replace(spec, writable=(home, workspace), listeners=len(services))
        sandbox = await stack.enter_async_context(site.backend.start(spec))
        pace = OutputThrottle(site.store, name, task.spec.agent_limits.output)
        jobs, indexes = (
            BackgroundJobs(site.store, site.inbox(name), name),
            {service: index for index, service in enumerate(services)},
        )
        support = JobSupport(jobs.on_report, indexes["proxy"], indexes.get("model"))
        relay = await stack.enter_async_context(Relay.over(sandbox, list(services.values()), pace, support))
        if not relay.lost:
            urls = {service: f"http://127.0.0.1:{port}" for service, port in zip(services, relay.ports, strict=True)}
            addresses = (f"{urls['mcp']}/mcp", urls.get("model", ""), placeholder, urls["proxy"])
            surroundings = LaunchEnvironment(str(home), str(workspace), relay.scratch, *addresses)
            yield AgentSandbox(relay, surroundings, traffic, spec.resources, jobs)
            return
    raise SandboxError(relay.lost)


def _meter(new_meter: Callable[..., Meter], store: Store, name: str, credential: Credential, web: bool) -> Meter:
    prices = credential.prices(choices_of(store).prices)
    return new_meter(
        store, store.agents.get(name), credential.spec.wire, prices, web=web, extra_keys=credential.spec.extra_keys
    )


def _folders(site: RunContext, name: str) -> tuple[Path, Path]:
    workspace = site.workspace_of(site.store.agents.get(name))
    workspace.make_home()
    return workspace.home, workspace.path
