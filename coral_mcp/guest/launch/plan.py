"""What the host tells the launcher, as JSON in its one argument."""

from __future__ import annotations

from typing import TypedDict


class Confinement(TypedDict):
    """What Landlock lets through, where no namespace does the hiding. The deepest entry for a path wins."""

    read_only: list[str]
    writable: list[str]
    hidden: list[str]
    gpu_devices: list[str]
    """With any, what else CUDA needs is let through too."""
    landlock: int
    """The version of its interface to use, or 0."""
    broker: bool


class LaunchPlan(TypedDict, total=False):
    guest: str
    scratch: str
    listeners: int
    lifeline: int
    """A socket that the host holds open for as long as it wants the guest. Without one, standard input is it."""
    control: int
    """A socket for the freezer's orders. It comes with `lifeline`; without one, standard input and output serve."""
    rlimits: dict[str, int]
    cores: list[int]
    walls: Confinement
    hide_keys: bool
