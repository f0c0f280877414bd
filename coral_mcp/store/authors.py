"""The authors of notes and skills that came from an earlier run. No agent's name has a colon."""

INHERITED = "inherited:"
"""Prefix for the author of a note or skill from an earlier run. No agent's name has a colon."""
OWN_OR_INHERITED = f"(agent = coalesce(?, agent) OR agent GLOB '{INHERITED}*')"
"""SQL condition for one agent's rows and the inherited ones. With a null parameter, it is true for all."""


def is_inherited(author: str) -> bool:
    return author.startswith(INHERITED)


def inherited(author: str) -> str:
    return author if is_inherited(author) else INHERITED + author
