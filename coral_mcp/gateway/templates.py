"""Renders the Jinja templates in brand and provider files. A value is never evaluated as a template itself."""

import json
import re
import shlex
from collections.abc import Collection, Mapping

from jinja2 import ChainableUndefined, StrictUndefined, TemplateError, TemplateSyntaxError, meta
from jinja2.sandbox import SandboxedEnvironment

from coral_mcp import text
from coral_mcp.errors import CoralError

_JINJA = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
# `tojson` writes some characters as surrogate pairs, which TOML forbids.
_JINJA.filters.update(toml=lambda value: json.dumps(value, ensure_ascii=False), shell=shlex.quote)
# Gemini CLI separates custom headers with commas, which their values may hold too.
_JINJA.filters.update(header_lines=lambda value: re.sub(r",(?=\s*[\w!#$%&'*+.^`|~-]+\s*:)", "\n", str(value)))
_JINJA.tests.update(on=lambda value: str(value).strip().lower() in ("1", "true", "yes", "on"))
_LENIENT = _JINJA.overlay(undefined=ChainableUndefined)


def check(template: str, known: Collection[str]) -> str:
    try:
        unknown = meta.find_undeclared_variables(_JINJA.parse(template)).difference(known)
    except TemplateSyntaxError as error:
        raise ValueError(f"this is not a valid Jinja template: {error.message}".rstrip(".")) from None
    for name in sorted(unknown):
        raise ValueError(f"there is no value '{name}'. {text.did_you_mean(name, known)}".rstrip("."))
    return template


def render(template: str, values: Mapping[str, object]) -> str:
    return _JINJA.from_string(template).render(values)


def render_leniently(template: str, values: Mapping[str, object]) -> str:
    """For templates over the user's settings, any of which may be missing or of an unexpected type."""
    try:
        return _LENIENT.from_string(template).render(values) if "{" in template else template
    except (TemplateError, TypeError, ValueError, ArithmeticError):
        raise CoralError(f"Your settings do not fit '{text.one_line(template, 200)}'. Correct them.") from None
