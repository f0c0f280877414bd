"""What a population file can change about one agent's CLI."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field

from coral_mcp.agents.brands import LAUNCH_VALUES, Brand, ChosenBrand
from coral_mcp.errors import CoralError
from coral_mcp.gateway import templates
from coral_mcp.gateway.providers import Variable
from coral_mcp.guest import hook
from coral_mcp.guest.relay import Launch
from coral_mcp.store.agents import Agent
from coral_mcp.task.quantities import Text, Texts
from coral_mcp.task.yaml_file import FileModel


class AgentOptions(FileModel):
    """All of it is plain text, not templates. The run stores it, so it is no place for a secret."""

    arguments: Texts = ()
    """After the brand's own, and before those that start or resume."""
    env: dict[Variable, Text] = Field(default_factory=dict)
    values: dict[Variable, Text] = Field(default_factory=dict)
    """In place of the brand's `values`."""

    def stored(self) -> str:
        """Equal options give equal text, by which a resumed run knows its agents."""
        ordered = AgentOptions(
            arguments=self.arguments, env=dict(sorted(self.env.items())), values=dict(sorted(self.values.items()))
        )
        return "" if self == AgentOptions() else ordered.model_dump_json(exclude_defaults=True)

    @classmethod
    def from_stored(cls, stored: str) -> "AgentOptions":
        return cls.model_validate_json(stored or "{}")


# The variables that the run sets for every CLI, and what happens when a brand or population file sets them too.


_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_RESERVED = {
    "HOME": "the agent's own home, which holds its settings and conversations",
    "PWD": "the agent's workspace",
    "CORAL_URL": "the address of the MCP server",
    "CORAL_TOKEN": "the agent's token",
}


def reserved_variables(home: str, workspace: str, mcp_url: str, token: str) -> dict[str, str]:
    # Some CLIs, such as OpenCode, take their working folder from PWD instead of asking the system.
    return {"HOME": home, "PWD": workspace, "CORAL_URL": mcp_url, "CORAL_TOKEN": token}


def with_proxy(env: Mapping[str, str], egress_url: str) -> dict[str, str]:
    """Point the CLI at the egress proxy, unless `env` names another. Loopback always bypasses the proxy."""
    given = {name.lower(): value for name, value in env.items() if name.lower() in (*_PROXIES, "no_proxy")}
    chosen = (dict.fromkeys(("http_proxy", "https_proxy"), egress_url) if egress_url else {}) | given
    # Programs disagree on which letter case wins, so both get the same value.
    merged = chosen | {name.upper(): value for name, value in chosen.items()} | dict(env)
    if chosen:
        for name in ("no_proxy", "NO_PROXY"):
            hosts = filter(None, map(str.strip, merged.get(name, "").split(",")))
            merged[name] = "*" if merged.get(name) == "*" else ",".join(dict.fromkeys((*hosts, *_LOOPBACK)))
    return merged


def check_brand_variables(env: Mapping[str, str], values: Mapping[str, str], source: str) -> None:
    """Like `check_variables`, for templates. One may repeat the run's own value, as `HOME: "{{ home }}"` does."""
    samples = {name: f"http://localhost/{name}" for name in LAUNCH_VALUES}
    ours = reserved_variables(samples["home"], samples["workspace"], samples["mcp_url"], token="")
    for name, template in env.items():
        if name in _RESERVED or name.lower() in _PROXIES:
            value = templates.render(template, {**samples, "values": values})
            if value and value != ours.get(name):
                check_variables({name: value}, source)


def check_variables(env: Mapping[str, str], source: str) -> None:
    """Refuse a variable that could not take effect. `source` is where the user wrote it."""
    for name, value in env.items():
        if name in _RESERVED:
            raise CoralError(f"{source} sets {name}, which is always {_RESERVED[name]}. Remove it.")
        if name.lower() in _PROXIES and value and not _is_loopback(value):
            raise CoralError(
                f"{source} sets {name} to a proxy that the agent cannot reach, since its sandbox has no network. "
                "Remove it, and export HTTPS_PROXY or HTTP_PROXY where you start coral-mcp: "
                "model requests and allowed hosts then go through that proxy."
            )


def _is_loopback(proxy: str) -> bool:
    try:
        return urlsplit(proxy if "//" in proxy else f"//{proxy}").hostname in _LOOPBACK
    except ValueError:
        return False


# The one launcher: from a brand and an agent to the command, variables and files of one start of its CLI.


_HOOK = ".coral/hook.py"


@dataclass(frozen=True)
class LaunchEnvironment:
    """Paths and addresses as the CLI sees them."""

    home: str
    workspace: str
    scratch: str
    mcp_url: str
    model_url: str = ""
    model_key: str = ""
    proxy_url: str = ""
    """The egress proxy."""


def plan_launch(brand: Brand, agent: Agent, where: LaunchEnvironment, prompt: str, brief: str | None) -> Launch:
    chosen = brand if isinstance(brand, ChosenBrand) else ChosenBrand.model_construct(**dict(brand))
    options = AgentOptions.from_stored(agent.options)
    fill = partial(templates.render, values=_values(chosen, agent, where, options) | {"prompt": prompt})
    ending = brand.resume if brief is None else brand.start
    arguments = (*filter(None, map(fill, brand.arguments)), *options.arguments, *filter(None, map(fill, ending)))
    files = {path: fill(content) for path, content in brand.files.items()}
    # A brief holds figures that change. Rewriting it for a resume would void the provider's cache of the conversation.
    if brand.instructions and brief is not None:
        files[brand.instructions] = brief
    if brand.hook:
        files[_HOOK] = Path(hook.__file__).read_text(encoding="utf-8")
    env = {name: value for name, template in brand.env.items() if (value := fill(template))}
    env = with_proxy(chosen.passed_env | env | options.env, where.proxy_url)
    launch = Launch(
        argv=[brand.command or "", *arguments],
        guest=brand.guest,
        cwd=where.workspace,
        env=env | reserved_variables(where.home, where.workspace, where.mcp_url, agent.token),
        folders=[f"{where.home}/{brand.skills}"] if brand.skills else [],
        files={f"{where.home}/{path}": content for path, content in files.items()},
        links={},
    )
    return _with_login(launch, chosen, where)


def _values(brand: ChosenBrand, agent: Agent, where: LaunchEnvironment, options: AgentOptions) -> dict[str, object]:
    return asdict(where) | {
        "conversation": agent.conversation or "",
        "model": agent.model or brand.default_model or "",
        "web": brand.web,
        "subscription": brand.subscription,
        "hook": shlex.join(["python3", "-IS", f"{where.home}/{_HOOK}"]),
        "provider": defaultdict(str, brand.provider),
        "values": brand.values | options.values,
    }


def _with_login(launch: Launch, brand: ChosenBrand, where: LaunchEnvironment) -> Launch:
    """People pass run folders around. So the CLI holds its login in a second home, in scratch space, with links to
    all that has to last. A link the other way would not do: a CLI replaces its login file when it renews it."""
    if brand.login is None or (inside := brand.inside) is None:
        return launch
    second = f"{where.scratch}/coral-login"
    lasting = filter(None, (*brand.files, brand.instructions, brand.skills, *inside.kept))
    launch["env"][inside.home_variable] = second
    launch["folders"] += [f"{where.home}/{folder}" for folder in inside.kept]
    launch["files"][f"{second}/{inside.path}"] = brand.login
    launch["links"] = {f"{second}/{path}": f"{where.home}/{path}" for path in lasting}
    return launch
