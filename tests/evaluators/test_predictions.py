import pytest

from tests.support.reusable import all_it_can_read, reusable_run, submit_files

pytestmark = pytest.mark.anyio
HOUSES = {"labels.csv": "\ufeffId;Area;Town;Price\r\na;1,5;s3cret;3,5\r\nb;2;Ely;4\r\n"}


async def test_a_files_rows_are_matched_by_id(tmp_path):
    options = {"file": "out.csv", "target": "spam", "metric": "F1", "positive": "yes"}
    hidden = {"labels.csv": "id,spam\n1,yes\n2,no\n3,yes\n"}
    seed = {"out.csv": "spam,id\nno,3\nno,2\nyes,1\nyes,9\n"}
    async with reusable_run(tmp_path, "predictions", options, seed=seed, hidden=hidden) as live:
        ann = await live.join("ann")
        assert live.run.attempt("a0").score == pytest.approx(2 / 3)
        for rows, why in [("1,yes", "lacks 2"), ("1,yes\n1,no\n2,no\n3,no", "same id"), ("1,.9\n2,0\n3,1", "classes")]:
            result = await submit_files(ann, {"out.csv": f"id,spam\n{rows}"})
            assert (result["status"], why in result["feedback"]) == ("invalid", True)


async def test_a_build_turns_the_test_rows_into_the_file_that_is_scored(tmp_path):
    options = {"build": "sh train.sh", "file": "out.csv", "target": "spam", "metric": "accuracy"}
    seed = {"train.sh": "sed '1s/$/,spam/; 1!s/$/,no/' data/test.csv > out.csv", "data/test.csv": "id\n1\n2\n3\n4\n"}
    hidden = {"labels.csv": "id,spam\n1,yes\n2,no\n3,yes\n4,yes\n"}
    async with reusable_run(tmp_path, "predictions", options, seed=seed, hidden=hidden) as live:
        ann = await live.join("ann")
        assert live.run.attempt("a0").score == 0.25
        for script in ("true", "mkfifo out.csv"):
            result = await submit_files(ann, {"train.sh": script, "out.csv": hidden["labels.csv"]})
            assert (result["status"], "did not write the file 'out.csv'" in result["feedback"]) == ("invalid", True)


async def test_a_function_gets_typed_rows_without_their_labels(tmp_path):
    options = {"function": "solution:run", "target": "price", "metric": "mae"}
    seed = {"solution.py": "def run(rows):\n    return [row.get('Price', 2 * row['Area']) for row in rows]"}
    async with reusable_run(tmp_path, "predictions", options, seed=seed, hidden=HOUSES, direction="min") as live:
        ann = await live.join("ann")
        assert live.run.attempt("a0").score == 0.25
        for answer in ("[float('nan'), 4]", "[3.5]", "[row['Town'] for row in rows]"):
            result = await ann.submit(f"def run(rows):\n    return {answer}")
            assert result["status"] == "invalid"
            assert "s3cret" not in await all_it_can_read(ann, result)


async def test_a_command_gets_plain_csv_and_cannot_show_it(tmp_path):
    options = {"command": "sh main.sh", "target": "price", "metric": "mae"}
    seed = {"main.sh": "tail -n +2 | cut -d, -f2"}
    async with reusable_run(tmp_path, "predictions", options, seed=seed, hidden=HOUSES, direction="min") as live:
        ann = await live.join("ann")
        assert live.run.attempt("a0").score == 2
        result = await submit_files(ann, {"main.sh": "cat; exit 1"})
        assert result["status"] == "crashed"
        assert "s3cret" not in await all_it_can_read(ann, result)
