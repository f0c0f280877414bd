import json
import re
import tomllib
from dataclasses import replace

import pytest

from coral_mcp.agents.brands import brand_file, brand_files, load_brand, read_brand
from coral_mcp.agents.launch import AgentOptions, LaunchEnvironment, plan_launch
from coral_mcp.errors import CoralError
from coral_mcp.store.agents import Agent

TRICKY = """--help {{ model_key }} {% raw %} ${HOME} $(id) "' \\"""
WHERE = LaunchEnvironment("/home", "/work", "/tmp", "http://127.0.0.1:1/mcp", "http://127.0.0.1:2", "placeholder")


def agent(model=None, conversation=None):
    return Agent("one", "secret-token", "task", True, "claude-code", model, "starting", "", conversation, 0, None)


def test_every_bundled_brand_loads_and_an_installed_one_pins_its_version():
    brands = {name: load_brand(name) for name in brand_files()}
    assert {"claude-code", "tuner"} <= set(brands)
    for brand in brands.values():
        assert all(f"{brand.package}@{brand.version}" in " ".join(each.install) for each in brand.programs)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("start: ['{{ promt }}']", r"brand.yaml:3: .*Did you mean 'prompt'"),
        ("start: ['{{ prompt']", r"brand.yaml:3: .*not a valid Jinja"),
        ("skills: ../elsewhere", r"brand.yaml:3: .*relative to the agent's home"),
        ("files: {/etc/passwd: x}", r"brand.yaml:3: .*relative to the agent's home"),
        ("guest: tuner", "either 'command' or 'guest'"),
    ],
)
def test_a_fault_in_a_brand_file_is_named(tmp_path, line, advice):
    (tmp_path / "brand.yaml").write_text(f"description: Mine\ncommand: mine\n{line}\n")
    with pytest.raises(CoralError, match=advice):
        read_brand(tmp_path / "brand.yaml")


def test_a_brands_keywords_can_have_any_letter_case(tmp_path):
    source = brand_file("codex").read_text().replace("events: codex", "events: Codex")
    (tmp_path / "mine.yaml").write_text(re.sub(r"(?m)^interrupt:.*", "", source) + "interrupt: SigInt\n")
    brand = read_brand(tmp_path / "mine.yaml")
    assert (brand.events, brand.interrupt) == ("codex", "SIGINT")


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


@pytest.mark.parametrize("name", ["claude-code", "codex", "gemini", "opencode"])
@pytest.mark.parametrize("web", [False, True])
def test_a_brands_files_stay_well_formed_whatever_its_paths_and_model_hold(name, web):
    where = replace(WHERE, home=f"/{TRICKY} 🪸", workspace=f"/{TRICKY} 🪸", web=web)
    launch = plan_launch(load_brand(name), agent(model=TRICKY), where, TRICKY, TRICKY)
    readers = {"json": json.loads, "toml": tomllib.loads}
    assert [read(content) for path, content in launch["files"].items() if (read := readers.get(path[-4:]))]
    assert launch["argv"][-1].endswith(TRICKY)


@pytest.mark.parametrize("web", [False, True])
def test_claude_code_has_its_web_search_only_with_the_web(web):
    launch = plan_launch(load_brand("claude-code"), agent(), replace(WHERE, web=web), "", "")
    assert ("WebSearch" in str(launch["argv"])) is web


def test_an_agents_options_are_text_and_come_before_its_prompt():
    options = AgentOptions(arguments=(TRICKY,), env={"MINE": TRICKY, "CORAL_TOKEN": "x"}, values={"output_tokens": "7"})
    launch = plan_launch(load_brand("opencode"), replace(agent("m"), options=options.stored()), WHERE, "Go.", "")
    assert launch["argv"][-3:] == [TRICKY, "--", "Go."]
    assert (launch["env"]["MINE"], launch["env"]["CORAL_TOKEN"]) == (TRICKY, "secret-token")
    assert '"output": 7}' in launch["files"]["/home/.config/opencode/opencode.json"]


def test_the_proxy_variables_leave_loopback_out():
    env = plan_launch(load_brand("codex"), agent(), replace(WHERE, proxy_url="http://127.0.0.1:3"), "", "")["env"]
    assert env["https_proxy"] == env["HTTP_PROXY"] == "http://127.0.0.1:3"
    assert "127.0.0.1" in env["NO_PROXY"].split(",")
