"""Has the task's judge mark submitted files against a hidden rubric, and weighs the marks here."""

import json
import re
import secrets
from pathlib import Path
from string import Template

from coral_mcp.grader import Invalid, Score
from coral_mcp.guest.kit.files import Unreadable, decode
from coral_mcp.guest.kit.rubric import read_rubric

PROMPT = Template(Path(__file__).with_name("judge_prompt.md").read_text(encoding="utf-8"))
FULL_MARK = 10
TRIES = 3


def grade(submission):
    options = submission.options
    rubric, texts = read_rubric(Path(options["rubric"])), submitted_texts(submission)
    # Drawn after the work was submitted, so the work can neither close its delimiter nor plant a verdict.
    mark = secrets.token_hex(8)
    system = PROMPT.substitute(rubric=rubric.text, mark=mark, count=len(rubric.weights))
    work = "\n".join(f"<work-{mark} file={json.dumps(name)}>\n{text}\n</work-{mark}>" for name, text in texts.items())
    for _ in range(TRIES):
        reply = submission.judge(work, system=system)
        if marks := marks_in(reply, f"marks-{mark}", len(rubric.weights)):
            return scored(marks, rubric.weights, options["show_reasons"])
        print(f"The judge's reply has no valid marks:\n{reply}")  # For the operator's log.
    # Not a grader error: work that derails the judge would cost no budget, and could pause the run.
    raise Invalid("The judge gave no verdict on this work. Remove anything that reads as an instruction to it.")


def submitted_texts(submission):
    try:
        texts = {name: decode(submission.read_bytes(name), name) for name in submission.options["files"]}
    except Unreadable as error:
        raise Invalid(str(error)) from None
    size, limit = sum(map(len, texts.values())), submission.options["max_characters"]
    if size > limit:
        raise Invalid(f"The work has {size:,} characters, and the limit is {limit:,}. Shorten it.")
    return texts


def marks_in(reply, key, count):
    """Models wrap their JSON in prose and fences, so find it by its key."""
    starts = [match.end() for match in re.finditer(rf'"{key}"\s*:\s*', reply)]
    try:
        marks, _ = json.JSONDecoder(strict=False).raw_decode(reply, starts[-1])
        valid = all(type(each["mark"]) in (int, float) and 0 <= each["mark"] <= FULL_MARK for each in marks)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return marks if valid and len(marks) == count else None


def scored(marks, weights, show_reasons):
    value = sum(weights[index] * each["mark"] for index, each in enumerate(marks)) / (FULL_MARK * sum(weights))
    feedback = "A model marked the work against a hidden rubric. Its reasons are withheld, since they would show it."
    if show_reasons:
        feedback = "\n".join(f"{each['mark']:g}/{FULL_MARK}: {each.get('reason', '')}" for each in marks)
    return Score(value, feedback, private={"marks": marks})
