import os

import pytest

from coral_mcp.agents.choices import Choices
from coral_mcp.agents.population import parse_agents
from coral_mcp.agents.supervisor import prepare
from coral_mcp.errors import CoralError
from coral_mcp.sandbox.protocol import Environment, Gap
from coral_mcp.task.spec import TaskSpec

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
    return await prepare(backend, SPEC, parse_agents(agents), print, Choices(allow_unsandboxed=allow))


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
    assert list((await prepared(backend, "tuner")).kits) == ["tuner"]
