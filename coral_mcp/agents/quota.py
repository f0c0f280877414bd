"""Holds a spawned agent's workspace and home to their quota, and keeps it out of the disk's reserve."""

import math
import time
from collections.abc import Callable

import anyio

from coral_mcp import text
from coral_mcp.agents.status import ExitReason
from coral_mcp.concurrency import in_thread
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store
from coral_mcp.workspace.protocol import Unmeasurable, Workspace

LOOK_SECONDS = 2.0
IDLE_SHARE = 1000
"""While the disk does not fill, measuring takes one part in this many of a core."""
BUSY_SHARE = 10
SLACK = 64 << 20
"""What an agent that is past a limit may still add, since its CLI must write in order to clear up."""
REPAIR_SECONDS = 120
STOPS = 5
"""In a row, with no return to its limits in between. The last one parks the agent."""


class DiskQuota:
    """It outlasts the agent's sandboxes, so that ending one forgets nothing."""

    def __init__(self, store: Store, workspace_of: Callable[[Agent], Workspace], name: str) -> None:
        self._store = store
        self._workspace_of = workspace_of
        self._name = name
        self._least = math.inf
        """The least that it has held since it was last within its limits, or stopped."""
        self._stops = 0
        self._room = 0.0
        """How far the disk's free space can fall before it could be past a limit."""
        self._free = 0
        self._looked = self._measured = self._stopped = -math.inf
        self._cost = 0.0

    async def until_passed(self) -> ExitReason:
        """Run this only while the agent has a sandbox."""
        while True:
            await anyio.sleep(max(self._looked + LOOK_SECONDS - time.monotonic(), 0))
            if ending := await in_thread(self.look):
                return ending

    def look(self) -> ExitReason | None:
        """Blocks. Asking the disk for its free space is cheap, so that decides when to walk the folders."""
        self._looked, free = time.monotonic(), self._store.rate_limits.free_disk()
        self._room, self._free = self._room - max(self._free - free, 0), free
        if self._looked - self._measured < self._cost * (IDLE_SHARE if self._room > 0 else BUSY_SHARE):
            return None
        began = time.thread_time()
        try:
            return self._measure(free)
        except Unmeasurable as error:
            self._room = 0
            if self._looked - self._stopped < REPAIR_SECONDS:
                return None
            return self._stop(f"workspace and home hold {error}, so they cannot be measured (agent_limits.files)")
        finally:
            self._measured, self._cost = time.monotonic(), time.thread_time() - began

    def _measure(self, free: int) -> ExitReason | None:
        store, agent = self._store, self._store.agents.get(self._name)
        spec = store.tasks.get(agent.task).spec
        used = self._workspace_of(agent).disk_use()
        quota, reserve = spec.agent_limits.files, store.rate_limits.disk_reserve(spec.limits)
        if used <= quota and free >= reserve:
            self._least, self._stops, self._room = used, 0, min(quota - used, free - reserve)
            return None
        slack = min(quota // 10, SLACK)
        if used <= self._least + slack and (self._stops or used <= quota):
            self._least = min(self._least, used)
            self._room = self._least + slack - used
            return None
        self._least, self._room = used, slack
        if used > quota:
            limit = f"the limit of {text.size(quota)} (agent_limits.files)"
            return self._stop(f"workspace and home hold {text.size(used)}, which is past {limit}")
        limit = f"its reserve of {text.size(reserve)} (limits.disk_reserve)"
        return self._stop(f"workspace and home grew to {text.size(used)}, while the disk is down to {limit}")

    def _stop(self, why: str) -> ExitReason:
        self._stops, self._stopped = self._stops + 1, time.monotonic()
        if self._stops < STOPS:
            # Its turn is cut short before its work is counted, so keeping to its limits until now stands for that.
            return ExitReason("limited", why, progress=self._stops == 1)
        return ExitReason("refused", f"its {why}. Make room, then 'coral-mcp agents resume {self._name}'.")
