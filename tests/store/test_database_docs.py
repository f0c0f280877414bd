import re
from pathlib import Path

from coral_mcp.run import members
from tests.support.runs import write_task
from tests.support.stored_runs import add, run_of

PAGE = (Path(__file__).parents[2] / "docs/reference/run-folder.md").read_text(encoding="utf-8")


def test_every_table_and_column_is_documented(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sections = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S))
    with run_of(write_task(tmp_path / "task")) as store:
        names = [row["name"] for row in store.db.rows("SELECT name FROM sqlite_master WHERE type = 'table'")]
        tables = [name for name in names if not re.fullmatch(r"sqlite_.*|.*_search_\w+", name)]
        assert sorted(sections) == sorted(tables)
        for table in tables:
            columns = [row["name"] for row in store.db.rows("SELECT name FROM pragma_table_info(?)", table)]
            assert [column for column in columns if f"`{column}`" not in sections[table]] == [], table


def test_the_queries_give_what_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with run_of(write_task(tmp_path / "task")) as store:
        members.admit(store, "ann", None, None)
        add(store, {}, 2, title="One")
        add(store, {}, 3, title="Two", metrics={"contacts": 7})
        add(store, {}, 4, title="Three", parent=1, record=True)
        store.db.execute("UPDATE attempts SET agent = 'bob' WHERE number = 1")
        store.notes.create("ann", "Cooling", "Anneal slowly.")
        queries = re.findall(r"```sql\n(.*?)```", PAGE, re.S)
        found = [[tuple(row.values()) for row in store.db.rows(query)] for query in queries]
        brand = store.agents.get("ann").brand
    assert found == [
        [(3, "ann", 4, "Three"), (2, "ann", 3, "Two"), (1, "bob", 2, "One")],
        [(0, "seed", None, "The seed"), (1, "bob", 2, "One"), (3, "ann", 4, "Three")],
        [("ann", brand, 2, 1, 0)],
        [("ann", "bob", 1)],
        [(2, 3, 7)],
        [("n1", "ann", "Cooling")],
    ]
