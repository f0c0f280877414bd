"""Reads `--agents`: a list of `BRAND[/MODEL][:COUNT]`, where a brand may be a file, or a population file."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from coral_mcp import text
from coral_mcp.agents.brands import brand_file, keep_brand, read_brand
from coral_mcp.agents.launch import AgentOptions, check_brand_variables, check_variables
from coral_mcp.errors import CoralError, Refused
from coral_mcp.gateway.cli_settings.host import ModelChoice
from coral_mcp.gateway.discovery import default_model
from coral_mcp.gateway.providers import NAME
from coral_mcp.store.agents import Agent, check_name
from coral_mcp.store.folder import RunFolder
from coral_mcp.task.quantities import Count, Text
from coral_mcp.task.yaml_file import FileModel, YamlFile

MAX_AGENTS = 256
_FORM = "Write BRAND[/MODEL][:COUNT], separated by commas, such as claude-code/opus:2,tuner."
_ITEM = re.compile(
    r"(?P<brand>.*?\.(?i:ya?ml)|[^/]*?)(?:/(?P<model>.*?))?(?::0*(?P<count>[1-9][0-9]{0,400}))?", re.DOTALL
)
_MODEL = re.compile(r"(?!-)[!-~]{1,200}")
_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class AgentSpec:
    brand: str
    """The brand's name."""
    model: str | None = None
    """None only for a brand that has no default model."""
    persona: str = ""
    options: str = ""
    """`AgentOptions`, as stored."""
    name: str | None = None
    """None leaves it to the run."""
    file: Path | None = field(default=None, compare=False)
    """The brand's, if it was named by its path."""

    @classmethod
    def of(cls, agent: Agent) -> "AgentSpec":
        return cls(agent.brand, agent.model, agent.persona, agent.options)

    @property
    def model_choice(self) -> ModelChoice:
        return ModelChoice(self.brand, self.model or "", tuple(AgentOptions.from_stored(self.options).arguments))


class _Line(FileModel):
    brand: Text
    model: Text | None = None
    count: Annotated[Count, Field(le=MAX_AGENTS)] = 1
    name: Text | None = None
    persona: Annotated[Text, Field(max_length=20_000)] = ""
    options: AgentOptions = AgentOptions()


class _Population(FileModel):
    agents: tuple[_Line, ...]


def parse_agents(written: str, run: RunFolder | None = None) -> list[AgentSpec]:
    """One entry for each agent. With a run, its own copies of brands are known too."""
    items = [written] if _is_file(written) else written.split(",")
    members = [member for item in items if item.strip() for member in _item(item.strip(), run)]
    if not members:
        raise CoralError(f"--agents names no agent. {_FORM}")
    if len(members) > MAX_AGENTS:
        raise CoralError(f"--agents asks for more than the limit of {MAX_AGENTS} agents. Lower the counts.")
    _check_distinct(members)
    return members


def file_of(member: AgentSpec, run: RunFolder | None) -> Path:
    return member.file or brand_file(member.brand, run)


def keep_brands(run: RunFolder, members: Sequence[AgentSpec]) -> None:
    """Blocks. From then on the run knows these members' brands by name."""
    for name, file in {member.brand: file_of(member, run) for member in members}.items():
        keep_brand(run, name, file)


def _check_distinct(members: Sequence[AgentSpec]) -> None:
    names = [member.name.lower() for member in members if member.name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise CoralError(f"Two agents are named '{twice}'. Give each a name of its own.")
    files: dict[str, Path | None] = {}
    for member in members:
        if files.setdefault(member.brand, member.file) != member.file:
            raise CoralError(f"Two different brands are named '{member.brand}'. Rename the file of one.")


def _item(item: str, run: RunFolder | None) -> list[AgentSpec]:
    shown = text.one_line(item, 80)
    match = _ITEM.fullmatch(item[:400] if "/" not in item else item[:4000])
    if not match or not match["brand"]:
        raise CoralError(f"'{shown}' names no brand. {_FORM}")
    # A folder on the way to a file can end in .yaml too, and what follows it is then no model.
    brand, model = (item, None) if _is_file(item) else (match["brand"], match["model"])
    if _is_yaml(brand):
        file = YamlFile(_path(brand, Path()))
        if isinstance(file.data, dict) and "agents" in file.data:
            if brand != item:
                raise CoralError(f"In '{shown}', a population file takes no model or count. Write them in the file.")
            return _population(file, run)
    elif ":" in brand:
        raise CoralError(f"In '{shown}', the count must come last and be a whole number above 0. {_FORM}")
    return [_member(brand, model, Path(), run)] * min(int(match["count"] or 1), MAX_AGENTS + 1)


def _is_yaml(written: str) -> bool:
    return written.lower().endswith(_SUFFIXES)


def _is_file(written: str) -> bool:
    return _is_yaml(written) and os.path.isfile(written)


def _path(written: str, folder: Path) -> Path:
    if "\0" in written:
        raise CoralError(f"'{text.one_line(written, 80)}' is no path.")
    return Path(os.path.abspath(folder / os.path.expanduser(written)))


def _member(
    written: str, model: str | None, folder: Path, run: RunFolder | None, arguments: tuple[str, ...] = ()
) -> AgentSpec:
    file = _path(written, folder) if _is_yaml(written) else None
    name = (file.stem if file else written).lower()
    source = file or brand_file(name, run)
    brand = read_brand(source)
    check_brand_variables(brand.env, brand.values, str(source))
    if not NAME.fullmatch(name):
        raise CoralError(f"{file} gives the brand its name. Rename it with up to 40 letters, digits, '-' and '_'.")
    if model is not None and not brand.takes_prompts:
        raise CoralError(f"A model is named, but {name} uses none. Write {name} or {name}:COUNT.")
    if model is None:
        model = default_model(name, brand, arguments, run)
    if model is not None and not _MODEL.fullmatch(model):
        raise CoralError(f"For {name}, '{text.one_line(model, 80)}' is no model name. {_FORM}")
    return AgentSpec(name, model, file=file)


def _population(file: YamlFile, run: RunFolder | None) -> list[AgentSpec]:
    members: list[AgentSpec] = []
    for index, line in enumerate(file.as_model(_Population).agents):
        try:
            members += [_described(line, file.path.parent, run)] * line.count
        except (CoralError, Refused) as error:
            raise file.error(("agents", index), str(error)) from None
    return members


def _described(line: _Line, folder: Path, run: RunFolder | None) -> AgentSpec:
    member = _member(line.brand, line.model, folder, run, tuple(line.options.arguments))
    brand = read_brand(file_of(member, run))
    if line.name is not None:
        check_name(line.name)
        if line.count > 1:
            raise CoralError("A name is for one agent. Leave out the name or the count.")
    if not brand.takes_prompts and (line.persona or line.options.arguments):
        raise CoralError(f"{member.brand} takes no persona and no arguments. Leave them out.")
    for value in sorted(line.options.values.keys() - brand.values.keys()):
        raise CoralError(f"{member.brand} has no value '{value}'. {text.did_you_mean(value, brand.values)}")
    check_variables(line.options.env, "options.env")
    return replace(member, persona=line.persona.strip(), options=line.options.stored(), name=line.name)
