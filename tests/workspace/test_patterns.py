"""`.gitignore` patterns, against git itself."""

import random
import subprocess

from coral_mcp.workspace.ignore import IgnorePatterns
from tests.support.runs import write_files

PARTS = ["a", "b", "*", "**", "*.x", "a*", "*a*", "?", "[ab]", "[^a]", "[!b].x", "\\*", "\\#c", "b  ", "c\\ "]
NAMES = ["a.x", "b.x", "c", "*", "#c", "c ", "ba"]
FILES = [f"{folder}{name}" for folder in ("", "a/", "b/", "a/a/", "a/b/", "b/a/b/") for name in NAMES]


def test_patterns_ignore_what_git_ignores(tmp_path):
    dice, expected, sources = random.Random(1), set(), {}
    for case in range(80):
        lines = [
            dice.choice(["", "", "!", "/", "#"])
            + "/".join(dice.choices(PARTS, k=dice.randint(1, 3)))
            + dice.choice(["", "", "/"])
            for _ in range(4)
        ]
        sources[case] = "\n".join(lines)
        write_files(tmp_path / str(case), {".gitignore": sources[case].encode()})
        patterns = IgnorePatterns(sources[case])
        expected |= {f"{case}/{path}" for path in FILES if patterns.ignores(path)}
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    asked = "\0".join(f"{case}/{path}" for case in sources for path in FILES)
    command = ["git", "-c", "core.excludesFile=/dev/null", "check-ignore", "-z", "--stdin"]
    ignored = subprocess.check_output(command, input=asked, cwd=tmp_path, text=True)
    assert set(ignored.split("\0")[:-1]) == expected


def test_a_broken_pattern_does_no_harm():
    patterns = IgnorePatterns("[\n[z-a]\n\\\n/\n!\n//\n*.log")
    assert (patterns.ignores("a.log"), patterns.ignores("a")) == (True, False)


def test_many_wildcards_work_and_do_not_hang():
    patterns = IgnorePatterns("*a" * 30 + "b\n" + "**/*a*/" * 15 + "c/*")
    assert patterns.ignores("a" * 250) is False
    assert patterns.ignores("/".join(["a" * 20] * 47)) is False
    assert patterns.ignores("a" * 250 + "b")
