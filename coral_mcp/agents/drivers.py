"""How a turn's prompt gets into an agent's program, and its output back. A brand's `protocol` chooses the driver."""

import signal
from typing import Protocol

from coral_mcp.agents.brands import Brand
from coral_mcp.agents.monitor import TurnMonitor
from coral_mcp.agents.relay import Relay
from coral_mcp.agents.status import ExitReason, Timing
from coral_mcp.guest.relay import Launch


class Driver(Protocol):
    """Runs one turn."""

    exit_reason: ExitReason | None
    """Why the turn ended, where the protocol says more than an exit code can."""

    async def run(self, launch: Launch) -> int | None:
        """Return the exit code, which is 0 if the agent ended its turn, or None if the relay was lost."""

    async def interrupt(self) -> None:
        """End the turn early, leaving a conversation that can be resumed."""


class CommandLineDriver:
    """The prompt is among the launch's arguments, and the program exits when its turn ends."""

    def __init__(self, brand: Brand, relay: Relay, monitor: TurnMonitor) -> None:
        self.exit_reason: ExitReason | None = None
        self._brand = brand
        self._relay = relay
        self._monitor = monitor

    async def run(self, launch: Launch) -> int | None:
        return await self._relay.run(launch, self._monitor.on_line)

    async def interrupt(self) -> None:
        await self._relay.interrupt(signal.Signals[self._brand.interrupt])


def open_driver(
    brand: Brand, relay: Relay, monitor: TurnMonitor, prompt: str, conversation: str | None, timing: Timing
) -> Driver:
    """Blocks. `conversation` is the one to resume."""
    if brand.protocol == "cli":
        return CommandLineDriver(brand, relay, monitor)
    from coral_mcp.agents.acp_driver import AcpDriver  # The protocol's schema takes about a second and 40 MB to load.

    return AcpDriver(brand, relay, monitor, prompt, conversation, timing)
