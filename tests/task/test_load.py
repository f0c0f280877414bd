import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral_mcp import CoralError, load_task
from coral_mcp.task.quantities import seconds, size_in_bytes
from tests.support.in_process import invoke_json
from tests.support.runs import write_task

CLEAN = "name: café\ndescription: |\n  Make it {fast} in ${HOME}.\ndirection: minimize\ngrader:\n  timeout: 90\n"


@pytest.fixture
def load(tmp_path):
    write_task(tmp_path / "my task")

    def load(content):
        (tmp_path / "my task" / "task.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_task(tmp_path / "my task").spec

    return load


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("minimize", "Minimise"),
        CLEAN.replace("90", '"90"'),
        CLEAN.replace("90", "1m30s"),
        CLEAN + "requirements:\n",
        CLEAN.replace(": ", ":\xa0").replace("\n  ", "\n\xa0\xa0").replace("90", "90\xa0# seconds"),
        CLEAN.replace("é", "e\u0301").replace("minimize", "\uff4d\uff49\uff4e"),
        f"```yaml\n{CLEAN}```\n",
        f"#!/usr/bin/env -S coral-mcp run\n# A comment: {{with}} 'marks\t\n---\n{CLEAN}",
    ],
)
def test_a_file_as_people_type_it_means_the_same_as_a_clean_one(load, typed):
    spec = load(typed)
    assert spec == load(CLEAN)
    assert (spec.name, spec.grader.timeout, spec.description) == ("café", 90, "Make it {fast} in ${HOME}.\n")


@pytest.mark.parametrize(
    ("content", "line", "advice"),
    [
        (CLEAN + "  timeot: 3\n", 7, "Did you mean 'timeout'?"),
        (CLEAN + "timeout: 3\n", 7, "Indent it under 'grader:'"),
        (CLEAN + "name: other\n", 7, "duplicate key 'name', first on line 1"),
        (CLEAN + "\tworkers: 2\n", 7, "Use spaces"),
        (CLEAN.replace("90", "soon"), 6, "such as 90s"),
        (CLEAN.replace("minimize", "down"), 4, "'maximize' or 'minimize'"),
        (CLEAN.replace("direction: minimize\n", ""), 1, "'direction' is missing"),
        (CLEAN + "seed: nowhere\n", 7, "does not exist"),
        (CLEAN + "seed: grader\n", 5, "a folder of its own"),
        (CLEAN + "heartbeats:\n  reflekt: {every: 2}\n", 7, "needs 'every' and 'prompt'"),
        (CLEAN + "references: " + "[" * 500, 7, "levels deep"),
        (CLEAN + "references: &a [*a]", 7, "counting aliases"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_fix(load, content, line, advice):
    with pytest.raises(CoralError, match=rf"task\.yaml:{line}: .*{re.escape(advice)}"):
        load(content)


def test_a_name_can_hold_emoji_and_any_kind_of_space(load):
    assert load(CLEAN.replace("café", "a\xa0\U0001f469\u200d\U0001f52c")).name == "a \U0001f469\u200d\U0001f52c"


def test_a_huge_file_is_refused(load):
    with pytest.raises(CoralError, match="limit of 256 KB"):
        load(CLEAN + "#" * 300_000)


def test_any_text_gives_a_task_or_a_clear_error(load):
    @given(st.text(alphabet=" \t\n:-[]{}&*!|>'\"%@`#,?ab1.\\\0é", max_size=40))
    def check(noise):
        try:
            outcome = load(CLEAN + noise).name
        except CoralError as error:
            outcome = str(error)
        assert outcome == "café" or "task.yaml" in outcome

    check()


def test_bundled_tasks_load_by_name_and_a_near_miss_is_named():
    assert {"circle_packing", "erdos"} <= {load_task(task["name"]).name for task in invoke_json("tasks")["tasks"]}
    with pytest.raises(CoralError, match="Did you mean 'erdos'"):
        load_task("erdoss")


def test_a_stream_loads_through_the_same_function(tmp_path):
    (file := tmp_path / "sums.jsonl").write_text('{"problem": "1 + 1?", "answer": "2", "niche": "sums"}')
    assert load_task(file).niches == {"sums": 1}
    with pytest.raises(CoralError, match="sums is a stream"):
        load_task(file, include=["data"])


def test_a_folder_in_no_known_format_is_refused_with_the_formats(tmp_path):
    with pytest.raises(CoralError, match=r"has no task\.yaml.*OpenEvolve"):
        load_task(tmp_path)


def test_durations_and_sizes_are_read_with_their_units():
    assert [seconds(each) for each in (90, "90s", "2h", "1h 30m", "0.5")] == [90, 90, 7200, 5400, 0.5]
    assert [size_in_bytes(each) for each in (10, "2KB", "1.5 MiB", "1g")] == [10, 2048, 1572864, 2**30]
    for wrong in ("nan", "-1", "1e999", "", "2 fortnights"):
        with pytest.raises(ValueError, match="not a duration"):
            seconds(wrong)
