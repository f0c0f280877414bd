"""Everything that can be checked or built before an agent starts, and so before anything is spent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anyio import to_thread

from coral_mcp.agents.brands import Brand, load_brand
from coral_mcp.agents.choices import Choices
from coral_mcp.agents.credentials import Credential, find_credential
from coral_mcp.agents.population import Member
from coral_mcp.errors import CoralError
from coral_mcp.sandbox.protocol import Backend, Environment, Progress, Recipe
from coral_mcp.task.spec import TaskSpec


@dataclass(frozen=True)
class Kit:
    """What the agents of one brand are launched with."""

    brand: Brand
    environment: Environment
    credential: Credential | None


@dataclass(frozen=True)
class Prepared:
    kits: Mapping[str, Kit]
    banner: list[str]
    """Lines for the start of a run. They name each credential, and hold none."""


async def prepare(
    backend: Backend, spec: TaskSpec, members: Sequence[Member], progress: Progress, choices: Choices
) -> Prepared:
    brands = {member.brand: await to_thread.run_sync(load_brand, member.brand) for member in members}
    credentials = {name: await _credential(name, brand) for name, brand in brands.items()}
    banner = [_credential_line(name, credential) for name, credential in credentials.items()]
    banner += _check_isolation(backend, brands, choices.allow_unsandboxed)
    kits = {
        name: Kit(brand, await backend.prepare(Recipe(spec.requirements, brand.programs), progress), credentials[name])
        for name, brand in brands.items()
    }
    return Prepared(kits, banner)


async def prepare_kit(backend: Backend, spec: TaskSpec, brand_name: str, choices: Choices, progress: Progress) -> Kit:
    """For an agent that is added while the run goes on."""
    return (await prepare(backend, spec, [Member(brand_name)], progress, choices)).kits[brand_name]


async def _credential(name: str, brand: Brand) -> Credential | None:
    if brand.credential is None:
        return None
    credential = find_credential(name, brand.credential)
    client = await to_thread.run_sync(credential.client)  # Bad proxy or CA settings show now, not at the first request.
    await client.aclose()
    return credential


def _credential_line(name: str, credential: Credential | None) -> str:
    if credential is None:
        return f"{name} uses no credential."
    variable = credential.spec.key_variable
    return f"{name} is billed to the API key in {variable}, at {credential.origin}. The key is passed to no sandbox."


def _check_isolation(backend: Backend, brands: Mapping[str, Brand], allowed: bool) -> list[str]:
    gap = next((gap for gap in backend.gaps if gap.promise == "files"), None)
    names = ", ".join(name for name, brand in brands.items() if brand.skips_permissions)
    if gap is None or not names:
        return []
    if not allowed:
        raise CoralError(
            f"{names} runs commands without asking, and the {backend.name} sandbox cannot keep it from your files "
            f"here: {gap.text.rstrip('.')}. Start Docker or install bubblewrap, or accept the risk with "
            "--allow-unsandboxed."
        )
    return [f"{names} runs commands without asking and can reach your files, as --allow-unsandboxed permits."]
