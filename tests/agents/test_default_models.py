"""Each brand works as it is shipped: its default model is one that its CLI knows, with a price."""

import pytest

from coral_mcp.agents.brands import brand_files, load_brand
from coral_mcp.gateway.prices import Prices, is_alias
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support import runs
from tests.support.clis import coral, require_cli
from tests.support.scripted_model import INPUT_TOKENS, OUTPUT_TOKENS, Call, Say, ScriptedModel, Shell, retired


@pytest.mark.parametrize("name", brand_files())
def test_a_default_model_is_current_and_has_a_price(name):
    model = load_brand(name).default_model
    assert model is None or is_alias(model) or (Prices({}).knows(model) and not retired(model))


@pytest.mark.full
def test_opencode_with_no_model_named_works_on_an_endpoint_as_strict_as_openai(tmp_path):
    require_cli("opencode", "bubblewrap")

    def script():
        yield Shell("sed -i 's/return 1/return 5/' solution.py")
        yield Call("submit_attempt", {"title": "Five"})
        yield Say("Done.")

    runs.write_task(tmp_path / "task")
    flags = ("--run-dir=run", "--sandbox=bubblewrap", "--agents=opencode", "--max-cost=1", "--max-attempts=1")
    with ScriptedModel({"opencode-1": script}) as model, coral(tmp_path, model, "run", "task", *flags) as server:
        assert server.wait(120) == 0
    assert {each.path for each in model.requests["opencode-1"]} == {"/v1/responses"}
    with Store(RunFolder(tmp_path / "run")) as store:
        assert store.db.rows("SELECT score FROM attempts WHERE number > 0") == [{"score": 5}]
        first = store.db.rows("SELECT cost FROM spend")[0]
        assert not [each.text for each in store.events.after(0) if each.kind == "warning"]
    assert first["cost"] == pytest.approx((INPUT_TOKENS * 2 + OUTPUT_TOKENS * 10) / 1e6)
