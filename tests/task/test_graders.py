import pytest

from coral_mcp import CoralError, load_task
from tests.support.reusable import reusable_task

HIDDEN = {"cases/1.in": "", "cases/1.out": "", "odd/1.in": "", "labels.csv": "id,y\n1,a\n2,b", "rubric.md": "- Clear."}
PREDICTING = {"file": "out.csv", "target": "y", "metric": "accuracy"}


@pytest.mark.parametrize(
    ("use", "options", "line", "advice"),
    [
        ("command", {"command": "x", "patern": "y"}, "patern", "Did you mean 'pattern'?"),
        ("command", {"command": "x", "pattern": "("}, "pattern", "not a valid regular expression"),
        ("command", {"command": "x", "protected": "y"}, "protected", "directly under 'grader:'"),
        ("cases", {}, "options", "exactly one of 'command', 'function'"),
        ("cases", {"command": "x", "cases": "case"}, '"case"', "Did you mean 'cases'?"),
        ("cases", {"command": "x", "cases": "odd"}, "odd", "odd/1.out is missing"),
        ("cases", {"command": "x", "cases": "../seed"}, "seed", "must lie in the grader's folder"),
        ("cases", {"command": "x", "score": "Time"}, "direction", "Write 'minimize'"),
        ("predictions", PREDICTING | {"metric": "RMSE"}, "direction", "Write 'minimize'"),
        ("predictions", PREDICTING | {"metric": "acuracy"}, "metric", "Did you mean 'accuracy'?"),
        ("predictions", PREDICTING | {"metric": "ROC AUC"}, "options", "Set 'positive'"),
        ("predictions", PREDICTING | {"target": "z"}, "options", "names: id, y"),
        ("rubric", {}, "use", "add 'judge:"),
    ],
)
def test_a_mistake_gets_its_line_and_the_likely_fix(tmp_path, use, options, line, advice):
    file = reusable_task(tmp_path, use, options, hidden=HIDDEN) / "task.yaml"
    with pytest.raises(CoralError) as raised:
        load_task(file)
    number = next(number for number, each in enumerate(file.read_text().split("\n"), 1) if line in each)
    assert str(raised.value).startswith(f"{file}:{number}: ")
    assert advice in str(raised.value)


def test_each_phases_options_are_checked_and_made_plain(tmp_path):
    def load(**phases):
        return load_task(reusable_task(tmp_path, "cases", {"command": "x"}, hidden=HIDDEN, **phases)).spec.grader

    options = load(trial={"options": {"case_timeout": "2m"}}).options_for("trial")
    assert (options["case_timeout"], options["command"], options["compare"]) == (120, "x", "tokens")
    with pytest.raises(CoralError, match="held_out does not exist"):
        load(final={"options": {"cases": "held_out"}})
