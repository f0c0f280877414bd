import pytest

from coral_mcp.guest.decoding import Unreadable, to_text
from tests.support.in_process import error_of
from tests.support.live import live_run
from tests.support.reusable import reusable_task, submit_files
from tests.support.runs import write_task


def table(labels, rows=3):
    return "id,label\n" + "".join(f"{row},{labels.split()[row % 3]}\n" for row in range(rows))


@pytest.mark.parametrize("rows", [3, 3000])
@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        *(("é è à", encoding) for encoding in ("cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *((labels, "cp1252") for labels in ("Zürich Köln Bern", "£5 5€ °C", "niño año sí", "Malmö Århus Tromsø")),
        ("да нет может", "cp1251"),
        ("γάτα σκύλος πουλί", "cp1253"),
        ("東京 大阪 さいたま", "cp932"),
        ("正面 负面 中性", "gbk"),
        ("猫 犬 鳥", "utf-32"),
    ],
)
def test_a_short_table_is_read_in_its_own_encoding(labels, encoding, rows):
    assert to_text(table(labels, rows).encode(encoding), "t.csv") == table(labels, rows)


@pytest.mark.parametrize(
    "text",
    ["", "ID3,x\n", "\x1b[32mé\x1b[0m", "# coding: latin-1\né", "+AGE- ~{a~}", "1,a\n" * 99_999 + "é", "é" * 99_999],
    ids=len,
)
def test_utf_8_is_read_whatever_it_looks_like(text):
    assert to_text(text.encode(), "t") == text


@pytest.mark.parametrize(
    "raw", ["1,café\n2,thé\n".encode() + "3,crème\n".encode("cp1252"), table("はい いいえ たぶん").encode("cp932")]
)
def test_bytes_that_fit_no_encoding_well_are_not_taken_for_windows_1252(raw):
    with pytest.raises(Unreadable, match="not UTF-8"):
        to_text(raw, "t.csv")


def test_validate_names_the_encodings_that_a_table_could_be_in(tmp_path):
    options = {"file": "out.csv", "target": "label", "metric": "accuracy"}
    hidden = {"labels.csv": table("Łódź Kraków Gdańsk").encode("cp1250")}
    assert "Windows-1250" in error_of("validate", reusable_task(tmp_path, "predictions", options, hidden=hidden))


@pytest.mark.anyio
async def test_a_grader_reads_a_submitted_file_in_any_clear_encoding(tmp_path):
    grade = "def grade(submission):\n    return int(submission.read('a.txt') == 'кошка и собака\\r\\n')"
    async with live_run(tmp_path, task=write_task(tmp_path / "task", grade=grade, seed={"a.txt": "cat"})) as live:
        ann = await live.join("ann")
        for encoding in ("cp1251", "utf-16"):
            assert (await submit_files(ann, {"a.txt": "кошка и собака\r\n".encode(encoding)}))["score"] == 1
        result = await submit_files(ann, {"a.txt": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"})
        assert (result["status"], "a.txt is not text" in result["feedback"]) == ("invalid", True)
