"""A spawned OpenCode takes PROVIDER/MODEL as the bare CLI does, and never holds the provider's secret."""

import json

import pytest

from coral_mcp.agents.brands import load_brand
from coral_mcp.agents.images import credential_for
from coral_mcp.agents.population import parse_agents
from coral_mcp.errors import CoralError
from tests.support import runs
from tests.support.clis import coral, require_cli
from tests.support.clouds import GOOGLE_TOKEN, service_account, signer_of
from tests.support.routers import ROUTER_COST, SECRET, at, banner, model_of, router, run_to_the_cap

full = pytest.mark.full
CONFIG, AUTH = ".config/opencode/opencode.json", ".local/share/opencode/auth.json"
CACHE = ".cache/opencode/models.json"
BEARER, OTHER = ("authorization", f"Bearer {SECRET}"), "https://other.example/v1"
PRICE = at(2, 10)  # Of gpt-6.1-sol and claude-sonnet-5-5 alike.
GEMINI, GEMINI_PRICE = "gemini-3.1-pro-preview", at(2, 12)


def config(name, entry=None, **options):
    return {CONFIG: json.dumps({"provider": {name: {"options": options} | (entry or {})}})}


def saved(name, **entry):
    return {AUTH: json.dumps({name: entry or {"type": "api", "key": SECRET}})}


@pytest.fixture
def server():
    with router() as server:
        yield server


CASES = {
    "Anthropic": (
        *("anthropic/claude-sonnet-5-5", saved("anthropic"), {"ANTHROPIC_BASE_URL": "URL"}),
        *("/v1/messages", ("x-api-key", SECRET), PRICE),
    ),
    "Google": (
        *(f"google/{GEMINI}", config("google", baseURL="URL/v1beta"), {"GOOGLE_GENERATIVE_AI_API_KEY": SECRET}),
        *(f"/v1beta/models/{GEMINI}:streamGenerateContent?alt=sse", ("x-goog-api-key", SECRET), GEMINI_PRICE),
    ),
    "OpenRouter": (
        "openrouter/openai/gpt-6-sol",
        config(
            "openrouter",
            {"models": {"openai/gpt-6-sol": {"options": {"provider": {"order": ["azure"]}}}}},
            baseURL="URL/api/v1",
        ),
        *({"OPENROUTER_API_KEY": SECRET}, "/api/v1/chat/completions", BEARER, ROUTER_COST),
    ),
    "Azure": (
        *("azure/gpt-6.1-sol", config("azure", baseURL="URL/openai/v1"), {"AZURE_API_KEY": SECRET}),
        *("/openai/v1/responses", ("api-key", SECRET), PRICE),
    ),
    "Azure by its address": (
        *("gpt-6.1-sol", {}, {"OPENAI_BASE_URL": "URL/openai?api-version=preview", "OPENAI_API_KEY": SECRET}),
        *("/openai/responses?api-version=preview", ("api-key", SECRET), PRICE),
    ),
    "LiteLLM": (
        "team/coder",
        config(
            "team",
            {"models": {"coder": {"id": "fast-coder", "cost": {"input": 1, "output": 3}}}},
            baseURL="URL/v1",
            apiKey="{file:key}",
        )
        | {".config/opencode/key": SECRET},
        *({}, "/v1/chat/completions", BEARER, at(1, 3)),
    ),
    "Ollama": (
        *("ollama/qwen3:8b", config("ollama", baseURL="URL/v1"), {}),
        *("/v1/chat/completions", ("authorization", None), 0),
    ),
}


@full
@pytest.mark.parametrize("case", CASES)
def test_a_provider_gets_its_address_and_header_and_is_metered(tmp_path, server, case):
    model, files, env, path, (header, value), cost = CASES[case]
    seen = run_to_the_cap(tmp_path, server, f"opencode/{model}", cost, files=files, env=env)
    assert (seen.path, seen.headers.get(header)) == (path, value)


@full
def test_a_model_with_a_slash_goes_whole_to_a_base_url_that_has_only_chat_completions(tmp_path, server):
    env, flags = {"CORAL_OPENCODE_BASE_URL": "URL/v1"}, ["--price=org/local:7b=2,10"]
    seen = run_to_the_cap(tmp_path, server, "opencode/org/local:7b", PRICE, env=env, flags=flags)
    assert (seen.path, model_of(seen)) == ("/v1/chat/completions", "org/local:7b")
    assert "authorization" not in seen.headers


@full
@pytest.mark.parametrize(
    ("model", "path", "service"),
    [
        ("global.anthropic.claude-sonnet-5-5", "/model/global.anthropic.claude-sonnet-5-5/converse-stream", "bedrock"),
        ("openai.gpt-6.1-sol", "/responses", "bedrock-mantle"),
    ],
)
def test_bedrock_requests_are_signed_on_the_host(tmp_path, server, model, path, service):
    env = {"AWS_ACCESS_KEY_ID": "AKIAMINE", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-west-2"}
    files, cost = config("amazon-bedrock", endpoint="URL"), PRICE if service == "bedrock" else at(2.2, 11)
    seen = run_to_the_cap(tmp_path, server, f"opencode/amazon-bedrock/{model}", cost, files=files, env=env)
    assert (seen.path, signer_of(seen, {"AKIAMINE": SECRET})) == (path, ("AKIAMINE", "us-west-2", service))


@full
@pytest.mark.parametrize(
    ("model", "base", "path"),
    [
        (GEMINI, "google", f"/models/{GEMINI}:streamGenerateContent?alt=sse"),
        ("claude-sonnet-5-5@default", "anthropic/models", "/claude-sonnet-5-5@default:streamRawPredict"),
    ],
)
def test_vertex_gets_a_token_from_the_hosts_google_credentials(tmp_path, server, model, base, path):
    files = config("google-vertex", baseURL=f"URL/publishers/{base}") | {"account.json": service_account(server.url)}
    env = {"GOOGLE_APPLICATION_CREDENTIALS": "host-home/account.json", "GOOGLE_CLOUD_PROJECT": "acme"}
    cost = GEMINI_PRICE if model == GEMINI else PRICE
    seen = run_to_the_cap(tmp_path, server, f"opencode/google-vertex/{model}", cost, files=files, env=env)
    assert (seen.path, seen.headers["authorization"]) == (f"/publishers/{base}{path}", f"Bearer {GOOGLE_TOKEN}")
    assert "x-goog-api-key" not in seen.headers


@full
def test_two_agents_of_one_run_use_two_providers(tmp_path, server):
    require_cli("opencode", "bubblewrap")
    runs.write_task(tmp_path / "task")
    env = {"ANTHROPIC_API_KEY": "for-anthropic", "OPENAI_API_KEY": "for-openai"}
    agents = "--agents=opencode/anthropic/claude-sonnet-5-5,opencode/openai/gpt-6.1-sol"
    with coral(tmp_path, server, "run", "task", "--sandbox=bubblewrap", "--max-cost=5", agents, env=env):
        runs.eventually(lambda: len({each.path for each in server.seen}) == 2, 120)
    keys = {(each.path, each.headers.get("x-api-key"), each.headers.get("authorization")) for each in server.seen}
    assert keys == {("/v1/messages", "for-anthropic", None), ("/v1/responses", None, "Bearer for-openai")}
    assert "opencode/anthropic/claude-sonnet-5-5 is billed to the API key in ANTHROPIC_API_KEY" in banner(tmp_path)
    assert "opencode/openai/gpt-6.1-sol is billed to the API key in OPENAI_API_KEY" in banner(tmp_path)


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def choose(model, files, env):
        runs.write_files(tmp_path, files | {"project/.git/HEAD": ""})
        monkeypatch.chdir(tmp_path / "project")
        for name, value in {"HOME": str(tmp_path), "OPENAI_API_KEY": "the-shells-key", **env}.items():
            monkeypatch.setenv(name, value)
        (member,) = parse_agents(f"opencode/{model}" if model else "opencode")
        return credential_for(member.model_choice, load_brand("opencode"), None, None)

    return choose


ANTHROPIC, OPENAI = "https://api.anthropic.com/v1", "https://api.openai.com/v1"
LISTED = {CACHE: json.dumps({"acme": {"env": ["ACME_KEY"], "api": OTHER, "models": {"m": {"id": "m"}}}})}


@pytest.mark.parametrize(
    ("model", "files", "env", "expected"),
    [
        ("anthropic/m", saved("anthropic"), {"ANTHROPIC_API_KEY": "a"}, (SECRET, ANTHROPIC, "m")),
        ("anthropic/m", saved("anthropic") | config("anthropic", apiKey="{env:K}"), {"K": "k"}, ("k", ANTHROPIC, "m")),
        ("", {CONFIG: '{"model": "anthropic/m", /* mine */}'}, {"ANTHROPIC_API_KEY": "a"}, ("a", ANTHROPIC, "m")),
        ("", saved("openai"), {}, (SECRET, OPENAI, "gpt-6.1-sol")),
        ("openai/gpt-6-sol", {}, {}, ("the-shells-key", OPENAI, "gpt-6-sol")),
        ("acme/m", LISTED, {"ACME_KEY": "a"}, ("a", OTHER, "m")),
        ("openai/gpt-oss-20b", {}, {"OPENAI_BASE_URL": OTHER}, ("the-shells-key", OTHER, "openai/gpt-oss-20b")),
        ("google/gemma", {}, {"OPENAI_BASE_URL": OTHER}, ("the-shells-key", OTHER, "google/gemma")),
        ("anthropic/m", saved("anthropic"), {"CORAL_OPENCODE_BASE_URL": OTHER}, ("", OTHER, "anthropic/m")),
        (
            *("azure/mine", {}, {"AZURE_RESOURCE_NAME": "acme", "AZURE_API_KEY": "z"}),
            ("z", "https://acme.openai.azure.com/openai/v1?api-version=v1", "mine"),
        ),
        (
            *("amazon-bedrock/m", {}, {"AWS_BEARER_TOKEN_BEDROCK": "b", "AWS_REGION": "eu-west-1"}),
            ("b", "https://bedrock-runtime.eu-west-1.amazonaws.com", "m"),
        ),
        (
            *("google-vertex/claude-m", {}, {"GOOGLE_CLOUD_PROJECT": "p", "VERTEX_LOCATION": "global"}),
            (
                "",
                "https://aiplatform.googleapis.com/v1/projects/p/locations/global/publishers/anthropic/models",
                "claude-m",
            ),
        ),
    ],
)
def test_the_key_address_and_model_follow_opencodes_precedence(choose, model, files, env, expected):
    found = choose(model, files, env)
    assert (found.key, str(found.url), found.model) == expected


@pytest.mark.parametrize(
    ("model", "files", "env", "cause"),
    [
        ("anthropic/m", {}, {}, "export ANTHROPIC_API_KEY="),
        ("acme/m", LISTED, {}, "export ACME_KEY="),
        ("absent/m", {}, {}, "no such provider"),
        ("mine/m", config("mine", baseURL=OTHER, apiKey="{env:MINE_KEY}"), {}, "export MINE_KEY="),
        ("mine/m", config("mine", {"npm": "some-sdk"}, baseURL=OTHER), {}, "some-sdk"),
        (
            "mine/m",
            config("mine", {"models": {"m": {"options": {"fallbacks": ["x"]}}}}, baseURL=OTHER),
            {},
            "fallbacks",
        ),
        ("openai/gpt-6-sol", saved("openai", type="oauth", access="t"), {}, "subscription login"),
        ("azure/m", {}, {"AZURE_API_KEY": "z"}, "export AZURE_RESOURCE_NAME="),
        ("anthropic/m", {}, {"CORAL_OPENCODE_API_KEY": "a"}, "would go to OpenAI"),
        ("", {"project/opencode.json": '{"model": "anthropic/m"}'}, {}, "export OPENCODE_CONFIG="),
        ("", {CONFIG: "{"}, {}, "not valid JSON"),
    ],
)
def test_a_set_up_that_cannot_be_carried_over_is_refused_although_another_key_is_set(choose, model, files, env, cause):
    with pytest.raises(CoralError, match=cause):
        choose(model, files, env)
