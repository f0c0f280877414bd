"""The first process of every sandbox: it confines the guest, and outlives all that the guest starts.

Start at `start`. It forks: the parent becomes the `supervisor`, and the child confines itself and runs the guest.
"""

from typing import TypedDict

READY = b"\x06"
"""The first byte on standard output. Without it, the sandbox itself failed and the guest never ran."""


class Confinement(TypedDict):
    """What Landlock allows, in a sandbox without namespaces. The deepest entry for a path wins."""

    read_only: list[str]
    writable: list[str]
    hidden: list[str]
    gpu_devices: list[str]
    """If there are any, the other things that CUDA needs are allowed too."""
    landlock: int
    """The Landlock ABI version to use, or 0 for none."""
    broker: bool


class LaunchPlan(TypedDict, total=False):
    """What the host tells the launcher, as JSON in its argument."""

    guest: str
    scratch: str
    listeners: int
    lifeline: int
    """A socket that the host holds open for as long as it wants the guest. By default, standard input."""
    control: int
    """A socket for the freezer's commands, given together with `lifeline`; by default, standard input and output."""
    rlimits: dict[str, int]
    cores: list[int]
    confinement: Confinement
    hide_keys: bool
