"""Which provider the user's settings choose. Every key is made up, and nothing here sends a model request."""

import importlib.metadata
import json
import ssl
import sys
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from coral_mcp.agents.brands import load_brand
from coral_mcp.errors import CoralError
from coral_mcp.gateway.discovery import find_credential
from coral_mcp.gateway.prices import Usage
from coral_mcp.gateway.replies import ReplyParser
from coral_mcp.gateway.tokens import SigningError
from coral_mcp.store.spend import Tokens
from tests.support import clouds, runs

KEY = "made-up-secret-key"
BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1"}
VERTEX = {"CLAUDE_CODE_USE_VERTEX": "true", "ANTHROPIC_VERTEX_PROJECT_ID": "acme"}
FOUNDRY = {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "acme"}
GOOGLE = {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_CLOUD_PROJECT": "acme", "GOOGLE_CLOUD_LOCATION": "europe-west4"}


@pytest.fixture
def find(tmp_path, monkeypatch):
    def find(env, files=None, brand="claude-code", auth=None):
        runs.write_files(tmp_path, files or {})
        for name, value in (clouds.NO_METADATA | {"HOME": str(tmp_path), "XDG_CONFIG_HOME": ""} | env).items():
            monkeypatch.setenv(name, value)
        return find_credential(brand, load_brand(brand), auth)

    return find


@pytest.mark.parametrize(
    ("brand", "env", "url"),
    [
        ("claude-code", BEDROCK | VERTEX | FOUNDRY, "https://bedrock-runtime.us-east-1.amazonaws.com"),
        ("claude-code", VERTEX | FOUNDRY, "https://acme.services.ai.azure.com/anthropic"),
        ("claude-code", VERTEX | {"CLAUDE_CODE_USE_BEDROCK": "0"}, "https://us-east5-aiplatform.googleapis.com/v1"),
        ("claude-code", VERTEX | {"CLOUD_ML_REGION": "eu"}, "https://aiplatform.eu.rep.googleapis.com/v1"),
        ("claude-code", BEDROCK | {"CORAL_CLAUDE_CODE_PROVIDER": "anthropic"}, "https://api.anthropic.com"),
        ("claude-code", BEDROCK | {"CORAL_CLAUDE_CODE_API_KEY": KEY}, "https://api.anthropic.com"),
        ("gemini", GOOGLE, "https://europe-west4-aiplatform.googleapis.com"),
        ("gemini", GOOGLE | {"GOOGLE_API_KEY": KEY}, "https://aiplatform.googleapis.com"),
    ],
)
def test_the_provider_that_the_user_set_up_comes_before_a_first_party_key(find, brand, env, url):
    assert str(find(env | {"ANTHROPIC_API_KEY": KEY, "GEMINI_API_KEY": KEY}, brand=brand).url) == url


def test_each_clis_own_file_ranks_against_the_shell_as_it_does_for_that_cli(find):
    files = {
        ".claude/settings.json": json.dumps({"env": {"ANTHROPIC_AUTH_TOKEN": "from-file"}}),
        ".gemini/settings.json": json.dumps({"security": {"auth": {"selectedType": "gemini-api-key"}}}),
        ".gemini/oauth_creds.json": json.dumps({"refresh_token": "left-over"}),
        ".env": "GEMINI_API_KEY=from-file",
    }
    env = GOOGLE | {"ANTHROPIC_AUTH_TOKEN": "from-shell", "GEMINI_API_KEY": "from-shell"}
    assert find(env, files).key == "from-file"
    gemini = find(env, brand="gemini")
    assert (gemini.key, gemini.unused) == ("from-shell", ("GOOGLE_GENAI_USE_VERTEXAI",))


@pytest.mark.parametrize(
    ("brand", "env", "files", "advice"),
    [
        ("claude-code", {"CLAUDE_CODE_USE_VERTEX": "1"}, {}, "Export ANTHROPIC_VERTEX_PROJECT_ID"),
        ("claude-code", {"CLAUDE_CODE_USE_FOUNDRY": "1"}, {}, "Export ANTHROPIC_FOUNDRY_RESOURCE"),
        ("claude-code", {"CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "1"}, {}, "not supported"),
        ("claude-code", {}, {".claude/settings.json": f'{{"env": {{"A": "{KEY}"'}, "not valid JSON"),
        ("claude-code", {"ANTHROPIC_CUSTOM_HEADERS": KEY}, {}, "Name: value"),
        ("claude-code", {"CORAL_CLAUDE_CODE_PROVIDER": "bedrok"}, {}, "bedrock"),
        ("claude-code", {"CORAL_CLAUDE_CODE_PROVIDER": "gemini"}, {}, "speaks gemini"),
        ("gemini", {"GOOGLE_GENAI_USE_VERTEXAI": "true"}, {}, "Export GOOGLE_CLOUD_PROJECT"),
    ],
)
def test_a_set_up_that_lacks_something_is_refused_rather_than_billed_to_another_key(find, brand, env, files, advice):
    with pytest.raises(CoralError, match=advice) as caught:
        find(env | {"ANTHROPIC_API_KEY": KEY, "GEMINI_API_KEY": KEY}, files, brand)
    assert KEY not in str(caught.value)


def test_a_missing_extra_is_named_with_its_install_line(find, monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    with pytest.raises(CoralError, match=r"pip install 'coral-mcp\[aws\]'"):
        find(BEDROCK)
    assert find({"AWS_BEARER_TOKEN_BEDROCK": KEY}).key == KEY


@pytest.mark.anyio
async def test_a_login_goes_to_its_issuer_without_a_proxys_headers_or_any_key(find):
    env = BEDROCK | {"CLAUDE_CODE_OAUTH_TOKEN": "login", "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_API_KEY": KEY}
    assert await find(env, auth="subscription").headers() == {"authorization": "Bearer login"}
    proxy = {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9", "ANTHROPIC_CUSTOM_HEADERS": f"x-proxy: {KEY}"}
    login = find(proxy, auth="subscription")
    assert (login.url.host, await login.headers()) == ("api.anthropic.com", {"authorization": "Bearer login"})


def test_an_agent_reaches_only_the_users_project_and_regions_each_at_its_own_host(find):
    vertex = find(VERTEX | {"CLOUD_ML_REGION": "global", "VERTEX_REGION_CLAUDE_HAIKU_4_5": "europe-west1"})
    path = b"/projects/%s/locations/%s/publishers/anthropic/models/claude-haiku-4-5@20251001:rawPredict"
    assert vertex.address(path % (b"acme", b"europe-west1")).host == "europe-west1-aiplatform.googleapis.com"
    assert vertex.address(path % (b"acme", b"global")).host == "aiplatform.googleapis.com"
    places = [(b"acme", b"europe-west1"), (b"acme", b"us-east5"), (b"other", b"global")]
    assert [vertex.allows(path % place) for place in places] == [True, False, False]


@pytest.mark.anyio
async def test_temporary_aws_credentials_are_replaced_before_they_expire(find, tmp_path):
    expiry = time.strftime("%FT%TZ", time.gmtime(time.time() + 100))
    keys = {"Version": 1, "SecretAccessKey": KEY, "SessionToken": "made-up-session", "Expiration": expiry}
    files = {".aws/config": f"[default]\ncredential_process = cat {tmp_path}/keys.json\n"}
    bedrock = find(BEDROCK, files)
    for name in ("ASIAEVENING", "ASIAMORNING"):
        (tmp_path / "keys.json").write_text(json.dumps(keys | {"AccessKeyId": name}))
        assert f"Credential={name}/" in (headers := await bedrock.headers())["authorization"]
    assert b"made-up" not in bedrock.redact(repr(headers).encode())
    (tmp_path / "keys.json").unlink()
    with pytest.raises(SigningError, match="aws sso login"):
        await bedrock.headers()


@pytest.mark.anyio
async def test_a_key_command_that_fails_shows_nothing_that_it_printed(find):
    helper = json.dumps({"apiKeyHelper": f"echo {KEY}; echo {KEY} >&2; exit 3"})
    with pytest.raises(SigningError, match="apiKeyHelper: it exited with code 3") as caught:
        await find({}, {".claude/settings.json": helper}).headers()
    assert KEY not in str(caught.value)


@pytest.mark.anyio
@pytest.mark.parametrize("cloud", [BEDROCK, VERTEX], ids=["AWS", "Google"])
async def test_a_clouds_credential_program_that_fails_shows_nothing_that_it_printed(find, tmp_path, cloud):
    command = f"/bin/sh {tmp_path}/login.sh"
    account = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/locations/global/workforcePools/p/providers/p",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": "http://127.0.0.1:1/token",
        "credential_source": {"executable": {"command": command}},
    }
    files = {"login.sh": f"echo {KEY} >&2; exit 3", "account.json": json.dumps(account)}
    files[".aws/config"] = f"[default]\ncredential_process = {command}\n"
    env = {"GOOGLE_APPLICATION_CREDENTIALS": f"{tmp_path}/account.json", "GOOGLE_CLOUD_PROJECT": "acme"}
    with pytest.raises(SigningError) as caught:
        await find(cloud | env | {"GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES": "1"}, files).headers()
    assert KEY not in str(caught.value)
    assert "Run it in a shell" in str(caught.value)


@pytest.mark.anyio
async def test_a_provider_file_of_the_users_serves_a_bundled_brand(find):
    page = (Path(__file__).parents[2] / "docs/reference/providers.md").read_text()
    example = page.partition("```yaml\n# ~/.config")[2].partition("\n")[2].partition("```")[0]
    files = {".config/coral-mcp/providers/acme.yaml": example.replace("acme-login --print-token", f"echo {KEY}")}
    acme = find({"CORAL_CLAUDE_CODE_PROVIDER": "acme", "COST_CENTRE": "{{ 7 * 7 }}"}, files)
    assert await acme.headers() == {"authorization": f"Bearer {KEY}", "x-cost-centre": "{{ 7 * 7 }}"}
    assert acme.address(b"/v1/messages?beta=true").raw_path == b"/claude/v1/messages?beta=true&api-version=2026-06-01"


@pytest.mark.parametrize(
    ("env", "model", "dollars"),
    [
        (BEDROCK, "global.anthropic.claude-sonnet-4-5-20250929-v1:0", 0.018),
        (BEDROCK, "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic.claude-sonnet-4-6", 0.0198),
        (VERTEX, "claude-haiku-4-5@20251001", 0.006),
    ],
)
def test_a_clouds_model_ids_have_its_prices(find, env, model, dollars):
    assert find(env).prices({}).cost(model, Usage(Tokens(1000, output=1000))) == pytest.approx(dollars)


@seed(1)
@settings(max_examples=40, deadline=None, database=None)
@given(st.integers(1, 300), st.binary(max_size=40))
def test_a_bedrock_stream_is_read_however_it_is_cut_and_whatever_follows(size, junk):
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 7}}}
    data = clouds.chunk(start) + clouds.exception("modelStreamErrorException", "It broke.") + junk
    parser = ReplyParser("messages")
    for at in range(0, len(data), size):
        parser.feed(data[at : at + size])
    parser.end()
    assert (parser.usage.tokens.input, parser.complete, "It broke." in parser.error) == (7, False, True)


def self_signed(folder, name):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (folder / name).write_bytes(builder.sign(key, SHA256()).public_bytes(Encoding.PEM) + private)
    return str(folder / name)


@pytest.mark.anyio
async def test_a_companys_proxy_and_certificates_in_the_clis_settings_are_used(find, tmp_path):
    theirs, ours = self_signed(tmp_path, "server"), self_signed(tmp_path, "client")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ours)
    context.load_cert_chain(theirs)
    context.verify_mode = ssl.CERT_REQUIRED
    with clouds.cloud(context) as secure, clouds.cloud() as proxy:
        env = {"NODE_EXTRA_CA_CERTS": theirs, "CLAUDE_CODE_CLIENT_CERT": ours, "http_proxy": proxy.url, "no_proxy": ""}
        files = {".claude/settings.json": json.dumps({"env": env})}
        for url in (secure.url, "http://models.invalid"):
            credential = find({"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": url}, files)
            async with credential.client() as client:
                await client.post(credential.address(b"/v1/messages"), json={})
    assert [seen.path for seen in secure.seen + proxy.seen] == ["/v1/messages", "http://models.invalid/v1/messages"]


def test_an_alias_that_stands_for_a_model_with_no_price_is_refused_under_a_cap(tmp_path):
    arn = "arn:aws:bedrock:us-east-2:123456789012:application-inference-profile/a1b2c3"
    env = BEDROCK | {"AWS_BEARER_TOKEN_BEDROCK": KEY, "ANTHROPIC_DEFAULT_SONNET_MODEL": arn, "PATH": str(tmp_path)}
    runs.write_task(tmp_path / "task")
    flags = ("--sandbox=process", "--agents=claude-code", "--max-cost=1")
    assert f"--price {arn}=" in runs.coral("run", "task", *flags, cwd=tmp_path, env=env, check=False).stderr


@pytest.mark.full
def test_doctor_and_the_banner_say_who_is_billed_and_resume_does_not_change_that_unasked(tmp_path):
    brand = {"description": "Waits", "command": sys.executable, "arguments": ["-c", "import time; time.sleep(99)"]}
    brand["providers"] = [{"use": "bedrock", "switch": "USE_BEDROCK"}, "anthropic"]
    runs.write_files(tmp_path, {"config/coral-mcp/brands/mine.yaml": json.dumps(brand)})
    runs.write_task(tmp_path / "task")
    key = {"XDG_CONFIG_HOME": str(tmp_path / "config"), "ANTHROPIC_API_KEY": KEY}
    both = key | {"USE_BEDROCK": "1", "AWS_BEARER_TOKEN_BEDROCK": KEY + "-2"}

    def said(env, *arguments):
        done = runs.coral(*arguments, cwd=tmp_path, env=env, check=False)
        return " ".join((done.stdout + done.stderr).split())

    banner = said(both, "run", "task", "--run-dir=run", "--sandbox=process", "--agents=mine", "--max-time=1s")
    for words in (banner, said(both | {"DOCKER_HOST": f"unix://{tmp_path}/none"}, "doctor", "--json")):
        assert "AWS_BEARER_TOKEN_BEDROCK, for Amazon Bedrock, at https://bedrock-runtime.us-east-1" in words
        assert "ANTHROPIC_API_KEY is not used." in words
    refusal = said(key, "resume", "run", "--max-time=3s")
    assert ("export CORAL_MINE_PROVIDER=anthropic" in refusal, "is billed" in refusal) == (True, False)
    accepted = said(key | {"CORAL_MINE_PROVIDER": "anthropic"}, "resume", "run", "--max-time=3s")
    assert "mine is billed to the API key in ANTHROPIC_API_KEY" in accepted


def test_an_administrators_settings_come_before_the_users_and_their_key(find, tmp_path):
    files = {
        ".claude/settings.json": json.dumps({"env": {"AWS_REGION": "us-west-2", "AWS_BEARER_TOKEN_BEDROCK": KEY}}),
        "admin/managed-settings.json": json.dumps({"env": BEDROCK | {"AWS_REGION": "eu-west-1"}}),
        "admin/managed-settings.d/20-region.json": json.dumps({"env": {"AWS_REGION": "eu-central-1"}}),
    }
    env = {"ANTHROPIC_API_KEY": KEY, "CLAUDE_CODE_MANAGED_SETTINGS_PATH": str(tmp_path / "admin")}
    assert find(env, files).origin == "https://bedrock-runtime.eu-central-1.amazonaws.com"


@pytest.mark.parametrize("name", ["settings.json", "settings.local.json"])
def test_a_project_that_chooses_another_provider_is_refused_until_that_is_exported(find, tmp_path, monkeypatch, name):
    project = runs.write_files(tmp_path / "project", {f".claude/{name}": json.dumps({"env": BEDROCK | {"CI": "no"}})})
    monkeypatch.chdir(project)
    with pytest.raises(CoralError, match=f"{name} sets CLAUDE_CODE_USE_BEDROCK"):
        find({"ANTHROPIC_API_KEY": KEY})
    assert "bedrock" in find(BEDROCK | {"AWS_BEARER_TOKEN_BEDROCK": KEY}).origin
