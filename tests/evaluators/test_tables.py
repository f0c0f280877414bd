"""Tables as people and tools save them, graded in a live run."""

import pytest

from tests.support.in_process import validate
from tests.support.reusable import all_it_can_read, reusable_run, reusable_task, submit_files

pytestmark = pytest.mark.anyio
PASSENGERS = "Passengers, 1912\n\nPassengerId,Sex,Survived\n007,m,0\n012,f,1\n012,f,1\n003,f,1\n020,m,0\n"
RIGHT = "PassengerId,Survived\n007,0\n012,1\n003,1\n020,0\n"
ANIMALS = "id;вид\n1;кошка\n2;собака\n3;птица\n"


async def test_a_file_is_matched_by_the_column_that_it_shares_with_the_labels(tmp_path):
    options = {"file": "out.csv", "target": "Survived", "metric": "accuracy"}
    settings = {"seed": {"out.csv": RIGHT}, "hidden": {"labels.csv": PASSENGERS}}
    async with reusable_run(tmp_path, "predictions", options, **settings) as live:
        ann = await live.join("ann")
        for table, score in [
            ("PassengerId,Survived\n012,1\n007,0\n020,0\n003,1\n", 1),
            ("Survived,person\n1,012\n0,007\n0,020\n1,003\n", 1),
            ("My model\n,Passenger ID,Survived\n0,12.0,1\n1,7.0,0\n2,7.0,0.0\n3,20.0,0\n4,3.0,0\n", 0.75),
        ]:
            assert (await submit_files(ann, {"out.csv": table}))["score"] == score
        result = await submit_files(ann, {"out.csv": "PassengerId,Survived\n1,0\n2,1\n3,1\n4,0\n"})
        assert (result["status"], "'PassengerId'" in result["feedback"]) == ("invalid", True)
        result = await submit_files(ann, {"out.csv": "PassengerId,Survived\n7,\n12,\n3,\n20,\n"})
        assert (result["status"], "empty" in result["feedback"]) == ("invalid", True)


async def test_a_rounded_copy_of_an_input_column_is_not_taken_for_wrong_ids(tmp_path):
    options = {"file": "out.csv", "target": "y", "metric": "mae"}
    settings = {"seed": {"out.csv": "x,y\n0.124,1\n0.988,7\n"}, "hidden": {"labels.csv": "x,y\n0.12351,1\n0.98765,5\n"}}
    async with reusable_run(tmp_path, "predictions", options, direction="min", **settings) as live:
        assert live.run.attempt("a0").score == 1
        result = await submit_files(await live.join("ann"), {"out.csv": "x,y\n0.988,5\n0.124,1\n"})
        assert result["status"] == "invalid"


async def test_a_command_may_print_a_header_or_ids_and_gets_thousands_as_thousands(tmp_path):
    options = {"command": "sh main.sh", "target": "price", "metric": "mae"}
    hidden = {"labels.csv": "id;cost;price\n41;12.500;12.501\n42;1.250.000;1.250.001\n43;950;951\nTotal;1.263.450;\n"}
    seed = {"main.sh": "echo price; tail -n +2 | cut -d, -f2"}
    async with reusable_run(tmp_path, "predictions", options, seed=seed, hidden=hidden, direction="min") as live:
        ann = await live.join("ann")
        assert live.run.attempt("a0").score == 1
        for script in ("echo id,price; tail -n +2 | tac", "tail -n +2 | tac"):
            assert (await submit_files(ann, {"main.sh": script}))["score"] == 1
        result = await submit_files(ann, {"main.sh": "echo price,$(tail -n 1); echo x; echo y"})
        assert result["status"] == "invalid"
        assert "43,950" not in await all_it_can_read(ann, result)


async def test_the_position_of_a_row_does_not_give_away_its_label(tmp_path):
    options = {"function": "solution:run", "target": "kind", "metric": "accuracy"}
    hidden = {
        "labels.csv": "size,kind\n" + "".join(f"{n * 7 % 5 + 10 * (n // 20)},{'ab'[n // 20]}\n" for n in range(40))
    }
    seed = {"solution.py": "def run(rows):\n    return ['a'] * 20 + ['b'] * 20"}
    async with reusable_run(tmp_path, "predictions", options, seed=seed, hidden=hidden) as live:
        ann = await live.join("ann")
        assert live.run.attempt("a0").score < 0.75
        assert (await ann.submit("def run(rows):\n    return ['ab'[row['size'] > 9] for row in rows]"))["score"] == 1


async def test_hidden_and_submitted_tables_may_be_in_different_encodings(tmp_path):
    options = {"file": "out.csv", "target": "вид", "metric": "accuracy"}
    settings = {"seed": {"out.csv": ANIMALS}, "hidden": {"labels.csv": ANIMALS.encode("cp1251")}}
    async with reusable_run(tmp_path, "predictions", options, **settings) as live:
        ann = await live.join("ann")
        assert live.run.attempt("a0").score == 1
        assert (await submit_files(ann, {"out.csv": ANIMALS.encode("koi8-r")}))["score"] == 1


def test_cases_from_a_spreadsheet_reach_a_function_as_numbers(tmp_path):
    hidden = {"c.csv": "Doubling\ninput;expected\n12.500;25.000\n0,5;1\nTotal;25.001\n"}
    seed = {"solution.py": "def run(x):\n    return {12500: 25000, 0.5: 1}[x]"}
    options = {"function": "solution:run", "cases": "c.csv"}
    assert validate(reusable_task(tmp_path, "cases", options, seed=seed, hidden=hidden))["score"] == 1
