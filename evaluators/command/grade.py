"""Runs the project's own command, and trusts the number that it prints.

The seed's output fixes the run's measure: which quantity is the score, and its unit. This grader reports that under
`private["measure"]`, and the server passes it back as the option `measure`. The option is absent while the seed is
graded, and empty if the seed had no score.
"""

import math
import re

from coral_mcp.grader import GraderError, Invalid, Score
from coral_mcp.guest.kit import commands, selection, units
from coral_mcp.guest.kit.readings import Reading, streams_of

SELECTORS = ("command", "pattern", "key", "stream", "decimal")
STORED = ("unit", "label", "column", "stream", "text", "incidental", "pattern")
"""The fields of the seed's reading by which a later one is recognised."""
SEVERAL = (
    "The seed's output ends in several different quantities, so it is not clear which is the score.\n"
    "In task.yaml, paste the line for the right one under grader.options:"
)
UNMATCHED = (
    "The seed ran without an error and printed other numbers, so attempts are unlikely to score either.\n"
    "If the seed is a placeholder that has no score yet, make it exit with an error.\n"
    "Otherwise, in task.yaml, replace any 'pattern' or 'key' under grader.options with the line for the score:"
)


class Ambiguous(Exception):
    def __init__(self, readings):
        self.readings = readings


class NotPrinted(Exception):
    pass


def grade(submission):
    options = submission.options
    commands.build(submission)
    ran = commands.run_openly(submission, options["command"], "The command")
    texts = {"stdout": commands.uncoloured(ran.stdout), "stderr": commands.uncoloured(ran.stderr)}
    try:
        value, metrics, measure = read(texts, options, submission.phase)
    except Invalid as error:
        raise Invalid(f"{error}\n{commands.printed(ran)}") from None
    what = describe(measure["label"], measure["unit"])
    feedback = f"The score is {what}. Self-reported by the command, which printed:\n{commands.printed(ran, 1000)}"
    return Score(value, feedback, metrics, {"measure": measure} if submission.phase == "search" else {})


def read(texts, options, phase):
    """The score, the metrics, and the measure with anything that this output adds to it."""
    measure = options.get("measure") or {}
    selectors = {name: options[name] for name in SELECTORS}
    # They differ after a regrade with other options, and where a trial or the held-out grading has its own.
    fixed = measure.get("selectors") == selectors
    decimal = options["decimal"] or (measure["decimal"] if fixed else None)
    streams = streams_of(texts, decimal)
    seed = seed_reading(measure) if fixed or (measure and phase != "search") else None
    try:
        reading = select(streams, options, seed, fixed)
    except Ambiguous as error:
        if phase == "search" and not fixed and options.get("measure") != {}:
            raise GraderError(f"{SEVERAL}\n{suggest_options(streams, error.readings, options)}") from None
        names = ", ".join(describe(each.label, each.unit) for each in error.readings)
        advice = f"Print the score as the seed does, labelled '{seed.label}'." if fixed and seed.label else ""
        raise Invalid(f"The command printed several quantities: {names}. {advice or 'Print only the score.'}") from None
    except NotPrinted as error:
        # A seed that prints results, but not the one named, is not a placeholder: no attempt would score either.
        results = [each for each in selection.candidates(streams) if not each.incidental]
        if results and phase == "search" and options.get("measure") is None:
            lines = suggest_options(streams, results, options | {"pattern": None, "key": None})
            raise GraderError(f"{error} {UNMATCHED}\n{lines}") from None
        raise Invalid(str(error)) from None
    if not math.isfinite(reading.value):
        raise Invalid(f"The command reported '{reading.text}' as {describe(reading.label, '')}, which is not a score.")
    if fixed and decimal == "." and not options["decimal"] and decimal_of(reading) == ",":
        raise Invalid(f"'{reading.text}' has a decimal comma, but the seed's comma was read as marking thousands.")
    if not fixed:
        unit = kept_unit(reading, measure, options, phase)
        implied = {"timed": reading.timed, "direction": reading.direction, "decimal": decimal or decimal_of(reading)}
        measure = (
            stored(reading) | implied | {"unit": unit, "selectors": selectors, "metrics": measure.get("metrics", {})}
        )
    metrics, known = read_metrics(streams, options["metrics"], measure["metrics"])
    return converted(reading, measure["unit"], "the score"), metrics, measure | {"metrics": known}


def stored(reading):
    return {name: getattr(reading, name) for name in STORED}


def seed_reading(measure):
    return Reading(0.0, **{name: measure[name] for name in STORED})


def select(streams, options, seed, fixed):
    key, pattern = options["key"], options["pattern"]
    streams = [each for each in streams if options["stream"] in (None, each.name)]
    if key:
        found = [selection.by_key(each, key) for each in streams]
    elif pattern:
        found = [selection.by_pattern(each, pattern, seed if fixed else None) for each in streams]
    else:
        found = [selection.by_label(each, seed) for each in streams] if seed else []
        if not any(found):
            found = only_quantity(streams, options["metrics"].values())
            if fixed and seed.label:
                found = [each for each in found if selection.reworded(each.label, seed.label)]
    if any(found):
        return choose([each for each in found if each], seed)
    if key or pattern:
        wanted = f"JSON with a number under '{key}'" if key else f"number that matches {pattern}"
    else:
        wanted = f"number labelled '{seed.label}', which is the score" if fixed and seed.label else "number"
    raise NotPrinted(f"The command printed no {wanted}.")


def only_quantity(streams, metrics):
    found = selection.candidates(streams)
    reported = [selection.by_pattern(stream, pattern) for stream in streams for pattern in metrics]
    found = [each for each in found if each not in reported] or found
    if len({(each.name, units.dimension(each.unit)) for each in found}) > 1:
        raise Ambiguous(found)
    return found


def choose(readings, seed):
    """Choose among the last readings of each stream. It is not known which stream was written last."""
    # A pattern may also match plain words on the stream that does not have the score.
    readings = [
        each
        for each in readings
        if re.search(r"\d", each.text) or units.NUMBER.search(each.text) or (seed and each.stream == seed.stream)
    ] or readings
    for each in readings:
        if not math.isfinite(each.value):
            return each
    if seed:
        return min(
            readings, key=lambda each: (not units.factor_between(each.unit, seed.unit), each.stream != seed.stream)
        )
    results = [each for each in readings if not (each.progress or each.incidental)] or readings
    if len({(each.value, each.unit) for each in results}) > 1:
        raise Ambiguous(results)
    return results[0]


def decimal_of(reading):
    """A seed's `1,234` is read as thousands, so that holds for the run. Without a comma nothing is settled."""
    digits = re.match(r"[-+]?([\d.,]*)", reading.text)[1].rstrip(".,")
    if reading.text.count(",") == 0:
        return None
    return (units.decimal_mark(digits) or ".") if "," in digits else ","


def kept_unit(reading, measure, options, phase):
    """The run's unit stays wherever it can, so that earlier scores remain comparable."""
    if measure and units.factor_between(reading.unit, measure["unit"]):
        return measure["unit"]
    if phase == "search" or not measure:
        return reading.unit
    if all(options[name] == measure["selectors"][name] for name in ("pattern", "key")) and measure["unit"]:
        return measure["unit"]
    # The seed never printed this quantity, so all attempts share a unit that depends on none of them.
    return units.base(reading.unit)


def converted(reading, unit, what):
    factor = units.factor_between(reading.unit, unit)
    if factor is None:
        wanted = f"in {unit}, or a unit that converts to it" if unit else "without a unit"
        raise Invalid(f"The command reported '{reading.text}' as {what}. Print it {wanted}, as the seed does.")
    return units.scaled(reading.value, factor)


def read_metrics(streams, patterns, known):
    """`known` has each pattern's first reading in the run, which fixes its unit."""
    metrics, known = {}, dict(known)
    for name, pattern in patterns.items():
        seed = seed_reading(known[pattern]) if pattern in known else None
        found = [each for stream in streams if (each := selection.by_pattern(stream, pattern, seed))]
        if not found:
            continue
        reading = choose(found, seed or found[0])
        if math.isfinite(reading.value):
            metrics[name] = converted(
                reading, known.setdefault(pattern, stored(reading))["unit"], f"the metric '{name}'"
            )
        elif seed:
            raise Invalid(f"The command reported '{reading.text}' as the metric '{name}', which is not a number.")
        else:
            metrics[name] = None
    return metrics, known


def describe(label, unit):
    return (f"'{label}'" if label else "the number") + (f" in {unit}" if unit else "")


def suggest_options(streams, readings, options):
    lines = []
    for reading in readings:
        own, other = sorted(streams, key=lambda each: each.name != reading.stream)
        direction = f" (direction: {reading.direction})" if reading.direction else ""
        lines += ["", f"  # {reading.label or 'unlabelled'}: {reading.text}{direction}"]
        if options["pattern"] or options["key"]:
            lines.append(f"  stream: {own.name}")
        elif pattern := selection.pattern_for(own, reading):
            quoted = pattern.replace("'", "''")
            lines.append(f"  pattern: '{quoted}'")
            if options["stream"] != own.name and (options["stream"] or selection.by_pattern(other, pattern)):
                lines.append(f"  stream: {own.name}")
        else:
            lines.append("  # No pattern tells this one from the others. Print it with a label of its own.")
    return "\n".join(lines)
