"""What an agent is told when its CLI starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from coral_mcp import text
from coral_mcp.agents import templates
from coral_mcp.agents.brands import Brand
from coral_mcp.agents.endings import Cause
from coral_mcp.agents.site import Site
from coral_mcp.store.agents import Agent

MAX_ERRAND = 50_000
"""Bytes. A prompt is one argument of a command, and systems limit those."""


@dataclass(frozen=True)
class Opening:
    prompt: str = ""
    brief: str | None = None
    """Only for a new conversation."""


def open_turn(site: Site, brand: Brand, agent: Agent, cause: Cause) -> Opening:
    """Blocks. The notices in the prompt count as delivered only once `AgentInbox.confirm_prompt` says so."""
    if not brand.takes_prompts:
        return Opening()
    if site.duty.on_call:
        return _errand(site, brand, agent, cause)
    notices = site.inbox(agent.name).take_for_prompt(warm_up=True)
    values = {
        "name": agent.name,
        "cause": cause,
        "warm_up": text.duration(notices.warm_up_left) if notices.warm_up_left else "",
        "notes": notices.notes_enabled,
        "notices": notices.text,
    }
    if agent.conversation and brand.resumes:
        return Opening(_render("resume.md", values).strip())
    brief = _brief(site, agent)
    values |= {"brief": "" if brand.instructions else brief, "recap": "" if notices.first_prompt else site.recap(agent)}
    return Opening(_render("start.md", values).strip(), brief)


def _errand(site: Site, brand: Brand, agent: Agent, cause: Cause) -> Opening:
    errand = site.duty.errand(agent) or "You have no step now."
    if len(errand.encode()) > MAX_ERRAND:
        errand = "A long step waits for you. Call read_step, and reply with answer_step."
    brief = None if agent.conversation and brand.resumes else _brief(site, agent)
    values = {
        "name": agent.name,
        "errand": errand,
        "cause": cause,
        "fresh": brief is not None,
        "brief": "" if brand.instructions else brief,
        "notices": site.inbox(agent.name).take_for_prompt(warm_up=False).text,
    }
    return Opening(_render("errand.md", values).strip(), brief)


def _brief(site: Site, agent: Agent) -> str:
    """In the instruction file, a persona outlasts the CLI's own compaction of the conversation."""
    brief = site.brief(agent)
    return _render("persona.md", {"brief": brief.rstrip(), "persona": agent.persona}) if agent.persona else brief


def _render(name: str, values: Mapping[str, object]) -> str:
    return templates.render((Path(__file__).with_name("prompts") / name).read_text(encoding="utf-8"), values)
