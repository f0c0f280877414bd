"""The authors of notes and skills that came from an earlier run. No agent's name has a colon."""

INHERITED = "inherited:"
OWN_OR_INHERITED = f"(agent = coalesce(?, agent) OR agent GLOB '{INHERITED}*')"
"""SQL that keeps to what one agent has when sharing is off. Given null, it keeps everything."""


def is_inherited(author: str) -> bool:
    return author.startswith(INHERITED)


def inherited(author: str) -> str:
    return author if is_inherited(author) else INHERITED + author
