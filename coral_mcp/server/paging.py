"""Keeps results small enough for every client to show whole."""

from coral_mcp.errors import Refused

PAGE = 6000
"""Characters. With notices, a result stays under the 10,000 that fit every client."""


def offset(cursor: str) -> int:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 12):
        raise Refused("That is no cursor. Pass the one that the last page gave, or leave it out to start again.")
    return int(cursor or 0)


def page(content: str, cursor: str, room: int = PAGE) -> tuple[str, str]:
    """A page that ends with a whole line if it can, and the cursor of the next page, if any."""
    start = offset(cursor)
    if start and start >= len(content):
        raise Refused("The cursor is past the end. Leave it out to start again.")
    end = start + room
    if end >= len(content):
        return content[start:], ""
    end = content.rfind("\n", start + room // 2, end) + 1 or end
    return content[start:end], str(end)


def more(cursor: str) -> str:
    return f'\n[There is more: call again with cursor="{cursor}".]' if cursor else ""


def paged(content: str, cursor: str, room: int = PAGE) -> str:
    shown, following = page(content, cursor, room)
    return shown + more(following)
