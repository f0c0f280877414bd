"""Errors that come after a status line of 200, and others that must stop an agent at once."""

import json
import threading
from functools import partial

import pytest

from coral_mcp.gateway.faults import fault_of
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.settings import Budget
from coral_mcp.store.store import Store
from tests.support import runs
from tests.support.clis import coral, require_cli
from tests.support.gateways import KEY, agent_client, http_server, new_store, stream
from tests.support.scripted_model import BreakOff, Fail, FailInStream, Say, ScriptedModel, Shell

pytestmark = pytest.mark.anyio

ASKER = "You are one, one of the agents"
TOOLS = [{"name": "look"}]
MESSAGES = {"model": "m", "stream": True, "messages": [{"role": "user", "content": ASKER}], "tools": TOOLS}
REQUESTS = {
    "messages": ("anthropic", "/v1/messages", MESSAGES),
    "responses": ("openai", "/responses", {"model": "m", "input": [{"content": ASKER}], "tools": TOOLS}),
    "chat": ("openai", "/chat/completions", MESSAGES),
    "gemini": (
        "gemini",
        "/v1beta/models/m:streamGenerateContent",
        {"contents": [{"role": "user", "parts": [{"text": ASKER}]}], "tools": [{"functionDeclarations": TOOLS}]},
    ),
}
NO_FREE_QUOTA = (
    "You exceeded your current quota, please check your plan and billing details. For more information on this error, "
    "head to: https://ai.google.dev/gemini-api/docs/rate-limits.\n* Quota exceeded for metric: "
    "generativelanguage.googleapis.com/generate_content_free_tier_requests, limit: 0, model: gemini-3.1-pro\n"
    "Please retry in 1.2s."
)


def kinds(replies):
    return [getattr(fault_of(each), "kind", each.status) for each in replies]


@pytest.mark.parametrize("api", REQUESTS)
async def test_an_error_inside_a_reply_counts_as_its_status_would(tmp_path, api):
    steps = [
        (FailInStream("overloaded"), "outage"),
        (FailInStream("rate_limit"), "limit"),
        (FailInStream("no_credit"), "credit"),
        (BreakOff(), "outage"),
        (Fail(200, {"error": {"code": 402, "message": "Top up."}}), "credit"),
        (Fail(200, {"error": {"message": "Something that nobody has seen yet."}}), "outage"),
        (Say("Hello"), 200),
    ]
    wire, path, body = REQUESTS[api]
    with new_store(tmp_path) as store, ScriptedModel({"one": lambda: (step for step, _ in steps)}) as model:
        async with agent_client(store, model.url, wire) as client:
            for _ in steps:
                assert (await client.post(path, json=body)).status_code == 200
    assert kinds(client.replies) == [kind for _, kind in steps]


async def test_other_shapes_of_error_are_read_and_lose_the_key(tmp_path):
    def failed(**error):
        return stream({"type": "response.failed", "response": {"status": "failed", "error": error or None}})

    replies = [
        (stream({"type": "error", "code": "rate_limit_exceeded", "message": "Wait."}), "limit"),
        (failed(code="context_length_exceeded"), "context"),
        (failed(code="credit_balance_exhausted"), "credit"),
        (failed(code="invalid_prompt"), 400),
        (failed(), "outage"),
        (stream({"error": {"type": "invalid_request_error", "code": "invalid_api_key", "message": KEY}}), "key"),
        (stream({"choices": [{"finish_reason": "error"}]}) + b"data: [DONE]\n\n", "outage"),
        ({"error": {"type": "invalid_request_error", "code": "invalid_api_key", "message": KEY}}, "key"),
        ({"choices": [{"error": {"code": 429, "message": "Wait."}}]}, "limit"),
        ({"object": "error", "message": "The model `m` does not exist.", "code": 404}, "model"),
        (b"<html>Sign in to this network</html>", "outage"),
        (b"", "outage"),
        (stream({"type": "response.output_text.delta", "delta": json.dumps({"error": "overloaded"})}), "outage"),
        (stream({"type": "response.incomplete", "response": {"error": None}}), 200),
    ]
    answers = iter(replies)
    with new_store(tmp_path) as store, http_server(lambda request: request.reply(next(answers)[0])) as endpoint:
        async with agent_client(store, endpoint.url, "openai") as client:
            seen = [(await client.post("/responses", json={"model": "m"})).text for _ in replies]
    assert kinds(client.replies) == [kind for _, kind in replies]
    assert KEY not in str((seen, client.replies))


async def test_the_supervisor_hears_of_a_request_that_is_refused_for_want_of_a_price(tmp_path):
    with new_store(tmp_path) as store, http_server() as endpoint:
        store.settings.budget = Budget(max_cost=1)
        async with agent_client(store, endpoint.url) as client:
            await client.post("/v1/messages", json=MESSAGES)
    assert (kinds(client.replies), endpoint.seen) == (["price"], [])


def waits_of(store, name):
    return [each.text for each in store.events.after(0) if each.agent == name and each.text.startswith("waiting")]


@pytest.mark.parametrize(
    "brand", ["codex", *(pytest.param(each, marks=pytest.mark.full) for each in ("claude-code", "gemini", "opencode"))]
)
def test_a_real_cli_waits_out_an_overloaded_stream_and_stops_for_want_of_credit_or_a_model(tmp_path, brand):
    require_cli(brand, "bubblewrap")
    recovered, carried_on = threading.Event(), set()

    def unlucky(failure):
        yield Shell("true")
        while not recovered.is_set():
            yield failure
        yield Shell("true")
        carried_on.add(failure)

    def refused(failure):
        while True:
            yield failure

    passing = {f"{brand}-1": FailInStream("overloaded"), f"{brand}-2": BreakOff()}
    lasting = {
        f"{brand}-3": (FailInStream("no_credit"), "no credit", "credits are depleted", "Add credit"),
        f"{brand}-4": (Fail(404, "It was retired in November."), "It was retired in November.", "--agents"),
    }
    if brand == "gemini":
        lasting["gemini-5"] = (Fail(429, NO_FREE_QUOTA), "allows no requests", "limit: 0", "billing")
    scripts = {name: partial(unlucky, failure) for name, failure in passing.items()}
    scripts |= {name: partial(refused, failure) for name, (failure, *_) in lasting.items()}
    runs.write_task(tmp_path / "task", grader={"workers": 1})
    flags = ("--run-dir=run", "--sandbox=bubblewrap", f"--agents={brand}:{len(scripts)}")
    with ScriptedModel(scripts) as model, coral(tmp_path, model, "run", "task", *flags):
        runs.eventually(lambda: len(model.requests) == len(scripts), 200)
        with Store(RunFolder(tmp_path / "run")) as store:
            runs.eventually(lambda: all(store.agents.get(name).state == "parked" for name in lasting), 100)
            runs.eventually(lambda: all(waits_of(store, name) for name in passing), 200)
            recovered.set()
            runs.eventually(lambda: len(carried_on) == len(passing), 100)
            for name in passing:
                assert all("overloaded or out of reach" in each for each in waits_of(store, name))
            for name, (_, *words) in lasting.items():
                assert all(each in store.agents.get(name).reason for each in words), store.agents.get(name).reason
                assert not waits_of(store, name)
