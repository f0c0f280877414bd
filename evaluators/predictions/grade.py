"""Scores predictions against hidden labels. No refusal quotes a prediction, since it could be a hidden input."""

import csv
import io
from pathlib import Path

from coral_mcp.grader import CandidateError, Invalid, Score
from coral_mcp.guest.kit import commands
from coral_mcp.guest.kit.files import Unreadable, cell_number, decode, parse_table
from coral_mcp.guest.kit.labels import class_name, inputs_of, read_labels
from coral_mcp.guest.kit.metrics import METRICS


def grade(submission):
    options = submission.options
    labels, metric = read_labels(Path(), options), METRICS[options["metric"]]
    commands.build(submission)
    source = from_file if options["file"] else from_command if options["command"] else from_function
    cells, delimiter = source(submission, labels)
    if len(cells) != len(labels.values):
        raise Invalid(f"There must be {len(labels.values):,} predictions, one for each row.")
    if metric.takes == "class":
        predictions = as_classes(cells, labels, class_name(options["positive"]) if metric.binary else None)
    else:
        predictions = as_numbers(cells, delimiter, metric.takes)
    try:
        value = metric.compute(labels.values, predictions)
    except OverflowError:
        raise Invalid("Some predictions are too large to score.") from None
    return Score(value, f"{options['metric']} over {len(cells):,} hidden rows.")


def from_file(submission, labels):
    name = submission.options["file"]
    try:
        table = parse_table(decode(submission.read_bytes(name), name), name)
        column = table.index(labels.table.columns[labels.target])
        key = None if labels.key is None else table.index(labels.table.columns[labels.key])
    except Unreadable as error:
        raise Invalid(str(error)) from None
    if key is None:
        return [cells[column] for _, cells in table.rows], table.delimiter
    by_id = {cells[key].strip(): cells[column] for _, cells in table.rows}
    if len(by_id) < len(table.rows):
        raise Invalid(f"{name} has the same id on two rows. Give one prediction for each.")
    # Other ids are ignored, so that one file can serve the search and the held-out grading.
    if missing := sum(each not in by_id for each in labels.ids):
        raise Invalid(f"{name} lacks {missing:,} of the {len(labels.values):,} ids. Give one prediction for each.")
    return [by_id[each] for each in labels.ids], table.delimiter


def from_command(submission, labels):
    rows, stdin = inputs_of(labels), io.StringIO()
    writer = csv.DictWriter(stdin, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    ran = submission.run(commands.argv(submission.options["command"]), stdin=stdin.getvalue())
    if ran.exit_code:
        print(commands.printed(ran))  # For the operator's log.
        raise CandidateError("The command failed. Its output is withheld, since it could show hidden inputs.")
    return [line for line in ran.stdout.split("\n") if line.strip()], ","


def from_function(submission, labels):
    answer = submission.call(submission.options["function"], inputs_of(labels))
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if not isinstance(answer, list) or not all(isinstance(each, (str, int, float)) for each in answer):
        raise Invalid("Return a flat list or array, with one prediction for each row.")
    return [str(int(each) if isinstance(each, bool) else each) for each in answer], ","


def as_classes(cells, labels, positive):
    names = [class_name(cell) for cell in cells]
    if positive is None:
        return names
    if not labels.classes.issuperset(names):
        raise Invalid("Each prediction must be one of the two classes, not a probability.")
    return [name == positive for name in names]


def as_numbers(cells, delimiter, kind):
    numbers = [cell_number(cell, delimiter) for cell in cells]
    if None in numbers:
        raise Invalid("Each prediction must be a finite number, written like 1234.5.")
    if kind == "probability" and not all(0 <= each <= 1 for each in numbers):
        raise Invalid("Each prediction must be a probability, from 0 to 1.")
    return numbers
