"""Real Agent Client Protocol agents under `coral-mcp run`. The contract suite has what every brand must do."""

import json
import re
from pathlib import Path

import pytest

from coral_mcp.agents.brands import brand_file, load_brand
from coral_mcp.run import control
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support import runs
from tests.support.clis import KEY, coral, require_cli
from tests.support.scripted_model import Call, Say, ScriptedModel, Shell

pytestmark = pytest.mark.full

MESSAGE = "Try {{ larger }} numbers."
# Kimi Code then seems to offer the least that lets an agent resume: no HTTP for MCP, and only `session/load`.
FEWER_CAPABILITIES = """\
    const write = process.stdout.write.bind(process.stdout)
    process.stdout.write = (data, ...rest) =>
      write(Buffer.from(data).toString().replace('"http":true', '"http":false').replace('"resume":{},', ""), ...rest)
"""


def documented_brand():
    page = (Path(__file__).parents[2] / "docs/guides/brands.md").read_text()
    return next(each for each in re.findall(r"```yaml\n(.*?)```", page, re.S) if "protocol: acp" in each)


def kimi_with_fewer_capabilities():
    last = "    delete process.env.NODE_OPTIONS\n"
    return brand_file("kimi").read_text().replace(last, f"{last}{FEWER_CAPABILITIES}")


def run_script(root, agent, script, *flags, env=None):
    runs.write_task(root / "task", interrupt_after=1)
    model = ScriptedModel({f"{agent.removeprefix('./').partition('.yaml')[0].partition('/')[0]}-1": script})
    arguments = ("run", "task", "--run-dir=run", "--sandbox=bubblewrap", f"--agents={agent}", *flags)
    with model, coral(root, model, *arguments, env=env and env(model.url)):
        model.wait()
    return next(iter(model.requests.values()))


@pytest.mark.parametrize(
    ("program", "name", "write"),
    [
        ("qwen", "qwen", None),
        ("kimi", "kimi", None),
        ("kimi", "fewer", kimi_with_fewer_capabilities),
        ("gemini", "documented", documented_brand),
    ],
)
def test_an_agent_submits_is_interrupted_and_resumes_without_doubling_its_transcript(tmp_path, program, name, write):
    require_cli(program, "bubblewrap")
    folder, agent = RunFolder(tmp_path / "run"), f"{name}-1"

    def script():
        commands = yield Shell("sed -i 's/return 1/return 42/' solution.py; cat /proc/[0-9]*/cmdline | tr -d '\\0'")
        assert ("mcp_bridge" in commands.result) == (name == "fewer")
        assert "42" in (yield Call("submit_attempt", {"title": "Forty-two"})).result
        assert "Forty-two" in (yield Say("A first turn.")).text
        with Store(folder) as store:
            control.say(store, agent, MESSAGE)
        interrupted = yield Shell("python3 -c 'import time; time.sleep(100)'")
        assert "The run paused you" in interrupted.latest
        assert "A first turn." in interrupted.text
        told = yield Call("read_leaderboard")
        assert "Forty-two" in told.result
        assert told.text.count(MESSAGE) == 1

    if write:
        (tmp_path / f"{name}.yaml").write_text(write())
    model = load_brand(program).default_model or "scripted-1"
    run_script(tmp_path, f"./{name}.yaml/{model}" if write else f"{name}/{model}", script, f"--price={model}=1,1")
    entries = [json.loads(line) for line in folder.transcript(agent).read_text().splitlines()]
    assert [each["text"] for each in entries if each["kind"] == "text"].count("A first turn.") == 1
    assert len([each for each in entries if "submit_attempt" in each.get("tool", "")]) == 1
    assert len({each["text"] for each in entries if each["kind"] == "conversation"}) == 1
    assert not [each for each in entries if each["kind"] == "error"]
    with Store(folder) as store:
        assert store.db.rows("SELECT sum(cost) AS cost FROM spend")[0]["cost"] > 0
        assert write or not store.db.rows("SELECT * FROM refusals")


@pytest.mark.parametrize(("brand", "web_tool"), [("qwen", "web_fetch"), ("kimi", "FetchURL")])
def test_an_agent_finds_its_skills_and_has_its_web_tool_on_request(tmp_path, brand, web_tool):
    require_cli(brand, "bubblewrap")
    skill = json.dumps("---\nname: tuning\ndescription: Words-of-a-skill\n---\nTune it.")
    with_skill = f"\nfiles:\n  {load_brand(brand).skills}/tuning/SKILL.md: {skill}\n"
    (tmp_path / "skilled.yaml").write_text(brand_file(brand).read_text().replace("\nfiles:\n", with_skill))

    def script():
        yield Call("read_leaderboard")

    first = run_script(tmp_path, "./skilled.yaml/scripted-1", script, "--web", "--price=scripted-1=1,1")[0]
    assert "Words-of-a-skill" in first.text
    assert web_tool in first.tools.split("\n")


def qwen_settings(protocol, url):
    entry = {"id": "scripted-1", "baseUrl": url, "envKey": "MY_KEY"}
    entry["generationConfig"] = {"customHeaders": {"X-Team": "${TEAM}"}}
    settings = {"modelProviders": {protocol: [{"id": "other", "baseUrl": "http://127.0.0.1:9"}, entry]}}
    settings |= {"security": {"auth": {"selectedType": protocol}}, "model": {"name": "scripted-1"}}
    return {".qwen/settings.json": json.dumps(settings | {"env": {"MY_KEY": "the-key-of-the-settings"}})}


def kimi_settings(kind, url):
    return {
        ".kimi-code/config.toml": f"""
            default_model = "mine"
            models.mine = {{provider = "work", model = "scripted-1", max_context_size = 200000}}
            [providers.work]
            type = "{kind}"
            base_url = "{url}"
            api_key = "the-key-of-the-settings"
            custom_headers = {{X-Team = "blue"}}
        """
    }


@pytest.mark.parametrize(
    ("brand", "protocol", "base", "path"),
    [
        ("qwen", "openai", "/own/v1", "/own/v1/chat/completions"),
        ("qwen", "anthropic", "", "/v1/messages"),
        ("qwen", "gemini", "", "/v1beta/models/scripted-1:streamGenerateContent"),
        ("kimi", "openai", "/own/v1", "/own/v1/chat/completions"),
        ("kimi", "anthropic", "", "/v1/messages"),
    ],
)
def test_the_provider_and_model_in_the_clis_own_settings_are_used(tmp_path, brand, protocol, base, path):
    require_cli(brand, "bubblewrap")

    def script():
        assert "the-key-of" not in (yield Shell("env; grep -r the-key-o[f] ~")).result
        yield Call("read_leaderboard")

    def settle(url):
        runs.write_files(
            tmp_path / "host-home", {"qwen": qwen_settings, "kimi": kimi_settings}[brand](protocol, url + base)
        )
        return {"TEAM": "blue", "KIMI_MODEL_API_KEY": ""}

    first = run_script(tmp_path, brand, script, "--price=scripted-1=1,1", "--max-cost=1", env=settle)[0]
    assert (first.path.partition("?")[0], first.model, first.headers["x-team"]) == (path, "scripted-1", "blue")
    assert "the-key-of-the-settings" in str(first.headers)
    assert KEY not in str(first.headers)
    with Store(RunFolder(tmp_path / "run")) as store:
        assert store.db.rows("SELECT cost FROM spend")[0]["cost"] == pytest.approx(110e-6)
