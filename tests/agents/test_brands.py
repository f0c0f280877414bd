import json

import pytest

from coral_mcp.agents.brands import brand_names, load_brand, read_brand
from coral_mcp.agents.launch import Surroundings, plan_launch, write_prompt
from coral_mcp.errors import CoralError
from coral_mcp.store.agents import Agent

TRICKY = """--help {{ model_key }} {% raw %} ${HOME} $(id) "' \\"""
WHERE = Surroundings("/home", "/work", "/tmp", "http://127.0.0.1:1/mcp", "http://127.0.0.1:2", "placeholder")


def agent(model=None, conversation=None):
    return Agent("one", "secret-token", "task", True, "claude-code", model, "starting", "", conversation, 0, None)


def test_every_bundled_brand_loads_and_an_installed_one_pins_its_version():
    brands = {name: load_brand(name) for name in brand_names()}
    assert {"claude-code", "tuner"} <= set(brands)
    for brand in brands.values():
        assert all(f"{brand.package}@{brand.version}" in " ".join(each.install) for each in brand.programs)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("start: ['{{ promt }}']", r"brand.yaml:3: .*Did you mean 'prompt'"),
        ("start: ['{{ prompt']", r"brand.yaml:3: .*no valid Jinja"),
        ("skills: ../elsewhere", r"brand.yaml:3: .*relative to the agent's home"),
        ("files: {/etc/passwd: x}", r"brand.yaml:3: .*relative to the agent's home"),
        ("guest: tuner", "either 'command' or 'guest'"),
    ],
)
def test_a_fault_in_a_brand_file_is_named(tmp_path, line, advice):
    (tmp_path / "brand.yaml").write_text(f"description: Mine\ncommand: mine\n{line}\n")
    with pytest.raises(CoralError, match=advice):
        read_brand(tmp_path / "brand.yaml")


def test_prompts_briefs_and_models_stay_text():
    launch = plan_launch(load_brand("claude-code"), agent(model=TRICKY), WHERE, TRICKY, TRICKY)
    assert launch["argv"][-3:] == [f"--model={TRICKY}", "--", TRICKY]
    assert launch["files"]["/home/.claude/CLAUDE.md"] == TRICKY
    assert json.loads(launch["files"]["/home/.claude/coral-mcp.json"])["mcpServers"]["coral"]["url"] == WHERE.mcp_url


def test_a_resume_names_the_conversation_and_keeps_the_token_off_the_command_line():
    launch = plan_launch(load_brand("claude-code"), agent(conversation="talk"), WHERE, "Go on.", None)
    assert launch["argv"][-3:] == ["--resume=talk", "--", "Go on."]
    assert all(launch["argv"])
    assert "secret-token" not in str(launch["argv"])


def test_a_brand_with_no_instruction_file_gets_the_brief_in_its_first_prompt():
    brand = load_brand("claude-code")
    assert TRICKY not in write_prompt(brand, agent(), "restarted", [], TRICKY)
    assert TRICKY in write_prompt(brand.model_copy(update={"instructions": None}), agent(), "restarted", [], TRICKY)
