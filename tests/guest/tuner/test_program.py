import ast
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coral_mcp.guest.tuner import source
from coral_mcp.guest.tuner.source import TunableCode

PYTHON = '''\ufeff"""Version 9."""
é = "é 9"; RATE: float = -1.5e-3  # 9\r
LOW, HIGH = 1_000, .5
SEED = 9
WEIGHTS = np.array([0.1, 0.2])
def f(x, depth=4, *, flag=True, mask=0x99):
    assert x < 9
    random.seed(9)
    return g(f"{x:9} {9}", x[9], scale=2.5, options={"cut": 7}) - 3.5 ** x + 9j
'''


def found(path, text):
    return [(c.literal.name, c.value) for c in TunableCode.of({path: text}).constants.values()]


def test_python_constants_are_found_with_their_names():
    assert found("a.py", PYTHON) == [
        ("RATE", -0.0015),
        ("LOW", 1000),
        ("HIGH", 0.5),
        ("WEIGHTS[0]", 0.1),
        ("WEIGHTS[1]", 0.2),
        ("depth", 4),
        ("scale", 2.5),
        ("cut", 7),
        ("", 3.5),
    ]


# In every sample, a 9 is a number that must be left alone.
@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        (
            "a.cpp",
            '#include <x9.h>\n#define N 64\n/* 9\n9 */ float k = -0.5f; // 9\nauto s = R"x(" 9)x"; char c = \'"\';\n'
            'int m = 0x9F, o = 099, b = 9\'999; puts("\\" 9"); y = v9[9]-2.5e-3;',
            [("N", 64), ("k", -0.5), ("", 0.0025)],
        ),
        (
            "a.rs",
            'const K: f64 = 1.5_f64; /* /* 9 */ 9 */ fn f<\'a>(t: &\'a T) { for i in 2..30 { t.9; r#"" 9"#; } }',
            [("K", 1.5), ("", 2), ("", 30)],
        ),
        (
            "a.js",
            "const r = /9'[/]9/; let a = b / 4 / c, s = `9\n9`, o = {gain: 0.3, t: '9'};",
            [("", 4), ("gain", 0.3)],
        ),
        ("a.go", "var rate float64 = 0.1\nn := 12\ns := `9\\`\nm := 3", [("rate", 0.1), ("n", 12), ("m", 3)]),
        ("a.R", "alpha <- 0.5 # 9\nn<-3L", [("alpha", 0.5), ("n", 3)]),
        ("a.lua", "--[[ 9\n9 ]] x = 2.5 -- 9", [("x", 2.5)]),
        ("a.sh", "N=4 # 9\ncat <<END\nM=9\nEND\ntrain --lr 0.01 9>&9 $9 'K=9'", [("N", 4), ("lr", 0.01)]),
        (
            "a.yaml",
            "lr: 1.0e-3 # 9\nname: it's run 9\nday: 2029-09-09\nat: 9:59\nv: 9.9.9\ntext: |\n  k: 9\n\n  9\n"
            "prose: 9, 9, 9\nsizes: [16, 32]\nq: '9'\nlist:\n  - -2\n  - note: >\n      9\n    w: 3\n9: x\n",
            [("lr", 0.001), ("sizes[0]", 16), ("sizes[1]", 32), ("", -2), ("w", 3)],
        ),
        ("a.toml", 'a = 0.5\nb = """\nc = 9\n"""\nd = 1999-09-09\ne = { f = 2 }\n', [("a", 0.5), ("f", 2)]),
        ("a.json", '{"a":0.5, "b 9": "9", "seed": 9, "c": [\n  -2,\n  3\n]}', [("a", 0.5), ("", -2), ("", 3)]),
        ("a.ini", "[s9]\n; k = 9\nsize = 20\nhost = 9.9.9.9\n", [("size", 20)]),
    ],
)
def test_other_languages_give_only_real_numbers(path, text, expected):
    assert found(path, text) == expected


def test_an_edit_changes_only_its_number():
    program = TunableCode.of({"a.py": PYTHON, "b.c": "float k = 0.5f;"})
    keys = {constant.label: key for key, constant in program.constants.items()}
    assert program.edits({keys["RATE"]: 1e-5, keys["LOW"]: 1200.0}) == {
        "a.py": PYTHON.replace("-1.5e-3", "1.0e-05").replace("1_000", "1200")
    }
    assert program.edits({keys["k"]: 2}) == {"b.c": "float k = 2.0f;"}


def test_a_minus_sign_is_allowed_only_where_it_negates_the_number():
    program = TunableCode.of({"a.c": "a = 1.5; b = c-2.5;", "b.py": "x = 3.5 ** y"})
    assert [constant.literal.signed for constant in program.constants.values()] == [True, False, False]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.floats(-1e30, 1e30))
def test_keys_survive_new_values(value):
    program = TunableCode.of({"a.py": PYTHON})
    values = {key: value if c.literal.signed else abs(value) for key, c in program.constants.items()}
    values = {key: round(v) % 1000 if program.constants[key].literal.integer else v for key, v in values.items()}
    edited = program.edits(values)
    ast.parse(edited["a.py"].encode())
    assert {key: c.value for key, c in TunableCode.of(edited).constants.items()} == values


def test_keys_survive_edits_to_other_lines():
    before, after = TunableCode.of({"a.py": "A = 1.5\nf(2.5)"}), TunableCode.of({"a.py": "g(7.5)\nA = 3.5\nf(2.5)"})
    assert before.constants.keys() < after.constants.keys()


def test_labels_are_single_distinct_words():
    program = TunableCode.of({"my file.py": 'f(k=1.5, d={"a b\\n": 2})\nf(3, 4, k=5)'})
    labels = [constant.label for constant in program.constants.values()]
    assert labels == ["k@my_file.py:1", "a_b_", "my_file.py:2", "my_file.py:2#2", "k@my_file.py:2#3"]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text("019.e-_ \n\r\"'`/*#[]=:,\\|x٣²", max_size=30), st.sampled_from([".py", *source.DIALECTS]))
def test_any_text_is_read_without_error(text, suffix):
    for constant in TunableCode.of({f"a{suffix}": text}).constants.values():
        assert float(text[constant.literal.start : constant.literal.end].replace("_", "")) == constant.value


def test_tests_vendored_code_data_and_odd_files_are_skipped(tmp_path):
    skipped = ["tests/a.py", "test_a.py", "a_test.go", "vendor/a.c", "data/a.py", ".venv/a.py", "pyproject.toml"]
    for name in ["src/main.py", "README.md", *skipped]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x = 1.5\n")
    (tmp_path / "table.json").write_text(str([0.5] * 500))
    (tmp_path / "broken.py").write_text("x = (1.5")
    (tmp_path / "binary.c").write_bytes(b"x = 1.5; \xff")
    (tmp_path / "link.py").symlink_to("src/main.py")
    os.mkfifo(tmp_path / "pipe.py")
    assert list(TunableCode.read(tmp_path).files) == ["src/main.py"]
