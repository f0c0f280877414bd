import os

import pytest

from coral_mcp.agents.images import prepare
from coral_mcp.agents.launch import plan_launch
from coral_mcp.agents.population import parse_agents
from coral_mcp.errors import CoralError
from coral_mcp.gateway.choices import Choices
from coral_mcp.sandbox.protocol import Environment, Gap
from coral_mcp.sandbox.specs import recipe_for
from coral_mcp.task.spec import TaskSpec
from tests.agents.test_brands import WHERE, agent
from tests.support import runs

pytestmark = pytest.mark.anyio

SPEC = TaskSpec(name="task", description="Improve it.", direction="maximize")
OPEN = Gap("files", "Sandboxed code can read all that you can.")


class Recorder:
    """A back end that only notes what it was asked to build."""

    name = "process"

    def __init__(self, *gaps):
        self.gaps, self.built = gaps, []

    async def prepare(self, recipe, progress):
        self.built.append(recipe)
        return Environment("", "")


@pytest.fixture(autouse=True)
def host(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-secret")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://me:secret@model.invalid/secret")


async def prepared(backend, agents, allow=False):
    return await prepare(
        backend, recipe_for(SPEC, "agent"), parse_agents(agents), print, Choices(allow_unsandboxed=allow)
    )


async def test_the_banner_names_each_credential_and_shows_no_secret():
    backend = Recorder()
    claude, tuner = (await prepared(backend, "claude-code:2,tuner")).banner
    assert "ANTHROPIC_API_KEY, at https://model.invalid." in claude
    assert "secret" not in claude
    assert tuner == "tuner uses no credential."
    assert len(backend.built) == 2


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ANTHROPIC_API_KEY", ""),
        ("ANTHROPIC_API_KEY", "secret\nsecret"),
        ("ANTHROPIC_BASE_URL", "model.invalid"),
        ("ANTHROPIC_BASE_URL", "http://model.invalid:secret"),
        ("SSL_CERT_FILE", "/no/such/bundle.pem"),
        ("HTTPS_PROXY", "gopher://me:secret@proxy.invalid"),
    ],
)
async def test_a_bad_setting_is_named_before_anything_is_built(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    backend = Recorder()
    with pytest.raises(CoralError, match=variable) as caught:
        await prepared(backend, "tuner,claude-code")
    assert "secret" not in str(caught.value)
    assert not backend.built


async def test_without_isolation_a_cli_that_skips_permissions_needs_consent_and_the_tuner_none():
    backend = Recorder(OPEN)
    with pytest.raises(CoralError, match="--allow-unsandboxed"):
        await prepared(backend, "tuner,claude-code")
    assert not backend.built
    assert "can reach your files" in (await prepared(backend, "claude-code", allow=True)).banner[-1]
    assert list((await prepared(backend, "tuner")).images) == ["tuner"]


async def test_a_version_of_the_operators_is_installed_and_stays_out_of_the_shell():
    backend, members = Recorder(), parse_agents("claude-code")
    await prepare(backend, recipe_for(SPEC, "agent"), members, print, Choices(versions={"claude-code": "2.0.1"}))
    assert "claude-code@2.0.1 " in backend.built[0].programs[0].install[0]
    for versions, advice in [({"claude-code": "1; id"}, "not a valid version"), ({"claude": "1"}, "Did you mean")]:
        with pytest.raises(CoralError, match=advice):
            await prepare(backend, recipe_for(SPEC, "agent"), members, print, Choices(versions=versions))


@pytest.mark.parametrize(("flag", "task", "on"), [(None, False, False), (None, True, True), (False, True, False)])
async def test_the_flag_or_else_the_task_switches_the_web(bench, flag, task, on):
    bench.set_task(network={"web": task})
    bench.store.settings.choices = {"web": flag}
    bench.set_brand(files={"web": "{{ web }}"})
    bench.add()
    await bench.supervise()
    assert (bench.store.folder.home("one") / "web").read_text() == str(on)


async def test_a_login_that_enters_a_sandbox_is_announced_and_is_written_to_scratch_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "acme")
    runs.write_files(tmp_path, {".gemini/oauth_creds.json": '{"refresh_token": "made-up"}', ".gemini/other": "private"})
    ready = await prepare(
        Recorder(), recipe_for(SPEC, "agent"), parse_agents("gemini"), print, Choices(auth="subscription")
    )
    image = ready.images["gemini"]
    launch = plan_launch(image.brand, agent(), WHERE, "", "", image.credential)
    assert "enters its sandboxes" in ready.banner[0]
    assert (image.credential.metered, launch["env"]["GOOGLE_CLOUD_PROJECT"]) == (False, "acme")
    assert "oauth2.googleapis.com" in image.credential.hosts
    assert [path.split("/")[1] for path, content in launch["files"].items() if "made-up" in content] == ["tmp"]
    assert launch["links"]["/tmp/coral-login/.gemini/tmp"] == "/home/.gemini/tmp"
    assert "private" not in str(launch)
    assert "made-up" not in repr(ready)
