"""Every key and login here is made up, and every endpoint is on loopback or is never called."""

import base64
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

from coral_mcp.agents.brands import brand_file, load_brand
from coral_mcp.errors import CoralError
from coral_mcp.gateway.discovery import available_credentials, find_credential, setup_advice
from coral_mcp.gateway.providers import ModelAccess, provider_files
from tests.support import runs
from tests.support.clis import coral, ran_offline, require_cli
from tests.support.gateways import http_server
from tests.support.scripted_model import ScriptedModel, Shell


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "host-home").mkdir(exist_ok=True)
    monkeypatch.setenv("HOME", str(folder))
    return folder


def find(brand, auth=None):
    return find_credential(brand, load_brand(brand), auth)


def jwt(**claims):
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "made-up"))
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def chatgpt_tokens(seconds_left, refresh_token):
    identity = jwt(**{"https://api.openai.com/auth": {"chatgpt_account_id": "account", "chatgpt_plan_type": "pro"}})
    access = jwt(exp=int(time.time() + seconds_left))
    return {"id_token": identity, "access_token": access, "refresh_token": refresh_token, "account_id": "account"}


def log_in_to_chatgpt(home, seconds_left):
    tokens = chatgpt_tokens(seconds_left, "first-refresh-token")
    login = {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": time.strftime("%FT%TZ", time.gmtime())}
    runs.write_files(home, {".codex/auth.json": json.dumps(login)})
    return tokens


def test_tests_see_no_key_of_whoever_runs_them():
    for env in (os.environ, runs.environment()):
        found = {
            name: env[name] for name in env if name.startswith(("ANTHROPIC", "CLAUDE", "OPENAI", "CODEX", "GEMINI"))
        }
        assert found == {"CLAUDE_CODE_MANAGED_SETTINGS_PATH": runs.environment()["HOME"]}
    assert "coral-test-home-" in runs.environment()["HOME"]


def test_with_a_key_and_a_login_the_operator_must_say_which_pays(home, monkeypatch):
    log_in_to_chatgpt(home, 3600)
    assert find("codex").subscription
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    with pytest.raises(CoralError, match="--auth key or --auth subscription"):
        find("codex")
    assert find("codex", "key").key == "made-up-key"
    assert find("codex", "subscription").url.host == "chatgpt.com"
    assert available_credentials("codex", load_brand("codex")) == [
        "the API key in OPENAI_API_KEY, at https://api.openai.com",
        f"the ChatGPT login in {home}/.codex/auth.json, at https://chatgpt.com",
    ]


def test_asking_for_a_subscription_never_bills_a_key_in_its_place(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    with pytest.raises(CoralError, match="codex login"):
        find("codex", "subscription")
    assert find("opencode", "subscription").key == "made-up-key"  # It has no login to prefer.


GOOGLE_LOGIN = {".gemini/oauth_creds.json": '{"refresh_token": "made-up"}'}


def test_an_individual_google_login_is_not_offered_and_its_refusal_names_the_cause(tmp_path, home, monkeypatch):
    runs.write_files(home, GOOGLE_LOGIN)
    assert available_credentials("gemini", load_brand("gemini")) == []
    runs.write_task(tmp_path / "task")
    flags, env = ("--sandbox=process", "--agents=gemini", "--auth=subscription"), {"HOME": str(home), "PATH": str(home)}
    done = runs.coral("run", "task", *flags, cwd=tmp_path, env=env, check=False)
    assert (done.returncode, "discontinued it for individual accounts" in done.stderr) == (1, True)
    monkeypatch.setenv("GEMINI_API_KEY", "made-up-key")
    assert find("gemini").key == "made-up-key"
    runs.write_files(home, {".gemini/.env": "GOOGLE_CLOUD_PROJECT=acme"})
    assert find("gemini", "subscription").env == {"GOOGLE_CLOUD_PROJECT": "acme"}


@pytest.mark.parametrize("flags", [["--agents=gemini"], ["--agents=./mine.yaml", "--auth=key"]])
def test_a_login_is_not_copied_into_a_sandbox_unasked(tmp_path, home, flags):
    runs.write_files(home, GOOGLE_LOGIN | {".gemini/.env": "GOOGLE_CLOUD_PROJECT=acme"})
    runs.write_files(tmp_path, {"mine.yaml": brand_file("gemini").read_text()})
    runs.write_task(tmp_path / "task")
    env = {"HOME": str(home), "PATH": str(home)}  # With no CLI to find, nothing can start even if this fails.
    done = runs.coral("run", "task", "--sandbox=process", *flags, cwd=tmp_path, env=env, check=False)
    assert (done.returncode, "Allow that with --auth subscription" in done.stderr) == (1, True)


@pytest.mark.parametrize("content", ["", "{}", '{"OPENAI_API_KEY": null}', '{"tokens": {"access_token": "a\\nb"}}'])
def test_a_file_with_no_usable_token_is_no_login(home, content):
    runs.write_files(home, {".codex/auth.json": content})
    assert available_credentials("codex", load_brand("codex")) == []
    with pytest.raises(CoralError) as caught:
        find("codex")
    assert setup_advice("codex", load_brand("codex")) in str(caught.value)


@pytest.mark.anyio
async def test_a_brands_own_endpoint_never_gets_the_usual_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    monkeypatch.setenv("CORAL_OPENCODE_BASE_URL", "http://127.0.0.1:9/v1")
    assert await find("opencode").headers() == {}
    assert find("opencode").origin == "http://127.0.0.1:9"
    assert await find("codex").headers() == {"authorization": "Bearer made-up-key"}


@pytest.mark.anyio
async def test_agents_that_share_a_login_renew_it_once(home):
    log_in_to_chatgpt(home, -1)
    fresh = chatgpt_tokens(3600, "second-refresh-token")
    (home / "fresh.json").write_text(json.dumps({"tokens": fresh}))
    spec = load_brand("codex").credential
    command = ("sh", "-c", "echo once >> renewals; cp fresh.json .codex/auth.json")
    renew = spec.login.renew.model_copy(update={"command": command, "requests": ()})
    spec = spec.model_copy(update={"login": spec.login.model_copy(update={"renew": renew})})
    sent = []

    async def request():
        sent.append(await find_credential("codex", ModelAccess(credential=spec)).headers())

    async with anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(request)
    assert sent == [{"authorization": f"Bearer {fresh['access_token']}", "chatgpt-account-id": "account"}] * 5
    assert (home / "renewals").read_text() == "once\n"


@pytest.mark.anyio
async def test_a_login_that_cannot_be_renewed_says_how_to_log_in(home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    log_in_to_chatgpt(home, -1)
    with pytest.raises(CoralError, match=r"has run out\. Run 'codex login'"):
        await find("codex").headers()


class Issuer(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        if self.path == "/token":
            self.server.asked.append(body)
        self.send_response(200 if self.path == "/token" else 404)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.tokens).encode() if self.path == "/token" else b"")

    def log_message(self, *arguments):
        pass


@pytest.mark.full
def test_the_real_clis_work_on_subscriptions_that_go_from_the_host_to_their_issuers_alone(request, tmp_path, home):
    for brand in ("codex", "claude-code"):
        require_cli(brand, "process")
    if ran_offline(request, "process"):  # The host's own Codex renews the login, outside any sandbox.
        return

    def script():
        yield Shell("env > ~/seen")

    old, fresh = log_in_to_chatgpt(home, -1), chatgpt_tokens(3600, "second-refresh-token")
    runs.write_task(tmp_path / "task")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Issuer) as issuer,
        http_server() as third_party,
        ScriptedModel({"codex-1": script, "claude-code-1": script}) as model,
    ):
        issuer.asked, issuer.tokens, url = [], fresh, f"http://127.0.0.1:{issuer.server_port}"
        threading.Thread(target=issuer.serve_forever, args=(0.02,), daemon=True).start()
        quiet = f'chatgpt_base_url = "{url}"\nanalytics.enabled = false\nfeatures = {{plugins = false, apps = false}}'
        runs.write_files(home, {".codex/config.toml": quiet})
        brand = brand_file("codex").read_text().replace("https://chatgpt.com", model.url)
        runs.write_files(home, {".config/coral-mcp/brands/codex.yaml": brand})
        provider = provider_files()["anthropic"].read_text().replace("https://api.anthropic.com", model.url)
        runs.write_files(home, {".config/coral-mcp/providers/anthropic.yaml": provider})
        env = {"CLAUDE_CODE_OAUTH_TOKEN": "made-up-setup-token", "CODEX_REFRESH_TOKEN_URL_OVERRIDE": f"{url}/token"}
        env |= dict.fromkeys(("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"), third_party.url)
        flags = ["--run-dir=run", "--sandbox=process", "--auth=subscription", "--agents=codex,claude-code"]
        with coral(tmp_path, model, "run", "task", *flags, env=env | {"HTTPS_PROXY": url}):
            model.wait()
        issuer.shutdown()

    codex, claude = (model.requests[name][0] for name in ("codex-1", "claude-code-1"))
    assert not third_party.seen
    assert "ANTHROPIC_BASE_URL is not used" in (tmp_path / "output.txt").read_text()
    assert codex.path == "/backend-api/codex/responses"
    assert codex.headers["authorization"] == f"Bearer {fresh['access_token']}"
    assert codex.headers["chatgpt-account-id"] == "account"
    assert sum(old["refresh_token"] in body for body in issuer.asked) == 1
    assert json.loads((home / ".codex/auth.json").read_text())["tokens"]["refresh_token"] == fresh["refresh_token"]
    assert claude.headers["authorization"] == "Bearer made-up-setup-token"
    assert "oauth" in claude.headers["anthropic-beta"]
    assert "x-api-key" not in claude.headers
    assert (tmp_path / "output.txt").read_text().count("The login is passed to no sandbox.") == 2
    left = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert not [
        each for each in ("made-up-setup-token", "refresh-token", fresh["access_token"]) if each.encode() in left
    ]
