import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral_mcp.agents.population import Member, parse_agents
from coral_mcp.errors import CoralError


@pytest.mark.parametrize(
    ("written", "members"),
    [
        ("claude-code/opus:2,tuner", [Member("claude-code", "opus")] * 2 + [Member("tuner")]),
        (" Tuner:2 , ", [Member("tuner")] * 2),
        ("claude-code/org/model:7b", [Member("claude-code", "org/model:7b")]),
        ("claude-code/model-v1:0", [Member("claude-code", "model-v1:0")]),
        ("claude-code/model:7:2", [Member("claude-code", "model:7")] * 2),
    ],
)
def test_only_a_final_positive_integer_is_a_count(written, members):
    assert parse_agents(written) == members


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        (" , ", "names no agent"),
        (":2", "names no brand"),
        ("claude:2", "Did you mean 'claude-code'"),
        ("tuner:0", "above 0"),
        ("claude-code:2/opus", "must come last"),
        ("tuner/opus", "uses none"),
        ("claude-code/:2", "no model name"),
        ("claude-code/--help", "no model name"),
        ("tuner:" + "9" * 5000, "limit of 256"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_population_is_refused_with_the_fix(written, advice):
    with pytest.raises(CoralError, match=advice):
        parse_agents(written)


@given(st.lists(st.sampled_from(["tuner", "claude-code", ":", "/", ",", "2", "0", "\n", "²", "..", "\0"])))
def test_any_text_gives_known_brands_or_a_clear_error(parts):
    try:
        members = parse_agents("".join(parts))
    except CoralError:
        return
    assert {member.brand for member in members} in ({"tuner"}, {"claude-code"}, {"tuner", "claude-code"})
