"""Classifying the errors of providers and CLIs."""

import time

import pytest

from coral_mcp.gateway.faults import Phrases, diagnose, fault_of, own_failure, reset_in


@pytest.mark.parametrize(
    ("status", "message", "kind"),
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
def test_failures_are_told_apart(status, message, kind):
    assert getattr(diagnose(status, message, Phrases()), "kind", None) == kind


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
