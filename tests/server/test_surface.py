"""What a client meets: the tools' shapes, the brief, resources, the prompt, and the door."""

import json
import re

import httpx2
import pytest
from mcp import MCPError

from coral_mcp import locations
from tests.support.live import live_run

pytestmark = pytest.mark.anyio

REQUIRED = {
    "read_task": [],
    "submit_attempt": ["title"],
    "read_attempt": ["attempt"],
    "read_leaderboard": [],
    "checkout_attempt": ["attempt"],
    "read_peer_workspace": [],
    "write_note": ["body"],
    "read_note": ["note"],
    "publish_skill": ["name", "description", "instructions"],
    "use_skill": ["name"],
    "search_knowledge": [],
    "send_message": ["to", "body"],
    "set_heartbeat": ["name"],
}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_tools_are_small_flat_and_work_in_both_protocol_eras(tmp_path, mode):
    async with live_run(tmp_path) as live:
        ann = await live.join("ann", mode=mode)
        listed = await ann.client.list_tools()
        result = await ann.call("submit_attempt", title="Same")
    assert {tool.name: tool.input_schema.get("required", []) for tool in listed.tools} == REQUIRED
    sent = json.dumps([tool.model_dump(by_alias=True, exclude_none=True) for tool in listed.tools])
    assert len(sent) < 12_000
    assert not re.search(r"\$ref|\$defs|anyOf|oneOf", sent)
    assert (result.structured_content["score"], "score 1" in result.content[0].text) == (1, True)


async def test_the_brief_starts_with_the_workspace_and_is_short(tmp_path):
    async with live_run(tmp_path, budget={"max_attempts": 9}) as live:
        ann = await live.join("ann")
        await ann.score(4, title="Four")
        result = await ann.call("read_task")
    brief = result.content[0].text
    assert (brief.splitlines()[0], result.structured_content) == (str(ann.workspace), None)
    assert len(brief.split()) < 900
    for fact in ("Return a large number.", "higher is better", '4, a1 by ann, "Four"', "8 of 9 attempts", "Python 3"):
        assert fact in brief


async def test_the_tools_page_names_every_tool_and_argument(tmp_path):
    page = (locations.PACKAGE.parent / "docs/reference/tools.md").read_text()
    async with live_run(tmp_path) as live:
        for tool in (await (await live.join("ann")).client.list_tools()).tools:
            (row,) = [line for line in page.splitlines() if line.startswith(f"| `{tool.name}` |")]
            assert set(re.findall(r"`(\w+)`", row.split("|")[2])) == set(tool.input_schema["properties"])


async def test_a_wrong_argument_is_refused_with_the_right_one(tmp_path):
    async with live_run(tmp_path) as live:
        ann = await live.join("ann")
        assert "Did you mean 'parent'?" in await ann.refused("submit_attempt", title="t", parnet="a0")
        assert "has no argument 'agent'" in await ann.refused("submit_attempt", title="t", agent="bob")
        assert "'title' is required" in await ann.refused("submit_attempt")
        assert "a0 to a0" in await ann.refused("read_attempt", attempt="a99")
        assert "Did you mean 'read_note'?" in await ann.refused("read_notes")
        assert "no cursor" in await ann.refused("read_task", cursor="x")
        assert (await ann.data("read_attempt", attempt=0, cursor=None))["id"] == "a0"


async def test_only_an_agents_token_opens_the_server_and_no_web_page_can_call_it(tmp_path):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    async with live_run(tmp_path) as live, httpx2.AsyncClient(trust_env=False) as http:
        ann = await live.join("ann")

        async def status(token, **headers):
            headers |= {"Accept": "application/json, text/event-stream", "Authorization": f"Bearer {token}"}
            return (await http.post(live.url, json=request, headers=headers)).status_code

        assert await status(ann.token) == 200
        assert [await status(token) for token in ("x", ann.token[:-1], live.store.settings.operator_token)] == [401] * 3
        assert (await http.post(live.url, json=request)).status_code == 401
        assert await status(ann.token, Host="evil.example") == 421
        assert await status(ann.token, Origin="https://evil.example") == 403


async def test_the_brief_notes_and_skills_are_resources_and_a_prompt_starts_the_work(tmp_path):
    async with live_run(tmp_path) as live:
        ann = await live.join("ann")
        await ann.call("write_note", title="Hexagons", body="They pack well.")
        await ann.call("publish_skill", name="polish", description="Polishes.", instructions="Run it.")
        found = {}
        for resource in (await ann.client.list_resources()).resources:
            found[resource.uri] = (await ann.client.read_resource(resource.uri)).contents[0].text
        assert found["coral://task"].startswith(str(ann.workspace))
        assert "They pack well." in found["coral://notes/n1"]
        assert found["coral://skills/polish"].startswith("---\nname: ")
        with pytest.raises(MCPError, match="no note 'n7'"):
            await ann.client.read_resource("coral://notes/n7")
        assert "read_task" in (await ann.client.get_prompt("work")).messages[0].content.text


async def test_long_results_come_in_pages_that_add_up(tmp_path):
    lines = [f"value_{count} = {count}" for count in range(2000)]
    async with live_run(tmp_path) as live:
        ann = await live.join("ann")
        await ann.submit("\n".join([*lines, "def run(): return 2\n"]))
        diff, cursor = "", ""
        while cursor is not None:
            result = await ann.call("read_attempt", attempt="a1", cursor=cursor)
            assert max(len(result.content[0].text), len(json.dumps(result.structured_content))) < 10_000
            diff, cursor = diff + result.structured_content["diff"], result.structured_content.get("next_cursor")
        assert [line[1:] for line in diff.splitlines() if line.startswith("+value")] == lines
        first = await ann.data("read_leaderboard", limit=1)
        second = await ann.data("read_leaderboard", limit=1, cursor=first["next_cursor"])
        assert (first["attempts"][0]["id"], second["attempts"][0]["id"], "next_cursor" in second) == ("a1", "a0", False)
