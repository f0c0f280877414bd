"""The client's side of the Agent Client Protocol, against what real agents cannot be made to do on demand."""

import json
import logging
import shutil
from pathlib import Path
from textwrap import dedent

import pytest

from coral_mcp.agents.brands import Brand, read_brand
from coral_mcp.agents.images import AgentImage
from coral_mcp.errors import CoralError
from tests.support.bench import BRIEF

pytestmark = pytest.mark.anyio

ENDS = "def prompt(): say('Hello.'); return {'stopReason': 'end_turn'}"


class Agent:
    def __init__(self, bench):
        self.bench = bench

    def add(self, *turns, model=None, **keys):
        """Each turn is Python for the stand-in. After the last, it is busy until it is cancelled."""
        brand = Brand(description="A stand-in", command="python", arguments=("agent.py",), protocol="acp", **keys)
        self.bench.image = AgentImage(brand, self.bench.image.environment, None)
        self.folder = self.bench.add(model=model)
        shutil.copy(Path(__file__).parents[1] / "support/stand_in_acp.py", self.folder / "agent.py")
        for number, script in enumerate(turns, 1):
            (self.folder / f"turn-{number}.py").write_text(dedent(script))

    async def run_until_busy(self):
        async with self.bench.supervising():
            await self.bench.until_busy()

    def received(self, method=None):
        messages = map(json.loads, (self.folder / "received.jsonl").read_text().splitlines())
        return [each for each in messages if each.get("method") == method]

    @property
    def prompts(self):
        return [each["params"]["prompt"][0]["text"] for each in self.received("session/prompt")]

    def said(self, *kinds):
        return [each["text"] for each in self.bench.transcript if each["kind"] in kinds]


@pytest.fixture
def agent(bench):
    return Agent(bench)


async def test_a_loaded_session_is_not_recorded_again_and_a_stop_cancels_its_prompt(agent):
    agent.add(ENDS)
    await agent.run_until_busy()
    assert [each["params"]["sessionId"] for each in agent.received("session/load")] == ["sess:1/a"]
    assert [BRIEF in each for each in agent.prompts] == [True, False]
    assert agent.said("text") == ["Hello.", "busy"]
    assert [each["turn"] for each in agent.received("session/cancel")] == [2]


@pytest.mark.parametrize(
    "turns",
    [
        ("abilities.clear()\n" + ENDS, "abilities.clear()"),
        (ENDS, "abilities.clear()"),
        (ENDS, "def load(): raise Failure({'code': -32002, 'message': 'Resource not found'})"),
        (ENDS, "def prompt(): return {'stopReason': 'max_tokens'}"),
    ],
    ids=["never offered", "offered no more", "lost", "full"],
)
async def test_an_agent_that_cannot_resume_starts_afresh_with_the_recap(agent, turns):
    agent.add(*turns)
    agent.bench.submit("An earlier idea")
    await agent.run_until_busy()
    assert len(agent.received("session/new")) == 2
    assert BRIEF in agent.prompts[-1]
    assert "An earlier idea" in agent.prompts[-1]


async def test_a_session_is_resumed_once_it_has_had_the_brief_even_after_a_rate_limit(agent):
    refuses_model = dedent(LOCKED) + "authenticate()\ndef set_config_option(): raise Failure({'code': -32603})"
    limited = "def load(): raise Failure({'code': 429, 'message': 'Slow down'})"
    agent.add(refuses_model, ENDS, limited, model="big")
    await agent.run_until_busy()
    assert [each["turn"] for each in agent.received("session/new")] == [1, 2]
    assert [BRIEF in each for each in agent.prompts] == [True, False]


async def test_each_session_of_an_agent_that_cannot_resume_is_charged_in_full(agent):
    script = """
        abilities.clear()
        def prompt():
            update("usage_update", used=10, size=100, cost={"amount": 0.5 * number, "currency": "USD"})
            return {"stopReason": "end_turn"}
    """
    agent.add(script, script)
    await agent.run_until_busy()
    assert agent.bench.store.spend.total() == 1.5


@pytest.mark.parametrize("deaf", [False, True])
async def test_a_message_cancels_the_prompt_and_is_the_next_one(agent, deaf):
    agent.bench.set_timing(acp_cancel=0.3 if deaf else 10, acp_exit=0.1)
    agent.bench.set_task(interrupt_after=0.05)
    script = f"""
        def prompt():
            say("busy"); update("tool_call", toolCallId="1", title="Wait", status="in_progress")
            receive()
            ask_permission("allow_once")
            if {deaf}: __import__("time").sleep(600)
            raise Failure({{"code": -32603, "message": "Aborted"}})
    """
    agent.add(
        "abilities['sessionCapabilities'] = {'resume': {}}\n" + dedent(script),
        "abilities['sessionCapabilities'] = {'resume': {}}",
    )
    async with agent.bench.supervising():
        await agent.bench.until_busy()
        agent.bench.store.notices.add("one", "message", "operator", "Try {{ this }}.")
        await agent.bench.until_busy(2)
    assert agent.received()[0]["result"] == {"outcome": {"outcome": "cancelled"}}
    assert (len(agent.received("session/resume")), agent.received("session/load")) == (1, [])
    assert "Try {{ this }}." in agent.prompts[1]
    assert not agent.said("error")


async def test_the_agent_gets_permission_but_no_file_or_terminal_of_the_host(agent, tmp_path):
    (secret := tmp_path / "secret").write_text("Of the host")
    agent.add(f"""
        busy = prompt
        def prompt():
            ask_permission("reject_once", "allow_always", "allow_once")
            ask_permission("reject_always")
            ask("fs/read_text_file", path="{secret}")
            ask("fs/write_text_file", path="{secret}", content="Changed")
            ask("terminal/create", command="rm", args=["{secret}"])
            ask("_vendor/method")
            ask("session/request_permission", options=7)
            send(id=5, method="session/request_permission", params="x" * (5 << 20)); receive()
            return busy()
    """)
    await agent.run_until_busy()
    offered = agent.received("initialize")[0]["params"]["clientCapabilities"]
    assert offered == {"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False}
    allowed, unanswerable, *refused = agent.received()
    assert allowed["result"] == {"outcome": {"outcome": "selected", "optionId": "the-allow_once"}}
    assert unanswerable["result"] == {"outcome": {"outcome": "cancelled"}}
    assert [each["error"]["code"] for each in refused] == [-32601] * 4 + [-32602, -32600]
    assert secret.read_text() == "Of the host"


async def test_updates_become_whole_entries_and_nonsense_harms_nothing(agent, caplog):
    agent.add("""
        busy = prompt
        def prompt():
            say("Let me ", "agent_thought_chunk"); say("think.", "agent_thought_chunk")
            for letter in "My token is " + __import__("os").environ["CORAL_TOKEN"]: say(letter)
            update("tool_call", toolCallId="a", title="mcp__coral__write_note", status="pending", rawInput={})
            update("tool_call_update", toolCallId="a", status="in_progress", rawInput={"title": "T"})
            output = {"type": "content", "content": {"type": "text", "text": "No."}}
            update("tool_call_update", toolCallId="a", content=[output])
            update("tool_call_update", toolCallId="a", status="failed")
            for dollars in (0.5, 0.5, 1.25):
                update("usage_update", used=10, size=100, cost={"amount": dollars, "currency": "USD"})
            update("of_a_later_version"); update("tool_call"); update(None)
            send(method="unknown"); send(method="session/update"); send(method=5); send(id=[], method="x")
            send(id=99, result={}); send(id=98, error="text"); send(id={}, result=1)
            print("[" * 100000, flush=True); print("Not JSON", flush=True)
            return busy()
    """)
    with caplog.at_level(logging.WARNING):
        await agent.run_until_busy()
    entries = [each for each in agent.bench.transcript if each["kind"] not in ("prompt", "status", "stderr")]
    assert [(each["kind"], each["text"], each.get("tool"), each.get("failed")) for each in entries[1:5]] == [
        ("thinking", "Let me think.", None, None),
        ("text", "My token is [token]", None, None),
        ("tool_call", '{"title": "T"}', "write_note", None),
        ("tool_result", "No.", None, True),
    ]
    assert "Not JSON" in agent.said("stderr")
    assert agent.bench.store.db.rows("SELECT sum(cost) AS cost FROM spend") == [{"cost": 1.25}]
    assert not caplog.records


LOCKED = """
    def new():
        if not Path("opened").exists(): raise Failure({"code": -32000, "message": "Authentication required"})
        models = {"currentValue": "small", "options": [{"value": it, "name": it} for it in ("small", "big")]}
        option = {"id": "brain", "name": "Model", "category": "model", "type": "select", **models}
        return {"sessionId": SESSION, "configOptions": [option]}
    def authenticate(): Path("opened").touch()
    def set_config_option(): return {"configOptions": []}
"""


async def test_the_brands_authentication_method_and_the_agents_model_are_chosen(agent):
    agent.add(LOCKED, auth_method="by-key", model="big")
    await agent.run_until_busy()
    assert agent.received("authenticate")[0]["params"] == {"methodId": "by-key"}
    assert (
        agent.received("session/set_config_option")[0]["params"].items()
        >= {"configId": "brain", "value": "big"}.items()
    )


@pytest.mark.parametrize(
    ("script", "keys", "words"),
    [
        (LOCKED, {}, "set 'auth_method' there to the one that uses a key: by-key"),
        (LOCKED, {"auth_method": "key"}, "has no authentication method 'key'"),
        ("hello['protocolVersion'] = 2", {}, "speaks version 2"),
        ("def prompt(): raise Failure({'code': -32000, 'message': 'Expired'})", {}, "credential was refused (401: Exp"),
    ],
    ids=["no method", "unknown method", "version", "expired"],
)
async def test_what_only_the_operator_can_fix_parks_the_agent_at_once(agent, script, keys, words):
    agent.add(script, **keys)
    await agent.bench.supervise()
    assert words in agent.bench.agent.reason
    assert len(agent.received("initialize")) == 1


async def test_every_other_failure_is_named_and_tried_again(agent):
    agent.bench.set_timing(acp_initialize=3, back_off=(0.01,) * 9)
    failures = {
        "sys.exit('Unknown option --acp')": "exited with code 1: Unknown option --acp",
        "def new(): return {'session': 1}": "NewSessionResponse does not follow the Agent Client Protocol",
        "def prompt(): raise Failure({'code': -32603, 'message': 'Oops', 'data': {'details': 'Why'}})": "Oops: Why",
        "def prompt(): raise Failure({'code': -32004, 'message': 'Busy'})": "overloaded or out of reach (503: Busy)",
        "def prompt(): return {'stopReason': 'refusal'}": "The model refused to continue.",
        "def initialize(): receive(); receive()": "gave no answer to 'initialize'",
    }
    agent.add(*failures)
    await agent.run_until_busy()
    assert [words for words in failures.values() if words not in agent.bench.news] == []


@pytest.mark.parametrize(
    ("keys", "words"),
    [("protocol: acp\nstart: [go]", "'start' does not apply"), ("auth_method: key", "needs 'protocol: acp'")],
)
def test_a_key_of_the_other_protocol_is_refused(tmp_path, keys, words):
    (file := tmp_path / "mine.yaml").write_text(f"description: Mine\ncommand: mine\n{keys}")
    with pytest.raises(CoralError, match=words):
        read_brand(file)
