"""A co-evolving stream's figures and the commands that read it, against values that are worked out here."""

import csv
import io
import json

import pytest
from click.testing import CliRunner

from coral_mcp.cli import main
from coral_mcp.coevolution import figures
from coral_mcp.run.create import create_run
from coral_mcp.store.store import Store
from tests.support import evolved

WORDS = "\x1b[2J<b>carry"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with evolved.full_stream(tmp_path_factory.mktemp("stream"), WORDS) as store:
        yield store


def printed(command, store, *words):
    return CliRunner().invoke(main, [command, str(store.folder.path), *words], catch_exceptions=False).output


def status(store):
    return json.loads(printed("status", store, "--json"))


def test_a_streams_result_is_the_mean_reward_of_first_answers(store):
    found = status(store)
    assert (found["task"], found["best"], found["seed_score"]) == ("quiz", None, None)
    assert {agent["best"] for agent in found["agents"]} == {None}
    pool = found["competence"]
    assert pool["stream"] == {"name": "quiz", "problems": 5, "done": 4, "reward": 0.5} | {
        "niches": {
            "routes": {"problems": 2, "done": 2, "reward": 0.5},
            "sums": {"problems": 2, "done": 2, "reward": 0.5},
            "words": {"problems": 1, "done": 0, "reward": None},
        }
    }
    assert pool["rounds"] == {
        "count": 4,
        "unanswered": 1,
        "structures": {"debate": {"count": 1, "reward": 0.75}, "voting": {"count": 3, "reward": 1.25 / 3}},
    }
    assert [(each["mean"], each["recent"]) for each in pool["rewards"]] == [
        (1, 1),
        (0.625, 0.625),
        (1.25 / 3, 0.125),
        (0.5, 0.375),
    ]
    codex = found["analysis"]["brands"]["codex"]
    assert (codex["done"], codex["reward"], codex["cost_per_problem"]) == (3, 1.25 / 3, 8 / 3)


def test_the_pool_shows_competence_teaching_dreams_and_family(store):
    pool = status(store)["competence"]
    ann, bob = pool["members"][:2]
    assert ann["niches"] == {"routes": {"competence": 0.6, "tasks": 2}, "sums": {"competence": 0.9, "tasks": 2}}
    assert (ann["origin"], ann["tasks"], ann["rolling_reward"], bob["lessons"]) == ("founder", 4, 0.375, 1)
    assert (pool["specialization"]["now"], pool["specialization"]["mean"]) == (0.15, pytest.approx(0.3))
    assert pool["taught"] == [{"teacher": "ann", "pupil": "bob", "insights": 1}]
    (dream,) = pool["dreams"]
    assert (dream["id"], dream["cost"], pool["dream_totals"]["cost"]) == ("d4", 2 + 4, 2 + 4)
    assert [(each["scope"], each["state"], each["attempt"], each["pupils"]) for each in dream["insights"]] == [
        ("sums", "verified", "a6", ["ann", "bob"]),
        ("general", "proposed", None, []),
    ]
    assert [(each["name"], each["generation"], each["fate"]) for each in pool["family"]] == [
        ("ann", 0, None),
        ("ann-2", 1, None),
        ("bob", 0, None),
        ("cat", 0, "merged into bob"),
        ("dan", 0, "pruned"),
    ]
    assert [each["joined"] for each in pool["family"]] == [0, 4, 0, 0, 4]


def test_a_corrected_answer_changes_the_result_and_any_answers_gap_is_a_doubt(tmp_path):
    with evolved.full_stream(tmp_path) as store:
        store.db.execute("UPDATE attempts SET status = 'void', score = NULL, merit = NULL WHERE number = 1")
        store.db.execute("""UPDATE attempts SET gaps = '["No memory limit."]' WHERE number = 8""")
        assert status(store)["competence"]["stream"]["reward"] == 0.25
        assert "No memory limit." in status(store)["trust"]["doubts"]


def test_only_a_co_evolving_run_has_the_key_and_one_task_keeps_its_best(tmp_path):
    with Store(create_run(evolved.source(tmp_path, 1), tmp_path / "run")) as store:
        evolved.graded(store, "p1", "ann", 3)
        plain = status(store)
        store.settings.coevolution = evolved.SETTINGS
        found = status(store)
        assert (found.pop("competence")["stream"], found, found["best"]["score"]) == (None, plain, 3)
        assert "no task is done yet" in printed("status", store)


@pytest.mark.parametrize("count", [0, 1, 200, 201, 400, 401, 10_000])
def test_a_history_is_bounded_and_keeps_its_end(count):
    kept = figures.sample_positions(count)
    assert min(count, figures.MAX_POINTS // 2) <= len(kept) <= figures.MAX_POINTS
    assert kept[-1:] == list(range(count))[-1:]


def test_status_prints_all_five_things_and_no_control_character(store):
    shown = printed("status", store)
    expected = ("4 of 5 problems", "mean reward 0.500", "0.90 (2)", "0.15 now", "Who taught whom", "d4", "└ ann-2")
    assert [words for words in expected if words not in shown] == []
    assert ("\x1b" in shown, "\\x1b[2J" in shown) == (False, True)


def test_the_leaderboard_lists_answers_or_ranks_one_problem(store):
    def listed(*words):
        rows = json.loads(printed("leaderboard", store, "--json", *words))["attempts"]
        return [(row["task"], row["id"]) for row in rows]

    assert listed() == [("p1", "a1"), ("p2", "a3"), ("p3", "a5"), ("p4", "a8")]
    assert listed("--view", "recent", "-n", "1") == [("p4", "a8")]
    assert listed("--task", "p3") == [("p3", "a6"), ("p3", "a5")]
    assert "The first 2 of 4" in printed("leaderboard", store, "-n", "2")
    assert "Name it with --task" in printed("leaderboard", store, "--view", "agents")
    for name, complaint in (("p5", "has not reached"), ("p33", "Did you mean 'p3'")):
        assert complaint in printed("leaderboard", store, "--task", name)


def test_show_and_export_never_take_the_first_problem_for_the_stream(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in ("show", "export"):
        assert "no single best attempt" in printed(command, store)
    assert json.loads(printed("show", store, "a3", "--json"))["task"] == "p2"
    printed("export", store, "a3")
    assert (tmp_path / "quiz-a3" / "solution.py").is_file()
    rows = csv.DictReader(io.StringIO(printed("export", store, "--as", "csv", "-o", "-")))
    assert [(row["task"], row["niche"], row["reward"], row["best"]) for row in rows if row["agent"] == "ann"] == [
        ("p1", "sums", "1.0", "true"),
        ("p2", "routes", "0.25", "true"),
        ("p3", "sums", "0.0", "false"),
        ("p3", "sums", "", "true"),
        ("p4", "routes", "0.75", "true"),
    ]
