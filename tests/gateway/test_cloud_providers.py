"""Claude Code and Gemini CLI, set up as each provider's guide says, run until the cost budget is spent.

Every secret holds the words `made-up-secret`. Each test runs where there is only loopback.
"""

import json
import math
import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

import pytest

from tests.support import clouds, runs
from tests.support.clis import KEY, coral, ran_offline, require_cli
from tests.support.clouds import ENTRA_TOKEN, GOOGLE_TOKEN, cloud, signer_of

SECRET = "made-up-secret-key"
AWS_SECRETS = {"AKIAWORK": "made-up-secret/work+key", "ASIASSO": clouds.SSO_KEYS["secretAccessKey"]}
AWS_FILES = {
    ".aws/config": "[profile work]\nregion = eu-west-1\n",
    ".aws/credentials": f"[work]\naws_access_key_id = AKIAWORK\naws_secret_access_key = {AWS_SECRETS['AKIAWORK']}\n",
}
PROFILE_ARN = "arn:aws:bedrock:us-east-2:123456789012:application-inference-profile/a1b2c3"
SONNET = "claude-sonnet-4-5-20250929"
# Dollars for 100 tokens in and 10 out. Sonnet 4.5 costs 3 and 15 a million, and a tenth more in one of AWS's regions.
LISTED, REGIONAL, GEMINI = 0.00045, 0.000495, 0.00032


@dataclass(frozen=True)
class SetUp:
    billed: str
    path: str
    cost: float
    env: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    signer: tuple = ()
    agents: str = "claude-code"
    flags: tuple = ()


def claude_settings(env, **more):
    return {".claude/settings.json": json.dumps({"env": env, **more})}


BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": "URL"}
FOUNDRY = {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_BASE_URL": "URL/anthropic/", "ANTHROPIC_MODEL": SONNET}
GOOGLE_ACCOUNT = {"GOOGLE_APPLICATION_CREDENTIALS": "host-home/account.json"}
VERTEX_GEMINI = {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_VERTEX_BASE_URL": "URL"}
STREAM = "models/gemini-3.1-pro-preview:streamGenerateContent?alt=sse"
SET_UPS = {
    "bedrock-profile": SetUp(
        "the AWS credentials of the profile work, for Amazon Bedrock",
        f"/model/eu.anthropic.{SONNET}-v1:0/invoke-with-response-stream",
        REGIONAL,
        files=AWS_FILES | claude_settings(BEDROCK | {"AWS_PROFILE": "work"}),
        signer=("AKIAWORK", "eu-west-1", "bedrock"),
    ),
    "bedrock-api-key": SetUp(
        "AWS_BEARER_TOKEN_BEDROCK, for Amazon Bedrock",
        f"/model/global.anthropic.{SONNET}-v1:0/invoke-with-response-stream",
        LISTED,
        env=BEDROCK | {"AWS_BEARER_TOKEN_BEDROCK": SECRET},
        headers={"authorization": f"Bearer {SECRET}", "x-api-key": None},
        agents=f"claude-code/global.anthropic.{SONNET}-v1:0",
    ),
    "bedrock-sso-and-arn": SetUp(
        "the AWS credentials of the profile sso, for Amazon Bedrock",
        f"/model/{PROFILE_ARN.replace('/', '%2F')}/invoke-with-response-stream",
        0.0012,
        env=BEDROCK
        | {"AWS_PROFILE": "sso", "AWS_ENDPOINT_URL_SSO": "URL", "ANTHROPIC_DEFAULT_SONNET_MODEL": PROFILE_ARN},
        files={
            ".aws/config": "[profile sso]\nregion = us-east-2\nsso_session = acme\nsso_account_id = 123456789012\n"
            "sso_role_name = Agents\n[sso-session acme]\nsso_region = us-east-2\nsso_start_url = URL/start\n",
            # The name is the SHA-1 of the session's.
            ".aws/sso/cache/293abb6b76d7791c0732cc517d38c4b5c734b87f.json": json.dumps(
                {"accessToken": SECRET, "expiresAt": "2100-01-01T00:00:00Z"}
            ),
        },
        headers={"x-amz-security-token": clouds.SSO_KEYS["sessionToken"]},
        signer=("ASIASSO", "us-east-2", "bedrock"),
        flags=(f"--price={PROFILE_ARN}=10,20",),
    ),
    "mantle": SetUp(
        "for Amazon Bedrock's Messages API",
        "/anthropic/v1/messages?beta=true",
        REGIONAL,
        env={
            "CLAUDE_CODE_USE_MANTLE": "1",
            "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": "URL/anthropic",
            "AWS_PROFILE": "work",
        },
        files=AWS_FILES,
        signer=("AKIAWORK", "eu-west-1", "bedrock-mantle"),
        agents="claude-code/anthropic.claude-sonnet-4-6",
    ),
    "anthropic-aws": SetUp(
        "for the Claude Platform on AWS",
        "/v1/messages?beta=true",
        LISTED,
        env={"CLAUDE_CODE_USE_ANTHROPIC_AWS": "1", "ANTHROPIC_AWS_BASE_URL": "URL", "AWS_PROFILE": "work"}
        | {"ANTHROPIC_AWS_WORKSPACE_ID": "wrkspc_01", "ANTHROPIC_MODEL": SONNET},
        files=AWS_FILES,
        headers={"anthropic-workspace-id": "wrkspc_01"},
        signer=("AKIAWORK", "eu-west-1", "aws-external-anthropic"),
    ),
    "vertex": SetUp(
        "your Google Cloud credentials, for Claude on Google Vertex AI",
        "/v1/projects/acme/locations/europe-west1/publishers/anthropic/models/claude-sonnet-4-5@20250929:streamRawPredict",
        LISTED,
        env={
            "CLAUDE_CODE_USE_VERTEX": "1",
            "ANTHROPIC_VERTEX_BASE_URL": "URL/v1",
            "ANTHROPIC_VERTEX_PROJECT_ID": "acme",
        }
        | {"CLOUD_ML_REGION": "global", "VERTEX_REGION_CLAUDE_4_5_SONNET": "europe-west1"}
        | {"ANTHROPIC_MODEL": "claude-sonnet-4-5@20250929", **GOOGLE_ACCOUNT},
        headers={"authorization": f"Bearer {GOOGLE_TOKEN}", "x-api-key": None},
    ),
    "foundry-key": SetUp(
        "ANTHROPIC_FOUNDRY_API_KEY, for Claude on Microsoft Foundry",
        "/anthropic/v1/messages?beta=true&api-version=2025-04-01",
        LISTED,
        env=FOUNDRY
        | {"ANTHROPIC_FOUNDRY_API_KEY": SECRET, "ANTHROPIC_FOUNDRY_BASE_URL": "URL/anthropic?api-version=2025-04-01"},
        headers={"x-api-key": SECRET, "authorization": None},
    ),
    "foundry-entra": SetUp(
        "your Microsoft Entra ID credentials, for Claude on Microsoft Foundry",
        "/anthropic/v1/messages?beta=true",
        LISTED,
        env=FOUNDRY
        | {"AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential"}
        | {"IDENTITY_ENDPOINT": "URL/entra-token", "IDENTITY_HEADER": SECRET},
        headers={"authorization": f"Bearer {ENTRA_TOKEN}", "x-api-key": None},
    ),
    "openrouter": SetUp(
        "the API key in ANTHROPIC_AUTH_TOKEN",
        "/api/v1/messages?beta=true",
        LISTED,
        env={"ANTHROPIC_BASE_URL": "URL/api", "ANTHROPIC_AUTH_TOKEN": SECRET, "ANTHROPIC_API_KEY": ""}
        | {"ANTHROPIC_DEFAULT_SONNET_MODEL": "anthropic/claude-sonnet-4.5"},
        headers={"authorization": f"Bearer {SECRET}", "x-api-key": None},
    ),
    "litellm": SetUp(
        "the key from apiKeyHelper",
        "/v1/messages?beta=true",
        LISTED,
        env={"ANTHROPIC_API_KEY": ""},
        files=claude_settings(
            {
                "ANTHROPIC_BASE_URL": "URL",
                "ANTHROPIC_CUSTOM_HEADERS": f"x-litellm-api-key: Bearer {SECRET}-2\nX-Team: a",
            },
            apiKeyHelper=f"echo {SECRET}",
            model=SONNET,
        ),
        headers={"authorization": f"Bearer {SECRET}", "x-api-key": SECRET, "x-team": "a"}
        | {"x-litellm-api-key": f"Bearer {SECRET}-2"},
    ),
    "ollama-or-vllm": SetUp(
        "the API key in ANTHROPIC_AUTH_TOKEN",
        "/v1/messages?beta=true",
        0.00012,
        env={"ANTHROPIC_BASE_URL": "URL", "ANTHROPIC_AUTH_TOKEN": "ollama", "ANTHROPIC_API_KEY": ""},
        headers={"authorization": "Bearer ollama"},
        agents="claude-code/qwen3-coder:30b",
        flags=("--price=qwen3-coder:30b=1,2",),
    ),
    "gemini-dotenv": SetUp(
        ".gemini/.env, for the Gemini API",
        f"/v1beta/{STREAM}",
        GEMINI,
        env={"GEMINI_API_KEY": ""},
        files={".gemini/.env": f'export GOOGLE_API_KEY="{SECRET}"\nGEMINI_CLI_CUSTOM_HEADERS="a: b,c, d: {SECRET}-2"'},
        headers={"x-goog-api-key": SECRET, "a": "b,c", "d": f"{SECRET}-2"},
        agents="gemini",
    ),
    "gemini-vertex": SetUp(
        "your Google Cloud credentials, for Gemini on Google Vertex AI",
        f"/v1beta1/projects/acme/locations/us-central1/publishers/google/{STREAM}",
        GEMINI,
        env={"GOOGLE_CLOUD_PROJECT": "acme", "GOOGLE_CLOUD_LOCATION": "us-central1", "GOOGLE_VERTEX_BASE_URL": "URL"}
        | GOOGLE_ACCOUNT,
        files={".gemini/settings.json": '// mine\n{"security": {"auth": {"selectedType": "vertex-ai"}}}'},
        headers={"authorization": f"Bearer {GOOGLE_TOKEN}", "x-goog-api-key": None},
        agents="gemini",
    ),
    "gemini-express": SetUp(
        "GOOGLE_API_KEY, for Gemini on Google Vertex AI",
        f"/v1beta1/publishers/google/{STREAM}",
        GEMINI,
        env=VERTEX_GEMINI | {"GOOGLE_API_KEY": SECRET},
        headers={"x-goog-api-key": SECRET},
        agents="gemini",
    ),
}


def run_to_the_cap(folder, server, set_up, cap):
    """The environment also holds a key and an address for each first-party API, as a user's often does."""
    files = set_up.files | {"account.json": clouds.service_account(server.url)}
    runs.write_files(folder / "host-home", {name: with_url(content, server) for name, content in files.items()})
    runs.write_task(folder / "task")
    env = clouds.NO_METADATA | {name: with_url(value, server) for name, value in set_up.env.items()}
    flags = ["--run-dir=run", "--sandbox=process", f"--agents={set_up.agents}", f"--max-cost={cap}", *set_up.flags]
    with coral(folder, server, "run", "task", *flags, env=env) as process:
        assert process.wait(120) == 0
    with closing(sqlite3.connect(next((folder / "run").glob("*.db")))) as database:
        return database.execute("SELECT cost, estimated FROM spend").fetchall()


def with_url(written, server):
    return re.sub(r"\bURL\b", server.url, written)


def assert_no_secret_left_the_host(folder, *more):
    files = [folder / "output.txt", *(folder / "run").rglob("*")]
    left = b"".join(file.read_bytes() for file in files if file.is_file())
    assert b"coral-placeholder-" in left  # The transcript holds the agent's variables.
    assert not [secret for secret in ("made-up-secret", KEY, *more) if secret.encode() in left]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "bedrock-profile" else pytest.mark.full) for name in SET_UPS]
)
def test_an_agent_uses_the_provider_that_the_bare_cli_would_until_the_cap(request, tmp_path, name):
    set_up = SET_UPS[name]
    require_cli(set_up.agents.partition("/")[0], "process")
    if ran_offline(request, "process"):
        return
    with cloud() as server:
        charges = run_to_the_cap(tmp_path, server, set_up, cap=set_up.cost * 4.5)

    turns = [seen for seen in server.seen if b'"tools"' in seen.body]
    assert {seen.path for seen in turns} == {set_up.path}
    assert b"looked-around\\n" in turns[-1].body or b'looked-around"' in turns[-1].body
    for seen in server.seen:
        assert {header: seen.headers.get(header) for header in set_up.headers} == set_up.headers
        assert not [value for value in seen.headers.values() if KEY in value or "placeholder" in value]
        assert not set_up.signer or signer_of(seen, AWS_SECRETS) == set_up.signer
    assert len(charges) == len(server.seen)
    assert [each for each in charges if math.isclose(each[0], set_up.cost) and not each[1]][len(turns) - 1 :]
    assert sum(cost for cost, _ in charges[:-1]) < set_up.cost * 4.5 <= sum(cost for cost, _ in charges)
    assert f"{set_up.billed}, at {server.url}" in " ".join((tmp_path / "output.txt").read_text().split())
    assert_no_secret_left_the_host(tmp_path)


@pytest.mark.full
def test_an_agent_on_bedrock_outlasts_denied_models_an_exception_in_the_stream_and_expired_keys(request, tmp_path):
    require_cli("claude-code", "process")
    if ran_offline(request, "process"):
        return
    secrets = AWS_SECRETS | {"AKIAFRESH": "made-up-secret-fresh"}
    fresh = "[work]\\naws_access_key_id = AKIAFRESH\\naws_secret_access_key = made-up-secret-fresh\\n"
    settings = claude_settings(
        BEDROCK | {"AWS_PROFILE": "work", "ANTHROPIC_MODEL": f"eu.anthropic.{SONNET}-v1:0"},
        awsAuthRefresh=f"printf '{fresh}' > ~/.aws/credentials",
    )
    signatures, turns = [], []

    def failure(seen):
        signatures.append(seen.headers["authorization"][-64:])
        if b'"tools"' not in seen.body:  # The CLI also tries which models the account has.
            return 403, {"message": "You don't have access to the model."}, "application/json", "AccessDeniedException"
        turns.append(seen)
        if (turn := len(turns)) == 1:
            thrown = clouds.exception("throttlingException", "Too many tokens, please wait before trying again.")
            return 200, thrown, "application/vnd.amazon.eventstream"
        if turn > 2 and signer_of(seen, secrets)[0] == "AKIAWORK":
            expired = {"message": f"The security token included in the request is expired: {seen.headers}"}
            return 403, expired, "application/json", "ExpiredTokenException"
        return None

    with cloud() as server:
        server.failure = failure
        charges = run_to_the_cap(tmp_path, server, SetUp("", "", 0, files=AWS_FILES | settings), REGIONAL * 4.5)

    assert len(server.seen) > len(turns)
    assert charges == [(pytest.approx(REGIONAL), 0)] * 5
    assert [signer_of(seen, secrets)[0] for seen in turns] == ["AKIAWORK"] * 3 + ["AKIAFRESH"] * 4
    assert_no_secret_left_the_host(tmp_path, *signatures)
