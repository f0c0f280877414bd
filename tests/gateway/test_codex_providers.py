"""A spawned Codex uses the provider that a bare `codex exec` would, and never holds its secret."""

import json

import pytest

from coral_mcp.agents.brands import load_brand
from coral_mcp.agents.images import credential_for
from coral_mcp.agents.population import parse_agents
from coral_mcp.errors import CoralError
from tests.support import runs
from tests.support.clouds import signer_of
from tests.support.routers import ROUTER_COST, SECRET, at, banner, model_of, router, run_to_the_cap

full = pytest.mark.full
CONFIG, AUTH = ".codex/config.toml", ".codex/auth.json"
SAVED = json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": f"{SECRET}-saved"})
LOGIN = json.dumps({"auth_mode": "chatgpt", "OPENAI_API_KEY": None, "tokens": {"access_token": f"{SECRET}-login"}})
SOL = at(2, 10)


def provider(lines, model="gpt-6.1-sol", url="URL/v1"):
    return (
        f'model = "{model}"\nmodel_provider = "mine"\n[model_providers.mine]\nname = "x"\nbase_url = "{url}"\n{lines}'
    )


@pytest.fixture
def server():
    with router() as server:
        yield server


def test_azure_gets_its_api_version_and_key_header_and_a_deployment_is_priced_as_its_model(tmp_path, server):
    lines = 'query_params = {api-version = "2025-04-01-preview"}\nenv_http_headers = {api-key = "AZURE_KEY"}'
    files = {CONFIG: provider(lines, "team-coder", "URL/openai").replace('name = "x"', 'name = "Azure"')}
    flags, env = ["--price=team-coder=gpt-6.1-sol"], {"AZURE_KEY": SECRET}
    seen = run_to_the_cap(tmp_path, server, "codex", SOL, files=files, env=env, flags=flags)
    assert (seen.path, model_of(seen)) == ("/openai/responses?api-version=2025-04-01-preview", "team-coder")
    assert (seen.headers["api-key"], seen.headers.get("authorization")) == (SECRET, None)
    assert "is billed to the API key in AZURE_KEY, for Codex's provider 'mine'" in banner(tmp_path)
    assert "OPENAI_API_KEY is not used" in banner(tmp_path)


@pytest.mark.full
def test_a_profile_chooses_openrouter_and_the_cost_is_what_it_reports(tmp_path, server):
    lines = 'env_key = "OPENROUTER_API_KEY"\nhttp_headers = {X-Title = "mine"}'
    profile = 'model_reasoning_effort = "xhigh"\n' + provider(lines, "openai/gpt-6.1-sol", "URL/api/v1")
    files = {CONFIG: 'model = "gpt-6-luna"', ".codex/routed.config.toml": profile}
    files[".codex/.env"] = f"OPENROUTER_API_KEY={SECRET}"
    agents = {"agents": [{"brand": "codex", "options": {"arguments": ["--profile", "routed"]}}]}
    runs.write_files(tmp_path, {"agents.yaml": json.dumps(agents)})
    seen = run_to_the_cap(tmp_path, server, "agents.yaml", ROUTER_COST, files=files, brand="codex")
    assert (seen.path, model_of(seen)) == ("/api/v1/responses", "openai/gpt-6.1-sol")
    assert (seen.headers["authorization"], seen.headers["x-title"]) == (f"Bearer {SECRET}", "mine")
    assert json.loads(seen.body)["reasoning"]["effort"] == "xhigh"


@full
@pytest.mark.parametrize(
    ("files", "env", "key"),
    [
        ({AUTH: SAVED}, {"CODEX_API_KEY": SECRET, "OPENAI_BASE_URL": "URL/v1"}, SECRET),
        ({AUTH: SAVED, CONFIG: 'openai_base_url = "URL/v1"'}, {}, f"{SECRET}-saved"),
        ({CONFIG: provider('env_key = "LITELLM_API_KEY"')}, {"LITELLM_API_KEY": SECRET}, SECRET),
        (
            {CONFIG: provider('auth = {command = "cat", args = ["token"], cwd = "."}'), ".codex/token": SECRET},
            {},
            SECRET,
        ),
    ],
    ids=["CODEX_API_KEY", "saved key", "LiteLLM", "Entra ID token from a command"],
)
def test_a_bearer_key_is_added_on_the_host(tmp_path, server, files, env, key):
    seen = run_to_the_cap(tmp_path, server, "codex/gpt-6.1-sol", SOL, files=files, env=env)
    assert (seen.path, seen.headers["authorization"]) == ("/v1/responses", f"Bearer {key}")


@full
@pytest.mark.parametrize(
    ("files", "env"),
    [
        ({CONFIG: 'model_provider = "ollama"'}, {"CODEX_OSS_BASE_URL": "URL/v1"}),
        ({CONFIG: 'model_provider = "vllm"\nmodel_providers.vllm = {name = "vLLM", base_url = "URL/v1"}'}, {}),
    ],
    ids=["Ollama", "vLLM"],
)
def test_a_local_server_gets_no_key_and_needs_no_price(tmp_path, server, files, env):
    seen = run_to_the_cap(tmp_path, server, "codex/openai/gpt-oss-120b", 0, files=files, env=env)
    assert (seen.path, model_of(seen)) == ("/v1/responses", "openai/gpt-oss-120b")
    assert "authorization" not in seen.headers


@full
@pytest.mark.parametrize(
    ("name", "service", "model"),
    [("amazon-bedrock", "bedrock-mantle", "openai."), ("amazon-bedrock-runtime", "bedrock", "global.openai.")],
)
def test_bedrock_requests_are_signed_on_the_host(tmp_path, server, name, service, model):
    config = f'model_provider = "{name}"\n[model_providers.{name}]\nbase_url = "URL/openai/v1"\naws.profile = "work"'
    files = {CONFIG: config, ".aws/config": "[profile work]\nregion = us-west-2"}
    files[".aws/credentials"] = f"[work]\naws_access_key_id = AKIAWORK\naws_secret_access_key = {SECRET}"
    seen = run_to_the_cap(tmp_path, server, "codex", SOL, files=files, flags=[f"--price={model}gpt-6.3-astra=2,10"])
    assert (seen.path, model_of(seen)) == ("/openai/v1/responses", f"{model}gpt-6.3-astra")
    assert signer_of(seen, {"AKIAWORK": SECRET}) == ("AKIAWORK", "us-west-2", service)


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def choose(files, auth=None, agents="codex", **env):
        runs.write_files(tmp_path, files)
        for name, value in {"HOME": str(tmp_path), "OPENAI_API_KEY": "the-shells-key", **env}.items():
            monkeypatch.setenv(name, value)
        return credential_for(parse_agents(agents)[0].model_choice, load_brand("codex"), auth, None)

    return choose


OPENAI, OTHER = "https://api.openai.com/v1", "https://other.example/v1"


@pytest.mark.parametrize(
    ("files", "env", "key", "url"),
    [
        ({AUTH: SAVED}, {}, f"{SECRET}-saved", OPENAI),
        ({AUTH: LOGIN}, {"CODEX_API_KEY": "own"}, "own", OPENAI),
        ({AUTH: SAVED}, {"OPENAI_BASE_URL": OTHER}, "the-shells-key", OTHER),
        ({AUTH: SAVED}, {"OPENAI_BASE_URL": OTHER, "OPENAI_API_KEY": ""}, f"{SECRET}-saved", OPENAI),
        ({AUTH: SAVED, CONFIG: provider("", url=OTHER)}, {"CODEX_API_KEY": "own"}, "", OTHER),
        ({AUTH: SAVED, CONFIG: provider("requires_openai_auth = true", url=OTHER)}, {}, f"{SECRET}-saved", OTHER),
        ({CONFIG: provider('experimental_bearer_token = "t"', url=OTHER)}, {}, "t", OTHER),
        ({CONFIG: f'profile = "old"\nprofiles.old.openai_base_url = "{OTHER}"'}, {}, "the-shells-key", OTHER),
        ({CONFIG: 'model_provider = "lmstudio"'}, {}, "", "http://localhost:1234/v1"),
        ({CONFIG: "not toml"}, {"CORAL_CODEX_API_KEY": "own"}, "own", OPENAI),
        ({}, {"CORAL_CODEX_PROVIDER": "openrouter", "OPENROUTER_API_KEY": "r"}, "r", "https://openrouter.ai/api/v1"),
        (
            {CONFIG: 'model_provider = "amazon-bedrock"'},
            {"AWS_BEARER_TOKEN_BEDROCK": "b", "AWS_REGION": "us-east-2"},
            "b",
            "https://bedrock-mantle.us-east-2.api.aws/openai/v1",
        ),
    ],
)
def test_the_key_and_address_follow_codexs_precedence(choose, files, env, key, url):
    found = choose(files, **env)
    assert (found.key, str(found.url)) == (key, url)


@pytest.mark.parametrize(
    ("files", "env", "cause"),
    [
        ({CONFIG: provider('env_key = "MINE_KEY"', url=OTHER)}, {}, "export MINE_KEY="),
        ({CONFIG: 'model_provider = "absent"'}, {}, "the provider 'absent'"),
        ({CONFIG: provider("gateway_oauth = {}", url=OTHER)}, {}, "gateway_oauth"),
        ({CONFIG: 'cli_auth_credentials_store = "keyring"'}, {}, "keyring"),
        ({}, {"CODEX_ACCESS_TOKEN": "t"}, "CODEX_ACCESS_TOKEN"),
        ({AUTH: LOGIN, CONFIG: provider("requires_openai_auth = true", url=OTHER)}, {}, "only to its issuer"),
        ({AUTH: LOGIN, CONFIG: f'openai_base_url = "{OTHER}"'}, {}, "only to its issuer"),
        ({CONFIG: 'model_provider = "amazon-bedrock"'}, {}, "AWS_REGION"),
        ({}, {"CORAL_CODEX_PROFILE": "absent"}, "no profile 'absent'"),
        ({CONFIG: "model_provider = "}, {}, "not valid TOML"),
        ({AUTH: "["}, {}, "not valid JSON"),
        ({AUTH: "[]"}, {}, "not valid JSON"),
    ],
)
def test_a_set_up_that_cannot_be_carried_over_is_refused_although_another_key_is_set(choose, files, env, cause):
    with pytest.raises(CoralError, match=cause):
        choose(files, **env)


@pytest.mark.parametrize("arguments", [["--oss"], ["-c", "model_provider=ollama"], ["--local-provider=ollama"]])
def test_arguments_that_would_turn_codex_from_the_gateway_are_refused(choose, tmp_path, arguments):
    agents = json.dumps({"agents": [{"brand": "codex", "options": {"arguments": arguments}}]})
    with pytest.raises(CoralError, match=r"--profile, local"):
        choose({"agents.yaml": agents}, agents=str(tmp_path / "agents.yaml"))


def test_ollamas_hosted_models_are_not_taken_for_free(choose):
    found = choose({CONFIG: 'model_provider = "ollama"\nmodel = "novel:120b-cloud"'})
    assert not found.prices({}).knows(found.model)
