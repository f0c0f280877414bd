"""The words of the built-in heartbeats."""

from functools import cache
from pathlib import Path

import jinja2

from coral_mcp.store.settings import Sharing


@cache
def prompt(name: str, sharing: Sharing) -> str:
    source = (Path(__file__).with_name("prompts") / f"{name}.md").read_text(encoding="utf-8")
    return jinja2.Environment().from_string(source).render(sharing=sharing).strip()
