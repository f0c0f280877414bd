"""Runs the project's own command, and takes the number that it prints on trust."""

import json
import math
import re

from coral_mcp.grader import Invalid, Score
from coral_mcp.guest.kit import commands

# Digits in a name, as in `f1` or `top-5`, are no number. NaN is one, or an earlier number would pass for the score.
NUMBER = re.compile(
    r"(?<![\w.])(?<![^\W\d]-)[-+]?"
    r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:e[-+]?\d+)?|\.\d+(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)\b)",
    re.IGNORECASE,
)


def grade(submission):
    options = submission.options
    commands.build(submission)
    ran = commands.run_openly(submission, options["command"], "The command")
    streams = [commands.uncoloured(ran.stdout), commands.uncoloured(ran.stderr)]
    key, pattern = options["key"], options["pattern"]
    value = first_found(under_key(text, key) if key else matching(text, pattern) for text in streams)
    if value is None:
        wanted = f"line of JSON with a number under '{key}'" if key else "number"
        wanted += f" that matches {pattern}" if pattern else ""
        raise Invalid(f"The command printed no {wanted}.\n{commands.printed(ran)}")
    if not math.isfinite(value):
        raise Invalid(f"The command reported {value}, which is no score.\n{commands.printed(ran)}")
    found = {name: first_found(matching(text, each) for text in streams) for name, each in options["metrics"].items()}
    metrics = {name: number for name, number in found.items() if number is not None}
    return Score(value, f"Self-reported by the command, which printed:\n{commands.printed(ran, 1000)}", metrics)


def first_found(values):
    return next((value for value in values if value is not None), None)


def matching(text, pattern):
    if pattern:
        matches = list(re.finditer(pattern, text, re.MULTILINE))
        text = (matches[-1][1 if matches[-1].re.groups else 0] or "") if matches else ""
    numbers = NUMBER.findall(text.replace("\u2212", "-"))
    return float(numbers[-1].replace(",", "")) if numbers else None


def under_key(text, key):
    """From the whole output if that is JSON, or else its last line that is and has the key."""
    for part in (text, *reversed(text.splitlines())):
        try:
            value = json.loads(part, parse_int=float)
            for name in [key] if key in value else key.split("."):
                value = value[name]
        except (ValueError, LookupError, TypeError, RecursionError):
            continue
        return value if isinstance(value, float) else None
    return None
