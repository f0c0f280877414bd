"""Names of Python packages, in `requirements`, `--with` and a `requirements.txt`."""

import re
from collections.abc import Sequence

from coral_mcp import text
from coral_mcp.errors import CoralError

NEVER_INSTALLED = "coral"
"""CORAL's graders depend on a package of this name, but the public one is an unrelated project."""
_REQUIREMENT = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]*)\s*(?:[\[(<>=!~;@].*)?")


def package_name(requirement: str) -> str | None:
    """The normalised name, or None if the text is a path, a URL or an option of pip."""
    match = _REQUIREMENT.fullmatch(requirement.strip())
    if not match or match[1].endswith((".whl", ".zip", ".tar.gz")):
        return None
    return re.sub(r"[-_.]+", "-", match[1]).lower()


def requirement_lines(content: str) -> list[str]:
    """The entries of a `requirements.txt`, without comments and hashes."""
    lines = content.replace("\\\n", " ").splitlines()
    return [entry for line in lines if (entry := re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", line).strip())]


def with_overrides(declared: Sequence[str], overrides: Sequence[str]) -> tuple[str, ...]:
    """Add the packages of `--with`. Each replaces a declared one of the same name, so a broken pin can be overruled."""
    names = {package_name(requirement): requirement for requirement in overrides}
    if None in names:
        raise CoralError(f"--with '{text.one_line(names[None])}' is not a package. Name one, as in --with 'numpy>=2'.")
    wanted = (*(requirement for requirement in declared if package_name(requirement) not in names), *overrides)
    if NEVER_INSTALLED in map(package_name, wanted):
        raise CoralError(
            f"The public package '{NEVER_INSTALLED}' is an unrelated project, and is never installed. "
            "Leave it out: CORAL's graders get their 'coral' imports without it."
        )
    return wanted
