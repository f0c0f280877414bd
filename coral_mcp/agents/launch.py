"""The one launcher: from a brand and an agent to the command, variables and files of one start of its CLI."""

from dataclasses import asdict, dataclass

from coral_mcp.agents import templates
from coral_mcp.agents.brands import Brand
from coral_mcp.guest.relay import Launch
from coral_mcp.store.agents import Agent


@dataclass(frozen=True)
class Surroundings:
    """Paths and addresses as the CLI sees them."""

    home: str
    workspace: str
    scratch: str
    mcp_url: str
    model_url: str = ""
    model_key: str = ""
    proxy_url: str = ""
    """The egress proxy."""


def plan_launch(brand: Brand, agent: Agent, where: Surroundings, prompt: str, brief: str | None) -> Launch:
    values = asdict(where) | {"prompt": prompt, "conversation": agent.conversation or "", "model": agent.model or ""}
    arguments = (*brand.arguments, *(brand.resume if brief is None else brand.start))
    files = {path: templates.render(content, values) for path, content in brand.files.items()}
    # A brief holds figures that change. Rewriting it for a resume would void the provider's cache of the conversation.
    if brand.instructions and brief is not None:
        files[brand.instructions] = brief
    env = {name: templates.render(value, values) for name, value in brand.env.items()}
    env |= _proxy_variables(where.proxy_url)
    return Launch(
        argv=[brand.command or "", *filter(None, (templates.render(each, values) for each in arguments))],
        guest=brand.guest,
        cwd=where.workspace,
        env=env | {"HOME": where.home, "CORAL_URL": where.mcp_url, "CORAL_TOKEN": agent.token},
        folders=[f"{where.home}/{brand.skills}"] if brand.skills else [],
        files={f"{where.home}/{path}": content for path, content in files.items()},
    )


def _proxy_variables(url: str) -> dict[str, str]:
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost,::1"}
    return variables | {name.upper(): value for name, value in variables.items()} if url else {}
