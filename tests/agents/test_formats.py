import json

from hypothesis import example, given
from hypothesis import strategies as st

from coral_mcp.agents.formats import claude
from coral_mcp.agents.transcript import Entry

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
    assert claude(line) == [Entry("error", "Invalid API key")]


def test_a_failed_tool_result_keeps_its_text_and_names_its_images():
    content = [{"type": "text", "text": "No."}, {"type": "image", "source": {"data": "AAAA"}}]
    block = {"type": "tool_result", "content": content, "is_error": True}
    line = json.dumps({"type": "user", "message": {"content": [block]}})
    assert claude(line) == [Entry("tool_result", "No.\n[image]", failed=True)]


@given(st.builds(lambda block: json.dumps({"type": "user", "message": {"content": [block]}}), VALUES) | st.text())
@example("[" * 100_000)
@example("1" * 5000)
def test_a_forged_line_gives_nothing_but_text(line):
    assert all(isinstance(entry.text, str) for entry in claude(line))
