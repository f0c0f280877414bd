"""What the run writes to agents, as Jinja templates in this folder: the brief, the recap and the heartbeats."""

from functools import cache
from pathlib import Path

import jinja2

from coral_mcp.store.settings import Sharing

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    trim_blocks=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
)


def render(prompt: str, /, **values: object) -> str:
    return _TEMPLATES.get_template(f"{prompt}.md").render(values).strip()


@cache
def heartbeat(name: str, sharing: Sharing) -> str:
    """A built-in heartbeat's prompt. Every attempt looks these up several times."""
    return render(name, sharing=sharing)
