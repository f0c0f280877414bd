"""A run folder keeps the grader that it started with, so whatever earlier graders rely on must keep working."""

import pkgutil

import pytest

from tests.support.in_process import invoke, invoke_json
from tests.support.released import unpack

USED_BY_RELEASED_EVALUATORS = {
    "cases": "Case read_cases",
    "commands": "argv build clip printed run_openly uncoloured",
    "differences": "Comparison.difference Difference",
    "files": "Unreadable cell_number decode parse_table plain_number",
    "labels": "Labels.ids class_name inputs_of read_labels unsorted",
    "matching": "predictions_in without_zeros",
    "metrics": "METRICS",
    "numerals": "AmbiguousNumber BadNumber cell_number plain_column without_units",
    "readings": "Reading.direction Reading.name Reading.timed streams_of",
    "rubric": "read_rubric",
    "selection": "by_key by_label by_pattern candidates pattern_for reworded",
    "tables": "ParsedTable.index ParsedTable.numbers heading parse_table without_totals without_units_row",
    "timed_calls": "PICKLE_PROTOCOL call fingerprint fingerprint_of_data from_data last_output load",
    "units": "NUMBER base decimal_mark dimension factor_between scaled",
}


def test_the_kit_has_every_name_that_a_released_evaluator_uses():
    for module, names in USED_BY_RELEASED_EVALUATORS.items():
        for name in names.split():
            assert pkgutil.resolve_name(f"coral_mcp.guest.kit.{module}:{name}") is not None


def next_attempt(name, parent):
    run = unpack(name, parent, "stored_graders")
    invoke("resume", run, "--port", 0, "--max-attempts", 2)
    return invoke_json("show", run, "a2")


@pytest.mark.parametrize("name", ["5747ec6-coral", "5747ec6-openevolve", "5747ec6-shinka", "c98861f-coral"])
def test_a_stored_grader_of_another_system_scores_the_next_attempt(name, tmp_path):
    attempt = next_attempt(name, tmp_path)
    assert attempt["score"] == float(attempt["title"].rpartition(" -> ")[2])


@pytest.mark.parametrize(
    ("name", "feedback"), [("c98861f-command", "Self-reported by the command"), ("c98861f-predictions", "rmse over")]
)
def test_a_stored_reusable_grader_scores_the_next_attempt(name, feedback, tmp_path):
    attempt = next_attempt(name, tmp_path)
    assert attempt["score"] > 0
    assert feedback in attempt["feedback"]
