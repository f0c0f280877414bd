import json
import re
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from coral_mcp.agents.formats import PARSERS
from coral_mcp.agents.transcript import TranscriptEntry
from coral_mcp.gateway.meter import ReportedUsage

claude = PARSERS["claude"]

WORDS = st.sampled_from(
    [
        "type",
        "text",
        "content",
        "message",
        "system",
        "subtype",
        "init",
        "assistant",
        "tool_use",
        "tool_result",
        "result",
    ]
)
VALUES = st.recursive(
    WORDS | st.none() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner),
    max_leaves=6,
)


def test_an_api_failure_is_an_error_although_its_subtype_says_success():
    line = json.dumps({"type": "result", "subtype": "success", "is_error": True, "result": "Invalid API key"})
    assert claude(line) == [TranscriptEntry("error", "Invalid API key")]


def test_a_failed_tool_result_keeps_its_text_and_names_its_images():
    content = [{"type": "text", "text": "No."}, {"type": "image", "source": {"data": "AAAA"}}]
    block = {"type": "tool_result", "content": content, "is_error": True}
    line = json.dumps({"type": "user", "message": {"content": [block]}})
    assert claude(line) == [TranscriptEntry("tool_result", "No.\n[image]", failed=True)]


@given(st.builds(lambda block: json.dumps({"type": "user", "message": {"content": [block]}}), VALUES) | st.text())
@example("[" * 100_000)
@example("1" * 5000)
def test_a_forged_line_gives_nothing_but_text(line):
    assert all(isinstance(entry.text, str) for entry in claude(line))


FIGURES = {"inputTokens": 70, "outputTokens": 10, "cacheReadInputTokens": 30}
USED = {
    "claude": {"type": "result", "total_cost_usd": 0.5, "modelUsage": {"a": FIGURES, "b": FIGURES}},
    "codex": {"type": "turn.completed", "usage": {"input_tokens": 100, "cached_input_tokens": 30, "output_tokens": 10}},
    "gemini": {
        "type": "result",
        "stats": {"total_tokens": 115, "input_tokens": 100, "cached": 30, "output_tokens": 10},
    },
    "opencode": {
        "type": "step_finish",
        "part": {"cost": 0, "tokens": {"input": 70, "output": 10, "reasoning": 5, "cache": {"read": 30}}},
    },
}


@pytest.mark.parametrize(
    ("events", "usage"),
    [
        ("claude", ReportedUsage(140, 20, 60, cost=0.5, cumulative=True)),
        ("codex", ReportedUsage(70, 10, 30, cumulative=True)),
        ("gemini", ReportedUsage(70, 15, 30)),
        ("opencode", ReportedUsage(70, 15, 30)),
    ],
)
def test_usage_counts_each_token_once(events, usage):
    assert [entry.usage for entry in PARSERS[events](json.dumps(USED[events]))] == [usage]


@pytest.mark.parametrize("events", USED)
@pytest.mark.parametrize("forged", ["NaN", "-5", "1e999", "9" * 400, '"7"', "[]", "null"], ids=lambda each: each[:5])
def test_a_forged_figure_counts_as_none(events, forged):
    line = re.sub(r"(?<=: )[\d.]+", forged, json.dumps(USED[events]))
    assert all(replace(entry.usage, cumulative=False) == ReportedUsage() for entry in PARSERS[events](line))


@pytest.mark.parametrize(
    ("events", "event", "status"),
    [
        ("claude", {"type": "result", "is_error": True, "api_error_status": 401}, 401),
        ("codex", {"type": "turn.failed", "error": {"message": "unexpected status 401 Unauthorized: No"}}, 401),
        ("codex", {"type": "error", "message": "exceeded retry limit, last status: 429 Too Many Requests"}, 429),
        ("codex", {"type": "error", "message": "It read 404 files"}, None),
        ("gemini", {"type": "result", "status": "error", "error": {"message": '[API Error: {"code":404}]'}}, 404),
        ("opencode", {"type": "error", "error": {"name": "APIError", "data": {"statusCode": 429}}}, 429),
    ],
)
def test_a_failure_carries_its_http_status(events, event, status):
    assert [(entry.kind, entry.status) for entry in PARSERS[events](json.dumps(event))] == [("error", status)]
