"""A brand is data: one file in `agent_configs/` says how to install, start and resume a CLI."""

from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from coral_mcp import locations, text
from coral_mcp.agents import templates
from coral_mcp.errors import CoralError
from coral_mcp.sandbox.protocol import Program
from coral_mcp.task.quantities import Text, Texts
from coral_mcp.task.yaml_file import Settings, YamlFile

LAUNCH_VALUES = ("prompt", "conversation", "model", "home", "workspace", "scratch", "mcp_url", "model_url", "model_key")


def _inside_home(path: str) -> str:
    pure = PurePosixPath(path)
    if pure.is_absolute() or not pure.parts or ".." in pure.parts:
        raise ValueError("write a path relative to the agent's home, without '..'")
    return str(pure)


Template = Annotated[Text, AfterValidator(partial(templates.check, known=LAUNCH_VALUES))]
InstallLine = Annotated[Text, AfterValidator(partial(templates.check, known=("package", "version")))]
HomePath = Annotated[Text, AfterValidator(_inside_home)]
Variable = Annotated[Text, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class CredentialSpec(Settings):
    """Where the host keeps a model's key, and the only requests that the gateway adds it to."""

    wire: Literal["anthropic", "openai", "gemini"] = "openai"
    """The form of requests and replies. `openai` covers both Responses and Chat Completions."""
    key_variable: Variable
    url_variable: Variable
    default_url: Text
    header: Text
    prefix: Text = ""
    """What comes before the key in the header, such as `Bearer `."""
    paths: Texts
    """Below the base URL. A `*` stands for any part of one segment."""


class Phrases(Settings):
    """What a CLI's errors hold, in any case, when they mean each of these."""

    context_full: Texts = ()
    usage_limit: Texts = ()
    bad_key: Texts = ()


class Brand(Settings):
    description: Text
    package: Text | None = None
    """The npm package of the CLI."""
    version: Text | None = None
    command: Text | None = None
    guest: Literal["tuner"] | None = None
    """A built-in program to run in place of a command. It takes no model and no prompts."""
    install: tuple[InstallLine, ...] = ()
    """Shell lines that install the command in an image, as root."""
    skips_permissions: bool = False
    """It acts without asking, so without isolation it needs the operator's consent."""
    arguments: tuple[Template, ...] = ()
    """For every launch, followed by `start` or `resume`. One that comes out empty is left out."""
    start: tuple[Template, ...] = ()
    resume: tuple[Template, ...] = ()
    lost_conversation: Text | None = None
    """What the CLI prints when it cannot find the conversation to resume."""
    phrases: Phrases = Phrases()
    hook: bool = False
    """Its `files` set up a post-tool hook, which fetches notices."""
    default_model: Text | None = None
    interrupt: Literal["SIGTERM", "SIGINT"] = "SIGTERM"
    finished_codes: tuple[int, ...] = ()
    """Exit codes that mean its work is done. After any other exit it is resumed."""
    env: dict[Variable, Template] = Field(default_factory=dict)
    files: dict[HomePath, Template] = Field(default_factory=dict)
    """Written in the agent's home before every launch."""
    instructions: HomePath | None = None
    """The file that gets the brief. Without one, the brief is part of the first prompt."""
    skills: HomePath | None = None
    events: Literal["claude", "plain"] = "plain"
    credential: CredentialSpec | None = None

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if (self.command is None) == (self.guest is None):
            raise ValueError("give either 'command' or 'guest'")
        return self

    @property
    def takes_prompts(self) -> bool:
        return self.guest is None

    @property
    def programs(self) -> tuple[Program, ...]:
        if self.command is None:
            return ()
        values = {"package": self.package, "version": self.version}
        install = tuple(templates.render(line, values) for line in self.install)
        hint = f"npm install --global {self.package}@{self.version or 'latest'}" if self.package else "see its manual"
        return (Program(self.command, install, hint),)


def brand_files() -> dict[str, Path]:
    return {file.stem: file for file in sorted(locations.bundled("agent_configs").glob("*.yaml"))}


def brand_names() -> list[str]:
    return list(brand_files())


def load_brand(name: str) -> Brand:
    files = brand_files()
    if name not in files:
        raise CoralError(f"There is no agent brand '{text.one_line(name, 60)}'. {text.did_you_mean(name, files)}")
    return read_brand(files[name])


@cache
def read_brand(file: Path) -> Brand:
    return YamlFile(file).as_model(Brand)
