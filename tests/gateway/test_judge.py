"""The judge on each kind of provider. Requests go to a server on loopback."""

import json

import pytest

from coral_mcp.errors import CoralError
from coral_mcp.gateway.judge import judge_for
from coral_mcp.gateway.prices import Prices
from coral_mcp.store.settings import Budget
from coral_mcp.task import scaffold
from coral_mcp.task.load import load_task
from coral_mcp.task.spec import JudgeSpec
from tests.support import clouds, runs
from tests.support.gateways import http_server, new_store, without_proxies
from tests.support.live import live_run

pytestmark = pytest.mark.anyio

SECRET, OTHER = "made-up-secret-key", "made-up-key-that-must-not-be-billed"
CLAUDE, GPT = JudgeSpec(api="anthropic", model="claude-sonnet-5-6"), JudgeSpec(api="openai", model="gpt-4o")
BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": "URL", "AWS_REGION": "eu-west-1"}
BEDROCK |= {"AWS_ACCESS_KEY_ID": "AKIAJUDGE", "AWS_SECRET_ACCESS_KEY": SECRET}
INVOKE = "/model/eu.anthropic.claude-sonnet-5-6/invoke"
VERTEX = {"CLAUDE_CODE_USE_VERTEX": "1", "ANTHROPIC_VERTEX_BASE_URL": "URL/v1", "ANTHROPIC_VERTEX_PROJECT_ID": "acme"}
CODEX_CONFIG = """
    model_provider = "work"
    [model_providers.work]
    name = "work"
    base_url = "URL/work"
    env_key = "WORK_KEY"
"""
# The judge, the shell's variables, files in the home, and the path and header that must arrive.
SET_UPS = {
    "bedrock": (CLAUDE, BEDROCK | {"ANTHROPIC_API_KEY": OTHER}, {}, INVOKE, None),
    "bedrock-in-settings": (CLAUDE, {}, {".claude/settings.json": json.dumps({"env": BEDROCK})}, INVOKE, None),
    "bedrock-in-settings-beside-a-key": (
        CLAUDE,
        {"ANTHROPIC_API_KEY": OTHER, "ANTHROPIC_BASE_URL": "URL"},
        {".claude/settings.json": json.dumps({"env": BEDROCK})},
        INVOKE,
        None,
    ),
    "vertex": (
        CLAUDE,
        VERTEX | {"CLOUD_ML_REGION": "global", "GOOGLE_APPLICATION_CREDENTIALS": "HOME/account.json"},
        {},
        "/v1/projects/acme/locations/global/publishers/anthropic/models/claude-sonnet-5-6:rawPredict",
        ("authorization", f"Bearer {clouds.GOOGLE_TOKEN}"),
    ),
    "foundry": (
        CLAUDE,
        {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_BASE_URL": "URL/a", "ANTHROPIC_FOUNDRY_API_KEY": SECRET},
        {},
        "/a/v1/messages",
        ("x-api-key", SECRET),
    ),
    "own-key": (
        CLAUDE,
        BEDROCK | {"CORAL_JUDGE_API_KEY": SECRET, "CORAL_JUDGE_BASE_URL": "URL/own"},
        {},
        "/own/v1/messages",
        ("x-api-key", SECRET),
    ),
    "no-key": (
        CLAUDE,
        {"ANTHROPIC_BASE_URL": "URL", "CLAUDE_CODE_OAUTH_TOKEN": OTHER},
        {},
        "/v1/messages",
        ("x-api-key", None),
    ),
    "azure": (
        GPT,
        {"AZURE_OPENAI_ENDPOINT": "URL", "AZURE_OPENAI_API_KEY": SECRET},
        {},
        "/openai/v1/chat/completions",
        ("api-key", SECRET),
    ),
    "codex-settings": (
        GPT,
        {"WORK_KEY": SECRET},
        {".codex/config.toml": CODEX_CONFIG},
        "/work/responses",
        ("authorization", f"Bearer {SECRET}"),
    ),
}


def answer(request):
    usage, text = {"input_tokens": 900, "output_tokens": 70}, "7"
    if request.path == "/google-token":
        request.reply({"access_token": clouds.GOOGLE_TOKEN, "expires_in": 3600, "token_type": "Bearer"})
    elif request.path.endswith("/completions"):
        usage = {"prompt_tokens": 900, "completion_tokens": 70}
        request.reply({"choices": [{"message": {"content": text}}], "usage": usage})
    elif request.path.endswith("/responses"):
        message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
        request.reply({"output": [{"type": "reasoning"}, message], "error": None, "usage": usage})
    else:
        request.reply({"type": "message", "content": [{"type": "text", "text": text}], "usage": usage})


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    without_proxies(monkeypatch)
    for name, value in (clouds.NO_METADATA | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    with http_server(answer) as server:
        yield server


@pytest.mark.parametrize("name", SET_UPS)
async def test_the_judge_uses_the_provider_that_is_set_up_even_past_the_cap(tmp_path, monkeypatch, endpoint, name):
    spec, env, files, path, header = SET_UPS[name]
    for variable, value in env.items():
        monkeypatch.setenv(variable, value.replace("URL", endpoint.url).replace("HOME", str(tmp_path)))
    runs.write_files(tmp_path, {file: text.replace('"URL', f'"{endpoint.url}') for file, text in files.items()})
    if name == "vertex":
        (tmp_path / "account.json").write_text(clouds.service_account(endpoint.url))
    with new_store(tmp_path) as store:
        store.settings.budget = Budget(max_cost=1e-6)
        judge = judge_for(store, spec)
        assert [await judge.ask("Be strict.", "How good?") for _ in range(2)] == ["7", "7"]
        (spent,) = store.spend.subtotals(in_flight=True)
    assert (spent.brand, spent.charge.tokens.input, spent.charge.estimated) == ("judge", 1800, False)
    assert spent.charge.cost > 1e-6
    request = endpoint.seen[-1]
    headers, body = {name.lower(): value for name, value in request.headers.items()}, json.loads(request.body)
    assert (request.path, OTHER in str(headers), "Be strict." in str(body)) == (path, False, True)
    assert ("anthropic_version" in body) == ("model" not in body) == name.startswith(("bedrock", "vertex"))
    if header:
        assert headers.get(header[0]) == header[1]
    else:
        signer = clouds.signer_of(clouds.Seen(request.path, headers, request.body), {"AKIAJUDGE": SECRET})
        assert signer == ("AKIAJUDGE", "eu-west-1", "bedrock")


def test_the_judge_never_uses_a_subscription(tmp_path, monkeypatch, endpoint):
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", SECRET)
    with new_store(tmp_path) as store, pytest.raises(CoralError, match="export ANTHROPIC_API_KEY"):
        judge_for(store, CLAUDE)


@pytest.mark.parametrize(
    ("status", "error", "fix"),
    [
        (404, {"type": "not_found_error", "message": "It was retired."}, "grader.judge.model"),
        (200, {"type": "billing_error", "message": "Top up."}, "Add credit"),
    ],
)
async def test_a_judge_that_cannot_recover_pauses_the_run_at_once(tmp_path, monkeypatch, endpoint, status, error, fix):
    monkeypatch.setenv("CORAL_JUDGE_BASE_URL", endpoint.url)
    grade = "def grade(submission): return float(submission.judge('How good?'))"
    async with live_run(tmp_path, grade=grade, grader={"judge": {"api": "anthropic", "model": CLAUDE.model}}) as live:
        endpoint.answer = lambda request: request.reply({"type": "error", "error": error}, status)
        assert (await (await live.join("ann")).score(2))["status"] == "grader_error"
        assert (live.store.settings.state, len(endpoint.seen)) == ("paused", 2)
        assert any(error["message"] in each.text and fix in each.text for each in live.store.events.after(0))


def test_the_rubric_templates_judge_has_a_price_and_is_not_the_retired_one(tmp_path):
    model = load_task(str(scaffold.from_template(tmp_path, "rubric").folder)).spec.grader.judge.model
    assert Prices({}).knows(model)
    assert model != "claude-sonnet-4-5"
