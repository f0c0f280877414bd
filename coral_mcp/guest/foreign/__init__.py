"""Calls the graders of other systems' tasks as those systems do. `coral_mcp.compat` reads such tasks on the host.

Each system has an adapter: a module with `load(context)`, which returns a `GradeFunction`. `stand_ins/` has our own
versions of the packages that their graders import.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

from coral_mcp.guest.foreign import coral, openevolve, shinka
from coral_mcp.guest.foreign.common import GradeFunction, GraderContext, add_for_children

ADAPTERS = {"CORAL": coral.load, "OpenEvolve": openevolve.load, "ShinkaEvolve": shinka.load}
"""By `ForeignSpec.system`. Run folders store these names."""


def load_grader(context: GraderContext) -> GradeFunction:
    """Import the task's grader. Whatever it raises is passed on."""
    _install_stand_ins(context.scratch / "stand_ins")
    return ADAPTERS[context.settings["system"]](context)


def _install_stand_ins(folder: Path) -> None:
    """A real `openevolve` or `shinka` is used if the task installs it. The public `coral` is an unrelated package."""
    folder.mkdir()
    for name in ("coral", "openevolve", "shinka"):
        if name == "coral" or importlib.util.find_spec(name) is None:
            (folder / name).symlink_to(Path(__file__).with_name("stand_ins") / name)
    sys.path.insert(0, str(folder))
    add_for_children(folder)
