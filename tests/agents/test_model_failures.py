"""How an agent is supervised when its model requests fail. `test_unattended.py` does this with real CLIs."""

import anyio
import pytest

from coral_mcp.agents import watchdogs
from coral_mcp.agents.status import Backoff, ExitReason, Timing
from coral_mcp.store.settings import Budget
from tests.support.bench import BUSY, UNTIL_RELEASED

pytestmark = pytest.mark.anyio


def test_an_outage_never_parks_and_a_named_time_is_kept_within_reason():
    backoff = Backoff(Timing())
    actions = [backoff.next_action(ExitReason("delayed", "down")) for _ in range(1000)]
    assert {action.state for action in actions} == {"waiting"}
    assert actions[0].pause < actions[1].pause < actions[-1].pause == 300
    assert backoff.next_action(ExitReason("delayed", "limit", answered=True, wait=42)).pause == 42
    assert backoff.next_action(ExitReason("delayed", "limit", wait=1e9)).pause == 3600


@pytest.mark.parametrize(("status", "fix"), [(401, "log in again"), (402, "Add credit"), (404, "model's name")])
@pytest.mark.usefixtures("with_gateway")
async def test_a_fault_that_needs_the_operator_parks_the_agent_while_its_cli_still_retries(bench, status, fix):
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        await bench.request(status)
        await bench.until(state="parked")
    assert len(bench.launches) == 1
    assert fix in bench.agent.reason


@pytest.mark.parametrize("model", ["main", None])
@pytest.mark.parametrize("side_request_first", [True, False])
@pytest.mark.usefixtures("with_gateway")
async def test_a_failing_side_request_parks_nobody(bench, model, side_request_first):
    bench.add(f"{UNTIL_RELEASED}; exit 1", model=model)
    async with bench.supervising():
        await bench.until_busy()
        if side_request_first:
            async with bench.in_flight(200, "main"):
                await bench.request(404, "small")
                await anyio.sleep(0.1)  # Past `confirm_fault`.
        else:
            await bench.request(200, "main")
            await bench.request(404, "small")
        bench.release()
        await bench.until_all_done()
    assert bench.agent.state == "finished"


@pytest.mark.usefixtures("with_gateway")
async def test_a_side_request_that_works_does_not_hide_an_unknown_model(bench):
    bench.add(BUSY, model="main")
    async with bench.supervising():
        await bench.until_busy()
        await bench.request(200, "small")
        async with bench.in_flight(200, "small"):
            await bench.request(404, "main")
        await bench.until(state="parked")


@pytest.mark.usefixtures("with_gateway")
async def test_limits_and_outages_are_waited_out_in_the_same_conversation(bench):
    statuses = (429, 529, 502, 429, 503)
    bench.add(*[f"{UNTIL_RELEASED}; exit 1"] * len(statuses))
    async with bench.supervising():
        for times, status in enumerate(statuses, 1):
            await bench.until_busy(times)
            await bench.request(status, retry_after="0.3" if times == 1 else "0")
            bench.release()
        await bench.until_all_done()
    assert (bench.agent.state, bench.conversations[1:]) == ("finished", ["talk-1"] * 5)
    assert "rate or usage limit (429); tries again after 0.3s" in bench.news


@pytest.mark.parametrize(
    ("said", "launches", "state"), [("who are you?", 1, "parked"), ("Come back later", 5, "finished")]
)
async def test_without_traffic_the_clis_own_words_decide(bench, said, launches, state):
    bench.add(*[f"echo '{said}' >&2; exit 1"] * 4)
    await bench.supervise()
    assert (len(bench.launches), bench.agent.state) == (launches, state)


async def test_what_a_model_says_about_errors_is_no_error(bench):
    bench.add("echo 'My script printed: invalid api key'; exit 1")
    await bench.supervise()
    assert bench.agent.state == "finished"


async def test_only_the_end_of_plain_output_says_why_a_cli_exited(bench):
    bench.set_brand(events="plain")
    bench.add("echo 'invalid api key'; seq 50; exit 1", "seq 50; echo 'invalid api key'; exit 1")
    await bench.supervise()
    assert (len(bench.launches), bench.agent.state) == (2, "parked")


@pytest.mark.usefixtures("with_gateway")
async def test_a_cli_that_repeats_a_failing_request_without_end_is_made_to_wait(bench):
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        for _ in range(watchdogs.MAX_FAILURES):
            await bench.request(502)
        await bench.until_all_done()
    assert (bench.agent.state, bench.conversations) == ("finished", ["new", "talk-1"])
    assert "out of reach (502); tries again" in bench.news


@pytest.mark.usefixtures("with_gateway")
async def test_a_refusal_for_a_missing_price_parks_the_agent(bench):
    bench.store.settings.budget = Budget(max_cost=1)
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        await bench.request(200, "unpriced")
        await bench.until(state="parked")
    assert "--price MODEL" in bench.agent.reason
