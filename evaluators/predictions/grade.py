"""Scores predictions against hidden labels. No refusal quotes a prediction, since it could be a hidden input."""

import csv
import io
import re
from pathlib import Path

from coral_mcp.grader import CandidateError, Invalid, Score
from coral_mcp.guest.kit import commands
from coral_mcp.guest.kit.files import Unreadable, decode
from coral_mcp.guest.kit.labels import class_name, inputs_of, read_labels, unsorted
from coral_mcp.guest.kit.matching import predictions_in, without_zeros
from coral_mcp.guest.kit.metrics import METRICS
from coral_mcp.guest.kit.numerals import AmbiguousNumber, BadNumber, cell_number, plain_column, without_units
from coral_mcp.guest.kit.tables import heading, parse_table, without_totals, without_units_row


def grade(submission):
    options = submission.options
    labels, metric = read_labels(Path(), options), METRICS[options["metric"]]
    labels = labels if options["file"] else unsorted(labels)
    if options["file"] and options["build"]:
        with submission.public():  # So that a submitted copy is never taken for the build's.
            submission.run(["rm", "-f", "--", options["file"]])
    commands.build(submission)
    source = from_file if options["file"] else from_command if options["command"] else from_function
    cells, table = source(submission, labels)
    if len(cells) != len(labels.values):
        raise Invalid(f"There must be {len(labels.values):,} predictions, one for each row.")
    if not any(map(str.strip, cells)):
        raise Invalid("Every prediction is empty. Fill them in.")
    feedback = f"{options['metric']} over {len(cells):,} hidden rows."
    if metric.takes == "class":
        predictions = as_classes(cells, labels, class_name(options["positive"]) if metric.binary else None)
        if not metric.binary and labels.classes.isdisjoint(predictions):
            feedback += " No prediction is one of the classes. Check their spelling and letter case."
    else:
        predictions = as_numbers(cells, table, metric.takes)
    try:
        value = metric.compute(labels.values, predictions)
    except OverflowError:
        raise Invalid("Some predictions are too large to score.") from None
    return Score(value, feedback)


def from_file(submission, labels):
    name = submission.options["file"]
    content = built_file(submission, name) if submission.options["build"] else submission.read_bytes(name)
    try:
        return from_table(decode(content, name), name, labels)
    except Unreadable as error:
        raise Invalid(str(error)) from None


def built_file(submission, name):
    with submission.public():
        ran = submission.run(["sh", "-c", 'test -f "$0" && cat < "$0"', name])
    if ran.exit_code:
        raise Invalid(f"The build did not write the file '{name}'. Have it write the predictions there.")
    return ran.stdout_bytes


def from_table(text, name, labels):
    target = labels.table.columns[labels.target]
    table = parse_table(text, name, target)
    table = without_totals(without_units_row(table), table.index(target))
    return predictions_in(table, labels), table


def from_command(submission, labels):
    rows, stdin = inputs_of(labels), io.StringIO()
    writer = csv.DictWriter(stdin, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    ran = submission.run(commands.argv(submission.options["command"]), stdin=stdin.getvalue())
    if ran.exit_code:
        print(commands.printed(ran))  # For the operator's log.
        raise CandidateError("The command failed. Its output is withheld, since it could show hidden inputs.")
    try:
        return from_output(decode(ran.stdout_bytes, "The output"), labels, rows)
    except Unreadable as error:
        print(error)  # For the operator's log: it can quote the output.
        raise Invalid(
            "The output does not give one prediction for each row. Print one on each line, in the order of the "
            f"input, or a table with the rows' ids and a column '{labels.table.columns[labels.target]}'."
        ) from None


def from_output(text, labels, rows):
    """One prediction on each line, perhaps under a header or after the row's id, or else a whole table."""
    target = labels.table.columns[labels.target]
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    first = lines[0] if lines else ""
    names = [heading(name.strip('"')) for name in re.split(r"[,;\t|]", first)]
    is_class, is_extra = first in labels.classes, len(lines) == len(rows) + 1
    if heading(target) in names and len(names) > 1 and not any(map(str.isdigit, names)) and not is_class:
        return from_table(text, "The output", labels)
    if names == [heading(target)] and (is_extra or not is_class):
        return lines[1:], None
    if is_extra and not is_class and cell_number(first, ";") is None:
        lines = lines[1:]
    for delimiter in ",;\t":
        if all(delimiter in line for line in lines) and (key := leading_key(lines, delimiter, rows)) is not None:
            header = delimiter.join('"' + name.replace('"', '""') + '"' for name in (key, target))
            return from_table("\n".join([header, *lines]), "The output", labels)
    return lines, None


def leading_key(lines, delimiter, rows):
    """The input column whose values start the lines, if they are ids. Else `7,25` would be read as 7.25."""
    given = {without_zeros(line.partition(delimiter)[0].strip('"')) for line in lines}
    columns = rows[0] if len(given) == len(rows) > 1 else ()
    return next((name for name in columns if given == {without_zeros(str(row[name])) for row in rows}), None)


def from_function(submission, labels):
    answer = submission.call(submission.options["function"], inputs_of(labels))
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if not isinstance(answer, list) or not all(isinstance(each, (str, int, float)) for each in answer):
        raise Invalid("Return a flat list or array, with one prediction for each row.")
    return [str(int(each) if isinstance(each, bool) else each) for each in answer], None


def as_classes(cells, labels, positive):
    # A tool that reads the class `01` as a number writes it back as `1`.
    spellings = {without_zeros(name): name for name in labels.classes}
    names = [class_name(cell) for cell in cells]
    if len(spellings) == len(labels.classes):
        names = [name if name in labels.classes else spellings.get(without_zeros(name), name) for name in names]
    if positive is None:
        return names
    if not labels.classes.issuperset(names):
        raise Invalid("Each prediction must be one of the two classes, not a probability.")
    return [name == positive for name in names]


def as_numbers(cells, table, kind):
    try:
        numbers = [float(each) for each in (table.numbers(without_units(cells)) if table else plain_column(cells, ","))]
    except AmbiguousNumber:
        raise Invalid(
            "Some predictions are written like 12.500 or 12,500, and nothing shows whether that is 12.5 or 12500. "
            "Write them like 1234.5, with no thousands marks and no zeros at the end, and commas between columns."
        ) from None
    except BadNumber:
        raise Invalid("Each prediction must be a finite number, written like 1234.5.") from None
    if kind == "probability" and not all(0 <= each <= 1 for each in numbers):
        raise Invalid("Each prediction must be a probability, from 0 to 1.")
    return numbers
