"""What the gateway lets through to an endpoint, which may be a router such as LiteLLM or OpenRouter."""

import json

import pytest

from coral_mcp.gateway.requests import read_request
from tests.support.gateways import agent_client, http_server, new_store

pytestmark = pytest.mark.anyio

ANYWHERE = [
    {"fallbacks": ["dear"]},
    {"fallbacks": "default"},
    {"Fall_Backs": [{"model": "dear"}]},
    {"context_window_fallbacks": [{"m": ["dear"]}]},
    {"context_window_fallback_dict": {"m": "dear"}},
    {"route": "fallback"},
    {"provider": {"order": ["dear"]}},
    {"api_base": "https://other.invalid"},
    {"api_key": "another"},
    {"user_config": {"model_list": []}},
    {"input_cost_per_token": 0},
    {"extra_body": {"model": "dear"}},
    {"metadata": {"model_group": "dear"}},
    {"metadata": '{"tags": ["dear"]}'},
    {"tools": [{"type": "function", "model": "dear"}]},
    {"context_management": {"edits": [{"type": "compact", "model": "dear"}]}},
    {"model": "m,dear"},
    {"model": "m@preset/dear"},
]
PATHS = [
    ("anthropic", "/v1/messages"),
    ("openai", "/responses"),
    ("openai", "/chat/completions"),
    ("gemini", "/v1beta/models/m:generateContent"),
]


@pytest.fixture
def store(tmp_path):
    with new_store(tmp_path) as store:
        yield store


@pytest.mark.parametrize(("wire", "path"), PATHS)
async def test_a_request_that_names_another_model_route_key_or_price_is_refused(store, wire, path):
    with http_server() as endpoint:
        async with agent_client(store, endpoint.url, wire, web=True) as client:
            passed = [each for each in ANYWHERE if (await client.post(path, json={"model": "m"} | each)).is_success]
            assert (passed, endpoint.seen) == ([], [])
            assert (await client.post(path, json={"model": "m"})).is_success


async def test_unknown_keys_and_routing_headers_are_removed_with_one_warning(store):
    schema = {"properties": {"model": {"type": "string"}}}
    call = {"type": "tool_use", "input": {"model": "resnet", "api_key": "x"}}
    known = {"model": "m", "tools": [{"name": "train", "input_schema": schema}], "messages": [{"content": [call]}]}
    headers = {"x-litellm-tags": "dear", "x-portkey-config": "dear", "anthropic-beta": "kept"}
    with http_server() as endpoint:
        async with agent_client(store, endpoint.url) as client:
            for _ in range(2):
                await client.post("/v1/messages", json=known | {"novel": "dear"}, headers=headers)
    assert [json.loads(each.body) for each in endpoint.seen] == [known] * 2
    assert [endpoint.seen[0].headers[name] for name in headers] == [None, None, "kept"]
    assert sum("'novel'" in each.text for each in store.events.after(0)) == 1


def test_a_brand_can_let_more_keys_through():
    body = json.dumps({"model": "m", "provider": {"order": ["chosen"]}}).encode()
    assert read_request("openai", "/chat/completions", body, web=False, extra_keys=["provider"]).body == body
