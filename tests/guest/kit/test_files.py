import pytest

from coral_mcp.guest.kit.cases import read_cases
from coral_mcp.guest.kit.files import Unreadable
from coral_mcp.guest.kit.labels import inputs_of, read_labels
from coral_mcp.task.graders import PredictionsOptions

OPTIONS = PredictionsOptions(target="price", metric="mae", file="out.csv").model_dump()
CLEAN = "id,price\né,1234.5\nb,2\n"


def labels_in(folder, raw, **options):
    (folder / "labels.csv").write_bytes(raw)
    return read_labels(folder, OPTIONS | options)


@pytest.mark.parametrize(
    "raw",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        *(CLEAN.replace("\n", ending).encode() for ending in ("\r\n", "\r", ",,\n,,,\n")),
        *(CLEAN.replace(",", delimiter).encode() for delimiter in ("\t", " , ", "|")),
        "sep=;\nID;Price\né;1.234,5\nb;2".encode(),
        '\n"id","price"\n"é","1,234.5"\n"b","2"'.encode(),
        *((title + CLEAN).encode() for title in ("Price\n", "Price; net\n\n", '# "id,price\n', "Details,Values\n")),
        *((CLEAN + last).encode() for last in ("b,2", "Total,1236.5", "Summe:,1236.5\nMean,618.25", "id,price")),
        "id,price\n,EUR\né,1234.5\nb,2".encode(),
        "id;price\né;1\xa0234,50 €\nb;2 €".encode("cp1252"),
    ],
)
def test_a_table_means_the_same_however_it_was_saved(tmp_path, raw):
    labels = labels_in(tmp_path, raw)
    assert (labels.ids, labels.values) == (["é", "b"], [1234.5, 2])


@pytest.mark.parametrize(
    ("raw", "why"),
    [
        (b"id,price\na,1,5", "line 2 has more cells"),
        (b'id,price\na,"1,234"', "line 2: '1,234' in the column 'price' can be read two ways"),
        (b"id;price\na;12.500\nb;250.000", 'decimal: "," if it is 12500'),
        (b"id\tprice\na\t12.500\nb\t950", "two ways"),
        (b"id;price\na;12.500\nb;1,5\nc;2.5", "two ways"),
        (b"id,price\na,12 kg\nb,500 g", "not a plain number"),
        (b"id,price\na,1\nb,nan", "line 3: 'nan'"),
        (b"id,price\na,", "line 2 has no price"),
        (b'id,price\n"a,1\nb,2', "quotes"),
        (b"id,price\na,1\na,2", "same id"),
        (b"id,kind\n1,price\n2,size", "no column 'price'"),
        (b"id,price,Price\na,1,2", "two columns"),
        (b"PK\x03\x04\x00\x00", "as CSV"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, raw, why):
    with pytest.raises(Unreadable, match=why):
        labels_in(tmp_path, raw)


@pytest.mark.parametrize(
    ("text", "decimal", "values"),
    [
        ("id;price\na;12.500\nb;1.250.000", None, [12500, 1250000]),
        ("id;price\na;12.500\nb;0.25", None, [12.5, 0.25]),
        ("id;area;price\na;1,5;12.500\nb;2;250.000", None, [12500, 250000]),
        ("id;price\na;12.500\nb;250.000", ",", [12500, 250000]),
        ("id;price\na;12,500\nb;1,234.5", None, [12500, 1234.5]),
        ("id,price\na,12.500\nb,(250.000)", None, [12.5, -250]),
    ],
)
def test_the_column_or_else_the_table_says_what_a_mark_means(tmp_path, text, decimal, values):
    assert labels_in(tmp_path, text.encode(), decimal=decimal).values == values


def test_a_run_of_the_first_release_keeps_reading_its_numbers_as_it_did(tmp_path):
    (tmp_path / "labels.csv").write_text("id;price\na;12.500\nb;1,250")
    stored = {name: value for name, value in OPTIONS.items() if name != "decimal"}
    assert read_labels(tmp_path, stored).values == [12.5, 1.25]


def test_inputs_are_numbers_where_their_whole_column_is(tmp_path):
    rows = inputs_of(labels_in(tmp_path, b"id,age,zip,price\n1,30,01234,5\n2,NA,90210,6"))
    assert rows == [{"id": "1", "age": 30, "zip": "01234"}, {"id": "2", "age": None, "zip": "90210"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.json", '[{"input": "1 2\\n3", "expected": 6, "public": true}]'),
        ("c.jsonl", '\ufeff{"Input": "1 2\\n3", "expected": "6", "public": "yes"}\r\n\r\n'),
        ("c.csv", 'Input;Expected;Public\r\n"1 2\r\n3";6;TRUE\r\n'),
    ],
)
def test_cases_mean_the_same_in_each_form(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (case,) = read_cases(tmp_path / name, for_function=False)
    assert (case.args, case.expected, case.public) == (["1 2\n3"], "6", True)
