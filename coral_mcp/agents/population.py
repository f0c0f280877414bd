"""Reads `--agents`: a list of `BRAND[/MODEL][:COUNT]`."""

import re
from dataclasses import dataclass

from coral_mcp import text
from coral_mcp.agents.brands import load_brand
from coral_mcp.errors import CoralError

MAX_AGENTS = 256
_FORM = "Write BRAND[/MODEL][:COUNT], separated by commas, such as claude-code/opus:2,tuner."
_ITEM = re.compile(r"(?P<brand>[^/]*?)(?:/(?P<model>.*?))?(?::0*(?P<count>[1-9][0-9]*))?", re.DOTALL)
_MODEL = re.compile(r"(?!-)[!-~]{1,200}")


@dataclass(frozen=True)
class Member:
    brand: str
    """The brand's name."""
    model: str | None = None
    """None only for a brand that has no default model."""
    persona: str = ""
    options: str = ""
    """As JSON, and stored as it is."""
    name: str | None = None
    """None leaves it to the run."""


def parse_agents(written: str) -> list[Member]:
    """One entry for each agent."""
    members = [member for item in written.split(",") if item.strip() for member in _item(item.strip())]
    if not members:
        raise CoralError(f"--agents names no agent. {_FORM}")
    if len(members) > MAX_AGENTS:
        raise CoralError(f"--agents asks for more than the limit of {MAX_AGENTS} agents. Lower the counts.")
    return members


def _item(item: str) -> list[Member]:
    shown = text.one_line(item, 80)
    match = _ITEM.fullmatch(item[:400])
    if not match or not match["brand"]:
        raise CoralError(f"'{shown}' names no brand. {_FORM}")
    name, model = match["brand"].lower(), match["model"]
    if ":" in name:
        raise CoralError(f"In '{shown}', the count must come last and be a whole number above 0. {_FORM}")
    brand = load_brand(name)
    if model is not None and not brand.takes_prompts:
        raise CoralError(f"'{shown}' names a model, but {name} uses none. Write {name} or {name}:COUNT.")
    if model is not None and not _MODEL.fullmatch(model):
        raise CoralError(f"In '{shown}', what follows '/' is no model name. {_FORM}")
    return [Member(name, model)] * min(int(match["count"] or 1), MAX_AGENTS + 1)
