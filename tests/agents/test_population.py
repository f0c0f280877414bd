import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral_mcp.agents.brands import load_brand
from coral_mcp.agents.population import AgentSpec, parse_agents
from coral_mcp.errors import CoralError
from tests.support import runs
from tests.support.backends import require


@pytest.mark.parametrize(
    ("written", "members"),
    [
        ("claude-code/opus:2,tuner", [AgentSpec("claude-code", "opus")] * 2 + [AgentSpec("tuner")]),
        (" Tuner:2 , ", [AgentSpec("tuner")] * 2),
        ("claude-code/org/model:7b", [AgentSpec("claude-code", "org/model:7b")]),
        ("claude-code/model-v1:0", [AgentSpec("claude-code", "model-v1:0")]),
        ("claude-code/model:7:2", [AgentSpec("claude-code", "model:7")] * 2),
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
        ("claude-code/:2", "not a valid model name"),
        ("claude-code/--help", "not a valid model name"),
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


def population(folder, text):
    files = {"mine.yaml": "description: Mine\ncommand: sh\n", "population.yaml": text}
    return str(runs.write_files(folder, files) / "population.yaml")


def test_a_population_file_gives_each_agent_its_model_persona_and_options(tmp_path):
    text = """\
        agents:
          - {brand: opencode, model: qwen3:8b, count: 2, options: {values: {context_tokens: 32000}}}
          - {brand: codex, name: sceptic, persona: "Doubt {{ all }}."}
          - brand: mine.yaml
    """
    first, second, sceptic, mine, tuner = parse_agents(f"{population(tmp_path, text)},tuner")
    assert first == second == AgentSpec("opencode", "qwen3:8b", options='{"values":{"context_tokens":"32000"}}')
    assert sceptic == AgentSpec("codex", load_brand("codex").default_model, "Doubt {{ all }}.", name="sceptic")
    assert (mine.brand, mine.file, tuner.brand) == ("mine", tmp_path / "mine.yaml", "tuner")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("{brand: codx}", ":3: .*Did you mean 'codex'"),
        ("{brand: codex, persnoa: x}", ":3: .*Did you mean 'persona'"),
        ("{brand: codex, name: a, count: 2}", ":3: A name is for one agent"),
        ("{brand: codex, name: ../up}", ":3: .*is not a valid agent name"),
        ("{brand: codex, name: FIRST}", "Two agents are named 'first'"),
        ("{brand: tuner, persona: Bold}", ":3: tuner takes no persona"),
        ("{brand: opencode, model: m, options: {values: {context: 1}}}", ":3: opencode has no value 'context'"),
        ("{brand: absent.yaml}", ":3: Cannot read .*absent.yaml"),
    ],
)
def test_a_fault_in_a_population_file_is_named(tmp_path, line, advice):
    with pytest.raises(CoralError, match=advice):
        parse_agents(population(tmp_path, f"agents:\n  - {{brand: tuner, name: first}}\n  - {line}\n"))


@pytest.mark.full
def test_a_users_brand_needs_no_python_and_its_run_resumes_without_the_file(tmp_path):
    require("bubblewrap")
    brand = """\
        description: Writes down its prompt
        command: sh
        arguments: [-c, 'printf "%s" "$1" >> ~/prompts; echo started | tee -a ~/starts; exec sleep 100', sh]
        start: ["{{ model }} {{ prompt }}"]
    """
    runs.write_files(tmp_path, {"My-CLI.yaml": brand})
    runs.write_task(tmp_path / "task")
    home, flags = tmp_path / "run/homes/my-cli-1", ["--run-dir=run", "--sandbox=bubblewrap"]
    with runs.started("run", "task", *flags, "--agents=./My-CLI.yaml/big:1", cwd=tmp_path):
        runs.eventually((home / "starts").exists)
    assert (home / "prompts").read_text().startswith("big ")
    assert "Return a large number." in (home / "prompts").read_text()
    (tmp_path / "My-CLI.yaml").unlink()
    with runs.started("resume", "run", cwd=tmp_path):
        runs.eventually(lambda: (home / "starts").read_text().split() == ["started"] * 2)


def test_every_bundled_cli_can_be_named_without_a_model():
    members = parse_agents("claude-code/opus:2,codex:1,gemini:1,opencode:1,tuner")
    assert [bool(member.model) for member in members] == [True] * 5 + [False]


def test_a_population_file_is_found_whatever_its_path_holds(tmp_path):
    file = tmp_path / "my teams.yaml" / "a, b.YAML"
    file.parent.mkdir()
    file.write_text("agents: [{brand: Tuner, count: '2'}]")
    assert [member.brand for member in parse_agents(str(file))] == ["tuner", "tuner"]
