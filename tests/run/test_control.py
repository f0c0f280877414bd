"""Steering a run from outside its server."""

import pytest

from coral_mcp import RunConfig
from coral_mcp.errors import CoralError
from tests.support.live import live_run

pytestmark = pytest.mark.anyio


async def test_resuming_a_paused_run_takes_new_limits_and_refuses_what_it_cannot_change(tmp_path):
    async with live_run(tmp_path, budget={"max_attempts": 100}) as live:
        settings = live.store.settings
        settings.set_state("paused", "a test")
        with pytest.raises(CoralError, match="coral-mcp stop"):
            live.run.unpause(RunConfig(agents="tuner"))
        assert settings.state == "paused"
        assert live.run.unpause(RunConfig(max_attempts=3))
        assert (settings.state, settings.budget.max_attempts) == ("running", 3)
