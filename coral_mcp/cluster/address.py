"""The values of `--grade-on`."""

import re

from coral_mcp import text
from coral_mcp.errors import CoralError

HERE = "here"
AUTO = "auto"
_ADDRESS = re.compile(r"(?:ray://)?(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<host>\w[\w.-]{0,252})):(?P<port>\d{1,5})", re.ASCII)


def parse_address(given: str) -> str:
    """Accept only the address of an existing cluster. Given `local` or nothing, Ray would start one."""
    address = given.strip().lower().removesuffix("/")
    if address in (HERE, AUTO) or endpoint(address):
        return address
    raise CoralError(
        f"'{text.one_line(given, 80)}' is not a valid cluster address. Write ray://HOST:PORT (usually port 10001); "
        f"on a machine of the cluster, {AUTO} or HOST:PORT; or {HERE}, for no cluster."
    )


def endpoint(address: str) -> tuple[str, int] | None:
    found = _ADDRESS.fullmatch(address)
    return (found["six"] or found["host"], int(found["port"])) if found and 0 < int(found["port"]) < 2**16 else None
