"""The cost cap and the network under the real `coral-mcp run`. Only the model is scripted."""

import json
import signal

import pytest

from coral_mcp.agents.population import AgentSpec
from coral_mcp.errors import CoralError
from coral_mcp.run.preflight import check_spending
from coral_mcp.store.settings import Budget
from coral_mcp.store.spend import Charge, Tokens
from tests.support import runs
from tests.support.backends import require
from tests.support.clis import coral, require_cli
from tests.support.gateways import http_server, new_store, without_proxies
from tests.support.scripted_model import ScriptedModel, Shell

BRAND = {
    "description": "Runs the seed's script",
    "command": "sh",
    "arguments": ["-c", "python agent.py"],
    "finished_codes": [0],
    "env": {"MODEL_URL": "{{ model_url }}", "MODEL_KEY": "{{ model_key }}"},
    "credential": {
        "wire": "anthropic",
        "key_variable": "ANTHROPIC_API_KEY",
        "url_variable": "ANTHROPIC_BASE_URL",
        "default_url": "http://model.invalid",
        "header": "x-api-key",
        "paths": ["/v1/messages"],
    },
}
RETRY_LOOP = """
    import os, urllib.request
    body = b'{"model": "m"}'.ljust(400)
    url, headers = os.environ["MODEL_URL"] + "/v1/messages", {"x-api-key": os.environ["MODEL_KEY"]}
    while True:
        try:
            urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
        except OSError:
            pass
"""
VISITS = """
    import os, urllib.error, urllib.request
    def visit(url):
        try:
            return urllib.request.urlopen(url).status
        except urllib.error.HTTPError as error:
            return error.code
    print("statuses", *map(visit, [os.environ["CORAL_URL"], os.environ["OPEN"], os.environ["CLOSED"]]))
"""


def found(folder):
    return runs.invoke_json("status", folder / "run", "--brief")


def scripted_run(folder, endpoint, script, *flags, env=None, variables=None):
    require("bubblewrap")
    runs.write_task(folder / "task", seed={"solution.py": runs.solution(1), "agent.py": script})
    brand = BRAND | {"env": BRAND["env"] | (variables or {})}
    runs.write_files(folder, {"host-home/.config/coral-mcp/brands/script.yaml": json.dumps(brand)})
    arguments = ("run", "task", "--run-dir=run", "--sandbox=bubblewrap", "--agents=script", *flags)
    return coral(folder, endpoint, *arguments, env=env)


@pytest.mark.timeout(900)  # It may have to build the image.
def test_the_cap_stops_a_real_cli_that_never_submits_and_holds_across_resume(tmp_path):
    require_cli("claude-code", "docker")

    def script():
        while True:
            yield Shell("true")

    runs.write_task(tmp_path / "task")
    flags = ("--sandbox=docker", "--agents=claude-code/opus", "--price=opus=5000,50000")  # A dollar for each reply.
    with ScriptedModel({"claude-code-1": script}) as model:
        for arguments, dollars in (
            (("run", "task", "--run-dir=run", "--max-cost=2.5", *flags), 3),
            (("resume", "run"), 3),
            (("resume", "run", "--max-cost=5"), 5),
        ):
            with coral(tmp_path, model, *arguments) as server:
                assert server.wait(60) == 0
            now = found(tmp_path)
            assert len(model.requests["claude-code-1"]) == now["spend"]["cost"] == dollars
            assert (now["reason"], now["attempts"], now["spend"]["estimated"]) == ("the cost budget is spent", 0, False)
    assert "$5.00 of $5.00, 550 tokens" in (tmp_path / "output.txt").read_text()


@pytest.mark.full
def test_kill_9_in_the_middle_of_a_request_loses_and_doubles_no_spend_of_a_retry_loop(tmp_path):
    def answer(request):
        if len(endpoint.seen) == 3:
            server.send_signal(signal.SIGKILL)
            request.wait_for_hang_up()
        else:
            request.reply({"usage": {"input_tokens": 1000}})

    with http_server(answer) as endpoint:
        with scripted_run(tmp_path, endpoint, RETRY_LOOP, "--max-cost=4", "--price=m=1000,0") as server:
            assert server.wait(60) == -signal.SIGKILL
        killed = found(tmp_path)["spend"]
        with coral(tmp_path, endpoint, "resume", "run") as resumed:
            assert resumed.wait(60) == 0
    assert (killed["requests"], killed["cost"], killed["estimated"]) == (3, 2.1, True)
    spend = found(tmp_path)["agents"][0]["spend"]
    assert (len(endpoint.seen), spend["requests"], spend["cost"], spend["estimated"]) == (5, 5, 4.1, True)


def test_with_a_proxy_on_the_host_agents_reach_the_server_and_egress_goes_through_it(tmp_path):
    with http_server() as proxy:
        # These need no look-up, and only the test's own proxy is ever connected to.
        variables = {"OPEN": "http://192.0.2.1/page", "CLOSED": "http://192.0.2.2/"}
        env = {"HTTPS_PROXY": proxy.url, "HTTP_PROXY": proxy.url}
        with scripted_run(tmp_path, proxy, VISITS, "--allow-host=192.0.2.1", env=env, variables=variables) as server:
            assert server.wait(60) == 0
    said = (tmp_path / "output.txt").read_text()
    assert "statuses 401 200 403" in said
    assert "may reach 192.0.2.1, through this machine's proxy" in said
    assert [each.path for each in proxy.seen] == [variables["OPEN"]]
    assert [each["target"] for each in found(tmp_path)["refusals"]] == ["192.0.2.2:80"]


@pytest.fixture
def store(tmp_path, monkeypatch):
    without_proxies(monkeypatch)
    with new_store(tmp_path) as store:
        yield store


def test_an_unknown_price_and_a_missing_limit_are_said_and_a_cap_without_a_price_is_refused(store):
    members = [
        AgentSpec("opencode", "novel"),
        AgentSpec("claude-code", "opus"),
        AgentSpec("codex"),
        AgentSpec("gemini"),
    ]
    price, limit, network = check_spending(store, members)
    assert ("--price novel=" in price, "no limit" in limit, "only this server" in network) == (True, True, True)
    assert check_spending(store, [AgentSpec("tuner")]) == []
    store.settings.budget = Budget(max_cost=1)
    with pytest.raises(CoralError, match="--price novel="):
        check_spending(store, members)


def test_a_price_given_later_covers_earlier_requests(store):
    store.spend.add_reported("one", "red", Charge("novel", Tokens(output=10**6), None))
    store.settings.choices = {"prices": {"novel": "1,7"}}
    check_spending(store, [])
    assert store.spend.total() == 7


def test_a_bad_host_in_a_task_is_refused_at_the_start(tmp_path):
    with (
        new_store(tmp_path, network={"allow": ["https://a.test"]}) as store,
        pytest.raises(CoralError, match="not a valid host"),
    ):
        check_spending(store, [])
