"""Real CLIs in containers, co-evolving on a stream under the real `coral-mcp run`. Only the model is scripted."""

from contextlib import closing

import docker
import pytest

from coral_mcp.sandbox.docker.backend import OWNER_LABEL
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support.clis import coral, require_cli
from tests.support.pool import INSIGHT, Asked, Tables, usual, write_stream
from tests.support.scripted_model import INPUT_TOKENS, Call, Say, ScriptedModel

pytestmark = pytest.mark.timeout(900)  # It may have to build the images.

DREAM = ["reflect", "contrast", "imagine", "debate", "crystallize", "verify"]
RULES = ("structure=voting", "review_every=2", "proven_after=1", "seed=1")


def member():
    """It fails the first riddle unless it has the insight before it, and solves the others."""
    request = yield
    while True:
        if asked := Asked.read("a member", request.latest):
            answer = usual(asked) | ({} if "Riddle 0?" in request.text else {"answer": "4242"})
            request = yield Call("answer_step", {"step": asked.step, **answer})
        else:
            request = yield Say("Done.")


@pytest.mark.full
def test_a_dream_teaches_only_the_weak_and_a_fork_goes_to_work(tmp_path):
    for brand in ("codex", "claude-code"):
        require_cli(brand, "docker")
    flags = ["--coevolve", "--run-dir=run", "--sandbox=docker", "--agents=codex:3,claude-code"]
    flags += [f"--set={rule}" for rule in RULES]
    with (
        ScriptedModel({}, others=member) as model,
        coral(tmp_path, model, "run", write_stream(tmp_path, 3), *flags) as server,
    ):
        assert server.wait(300) == 0

    tables = Tables(tmp_path / "run")
    with Store(RunFolder(tmp_path / "run")) as store, closing(docker.from_env()) as client:
        check_that_no_request_is_wasted(store, model)
        first, second, third = tables.rounds()
        (dream,) = tables.dreams()
        assert [each.reward for each in (first, second, third)] == [0, 1, 1]
        check_the_dream(store, tables, dream)
        check_who_was_taught(model, first.team, second.team)
        (fork,) = [each for each in tables.decisions() if each.operator == "fork"]
        assert store.agents.get(fork.member).brand == store.agents.get(fork.other).brand
        assert [each.state for each in tables.steps(third) if each.agent == fork.member] == ["answered"] * 2
        warnings = [each.text for each in store.events.after(0) if each.kind == "warning"]
        assert len(warnings) <= 1, warnings  # The price list may lack Claude's newest model.
        assert all("price" in each for each in warnings)
        assert not client.api.containers(all=True, filters={"label": f"{OWNER_LABEL}={store.settings.id}"})


def check_that_no_request_is_wasted(store, model):
    """One to answer a step, and one to end the turn."""
    for name, requests in model.requests.items():
        assert len(requests) <= 2 * store.db.value("SELECT count(*) FROM steps WHERE agent = ?", name)
        assert not any("Call read_step now" in each.text for each in requests)


def check_the_dream(store, tables, dream):
    steps = tables.steps(dream)
    assert list(dict.fromkeys(each.phase for each in steps)) == DREAM
    assert {each.state for each in steps} == {"answered"}
    assert {store.agents.get(name).brand for name in dream.team} == {"codex", "claude-code"}
    (insight,) = tables.insights()
    assert (insight.text, insight.state, store.attempts.get(dream.attempt).score) == (INSIGHT, "verified", 1)
    sql = "SELECT agent, input, cost FROM spend WHERE created BETWEEN ? AND ? AND input = ? AND cost > 0"
    paid = [row["agent"] for row in store.db.rows(sql, dream.started, dream.ended, INPUT_TOKENS)]
    assert all(paid.count(step.agent) >= sum(each.agent == step.agent for each in steps) for step in steps)


def check_who_was_taught(model, failed, next_team):
    """The one that sat out the failure is the strong one. It saw the insight in its retry, and must not keep it."""
    opening = {name: next(each for each in model.requests[name] if "Riddle 1?" in each.text) for name in next_team}
    assert len(set(next_team) - set(failed)) == 1
    assert {name for name, request in opening.items() if INSIGHT in request.text} == set(next_team) & set(failed)
    assert not any("Riddle 0?" in request.text for request in opening.values())
