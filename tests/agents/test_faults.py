"""Failures of model requests. The test plays the gateway; `test_unattended.py` has the real one."""

import time
from dataclasses import replace

import anyio
import pytest

from coral_mcp.agents import status as endings
from coral_mcp.agents import watchdogs
from coral_mcp.agents.status import Backoff, ExitReason
from coral_mcp.gateway.faults import Phrases, diagnose, fault_of, own_failure, reset_in
from tests.support.bench import BRAND, BUSY, UNTIL_RELEASED

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("status", "said", "kind"),
    [
        (401, "", "key"),
        (400, "API key not valid. Please pass a valid API key.", "key"),
        (402, "", "credit"),
        (400, "Your credit balance is too low", "credit"),
        (429, '{"code": "insufficient_quota"}', "credit"),
        (429, "You exceeded your current quota. Please retry in 31s.", "limit"),
        (403, "You have hit your usage limit", "limit"),
        (404, "", "model"),
        (403, "The project has no access to this model", "model"),
        (529, "Overloaded", "outage"),
        (502, "invalid api key of an upstream", "outage"),
        (400, "prompt is too long: 210000 tokens", "context"),
        (None, "TypeError: fetch failed", "outage"),
        (None, "Too Many Requests", "limit"),
        (429, '{"error": {"code": "project_spend_limit_exceeded", "message": "Nej."}}', "credit"),
        (400, '{"error": {"code": "model_decommissioned"}}', "model"),
        (400, '{"message": "The provided model identifier is invalid."}', "model"),
        (410, "", "model"),
        (429, "Quota exceeded for metric: generate_content_free_tier_requests, limit: 0, model: pro", "quota"),
        (429, "Quota exceeded for metric: generate_content_free_tier_requests, limit: 0.5", "limit"),
        (429, "Quota exceeded for metric: generate_content_free_tier_requests, limit: 20", "limit"),
        (None, "Error authenticating: IneligibleTierError: This client is no longer supported", "account"),
        (400, "The price of m is unknown, so --max-cost cannot hold.", None),
        (400, '{"error": {"type": "gateway_error", "message": "coral-mcp: /usage limit cannot be metered."}}', None),
        (400, "Something else", None),
        (None, "Segmentation fault", None),
    ],
)
def test_failures_are_told_apart(status, said, kind):
    assert getattr(diagnose(status, said, Phrases()), "kind", None) == kind


@pytest.mark.parametrize(("status", "kind"), [(401, "key"), (502, "outage"), (400, None)])
def test_the_wording_of_the_gateways_own_failure_decides_nothing(status, kind):
    fault = fault_of(own_failure(status, "The login in /home/usage limit/context window is gone. Try again in 5h."))
    assert (fault and (fault.kind, fault.wait)) == (kind and (kind, None))


def test_a_reset_time_is_read_in_its_usual_forms():
    assert reset_in("Try again in 2 hours, 5 minutes and 3.5s.") == 7503.5
    assert reset_in("Please retry in 1m30s") == 90
    assert reset_in("Try again in 20ms") is None
    assert reset_in(f'"resets_at": {int(time.time()) + 600}') == pytest.approx(600, abs=30)
    assert time.gmtime(time.time() + reset_in("limit reached, resets 3:30pm (UTC)") + 5)[3:5] == (15, 30)
    assert reset_in("resets 3pm (No/Where)") is None


def test_an_outage_never_parks_and_a_named_time_is_kept_within_reason():
    patience = Backoff()
    steps = [patience.next_step(ExitReason("delayed", "down")) for _ in range(1000)]
    assert {step.state for step in steps} == {"waiting"}
    assert steps[0].pause < steps[1].pause < steps[-1].pause == 300
    assert patience.next_step(ExitReason("delayed", "limit", answered=True, wait=42)).pause == 42
    assert patience.next_step(ExitReason("delayed", "limit", wait=1e9)).pause == endings.LONGEST_WAIT


@pytest.mark.parametrize(("status", "fix"), [(401, "log in again"), (402, "Add credit"), (404, "model's name")])
async def test_a_lasting_fault_parks_the_agent_while_its_cli_still_retries(bench, status, fix):
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        bench.reply(status)
        await bench.until(state="parked")
    assert len(bench.launches) == 1
    assert fix in bench.agent.reason


@pytest.mark.parametrize("model", ["main", None])
@pytest.mark.parametrize("order", [1, -1])
async def test_a_failing_side_request_parks_nobody(bench, model, order):
    bench.add(f"{UNTIL_RELEASED}; exit 1", model=model)
    async with bench.supervising():
        await bench.until_busy()
        for status, asked in [(200, "main"), (404, "small")][::order]:
            bench.reply(status, asked)
        await anyio.sleep(0.2)
        bench.release()
        await bench.until_all_done()
    assert bench.agent.state == "finished"


async def test_a_side_request_that_works_does_not_hide_an_unknown_model(bench):
    bench.add(BUSY, model="main")
    async with bench.supervising():
        await bench.until_busy()
        for status, model in [(200, "small"), (404, "main"), (200, "small")]:
            bench.reply(status, model)
        await bench.until(state="parked")


async def test_limits_and_outages_are_sat_out_in_the_same_conversation(bench):
    statuses = (429, 529, 502, 429, 503)
    bench.add(*[f"{UNTIL_RELEASED}; exit 1"] * len(statuses))
    async with bench.supervising():
        for times, status in enumerate(statuses, 1):
            await bench.until_busy(times)
            bench.reply(status, retry_after=0.3 if times == 1 else None)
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
    bench.kit = replace(bench.kit, brand=BRAND.model_copy(update={"events": "plain"}))
    bench.add("echo 'invalid api key'; seq 50; exit 1", "seq 50; echo 'invalid api key'; exit 1")
    await bench.supervise()
    assert (len(bench.launches), bench.agent.state) == (2, "parked")


async def test_a_cli_that_repeats_a_failing_request_without_end_is_made_to_wait(bench):
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        for _ in range(watchdogs.MAX_FAILURES):
            bench.reply(502)
        await bench.until_all_done()
    assert (bench.agent.state, bench.conversations) == ("finished", ["new", "talk-1"])
    assert "out of reach (502); tries again" in bench.news


async def test_a_refusal_for_want_of_a_price_parks_the_agent_whatever_its_wording(bench):
    bench.add(BUSY)
    async with bench.supervising():
        await bench.until_busy()
        bench.reply(400, error="No.", kind="price")
        await bench.until(state="parked")
    assert "--price MODEL" in bench.agent.reason
