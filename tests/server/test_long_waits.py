"""However long a call is asked to wait, it comes back before its client gives up."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx2
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from coral_mcp.run import clients
from tests.support import runs
from tests.support.clis import KEY, allowed, coral, ran_offline, require_cli
from tests.support.live import live_run
from tests.support.scripted_model import Call, Say, ScriptedModel

pytestmark = pytest.mark.anyio

ENDLESS = {"title": "Slow", "files": [{"path": "solution.py", "content": "import time\ntime.sleep(3000)"}]}
AN_HOUR = {"wait_seconds": 3600}
PATIENT_GRADER = {"timeout": "1h"}


async def test_a_client_that_declares_its_time_out_is_answered_within_it(tmp_path):
    async with live_run(tmp_path, grader=PATIENT_GRADER) as live:
        printed = clients.invitation(live.url, live.run.invite("ann").token, None, "json")
        server = json.loads(printed)["mcpServers"]["coral"]
        assert server["headers"]["Coral-Tool-Timeout"] == "60"
        headers = server["headers"] | {"Coral-Tool-Timeout": "1"}
        async with (
            httpx2.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=60) as http,
            Client(streamable_http_client(server["url"], http_client=http)) as client,
        ):
            for tool, arguments in (("submit_attempt", ENDLESS), ("read_attempt", {"attempt": "a1"})):
                assert (await client.call_tool(tool, arguments | AN_HOUR)).structured_content["status"] == "pending"


@pytest.mark.full
async def test_a_stdio_client_with_the_usual_time_out_gets_pending(tmp_path):
    task = runs.write_task(tmp_path / "task", grader=PATIENT_GRADER)
    args = [*runs.COMMAND[1:], "serve", "--stdio", str(task), "--sandbox=process"]
    server = StdioServerParameters(command=runs.COMMAND[0], args=args, cwd=tmp_path, env=runs.environment())
    try:
        async with Client(server, client_info=types.Implementation(name="opencode", version="1")) as client:
            result = await client.call_tool("submit_attempt", ENDLESS | AN_HOUR, read_timeout_seconds=60)
    finally:
        runs.coral("stop", cwd=tmp_path)
    assert result.structured_content["status"] == "pending"


def headless(url):
    """For each CLI: what turns the last printed line from an interactive command into one on the scripted model."""
    codex = f'{{name="scripted",base_url="{url}/v1",env_key="OPENAI_API_KEY",wire_api="responses"}}'
    return {
        "claude-code": ("claude '", "ENABLE_TOOL_SEARCH=false IS_SANDBOX=1 claude -p --dangerously-skip-permissions '"),
        "codex": (
            " codex ",
            " codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox "
            f"-c mcp_servers.coral.required=true -c model_provider=scripted -c 'model_providers.scripted={codex}' ",
        ),
        "gemini": ("gemini -i", "gemini --approval-mode=yolo --model=gemini-3.1-pro-preview -p"),
        "opencode": ("opencode --prompt", "opencode run --auto --title=coral --model=scripted/m"),
    }


def home_files(url):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"m": {}}}
    return {
        ".gemini/settings.json": json.dumps({"security": {"auth": {"selectedType": "gemini-api-key"}}}),
        ".config/opencode/opencode.json": json.dumps({"provider": {"scripted": provider}}),
    }


def paste(folder, url, brand):
    (own := folder / brand).mkdir()
    env = allowed(own) | dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), KEY)
    env |= {"ANTHROPIC_BASE_URL": url, "GOOGLE_GEMINI_BASE_URL": url, "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    env |= {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"}
    runs.write_files(env["HOME"], home_files(url))
    lines = runs.coral("invite", "run", f"--name={brand}", f"--client={brand}", cwd=folder).stdout
    lines = lines.replace(*headless(url)[brand]).replace("Call the", f"You are {brand}, one of the agents. Call the")
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run(["bash", "-ec", lines], env=env, cwd=own, **options)
    assert done.returncode == 0, lines + done.stdout + done.stderr


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("brands", "spawned"), [(["gemini"], []), (["claude-code", "codex", "opencode"], ["gemini"])])
def test_real_clis_get_pending_from_an_hours_wait_whether_invited_or_spawned(request, tmp_path, brands, spawned):
    results = {}
    for brand in brands + spawned:
        require_cli(brand, "process")
    if ran_offline(request, "process"):
        return

    def script(name):
        results[name] = (yield Call("submit_attempt", ENDLESS | AN_HOUR)).result
        if name in brands:
            yield Say("Done.")

    runs.write_task(tmp_path / "task", grader=PATIENT_GRADER)
    names = [*brands, *(f"{brand}-1" for brand in spawned)]
    start = ["run", f"--agents={','.join(spawned)}"] if spawned else ["serve"]
    with (
        ScriptedModel({name: partial(script, name) for name in names}) as model,
        coral(tmp_path, model, *start, "task", "--run-dir=run", "--sandbox=process"),
        ThreadPoolExecutor(len(brands)) as threads,
    ):
        runs.eventually(lambda: "\nSandbox " in (tmp_path / "output.txt").read_text(), 240)
        pasted = []
        for brand in brands:  # They start one at a time, and wait side by side.
            pasted.append(threads.submit(paste, tmp_path, model.url, brand))
            runs.eventually(lambda brand=brand: pasted[-1].done() or brand in model.requests, 240)
        for each in pasted:
            each.result()
        runs.eventually(lambda: len(results) == len(names))
    assert all("still being graded" in result for result in results.values()), results
