"""The plotting library's script, from the installed package."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from coral_mcp.errors import CoralError

# The bundle ends by starting some fifty kinds of chart, maps and 3D among them, which takes a browser half a second.
# Scatter plots, the only kind drawn here, are part of its core. A bundle that ends another way is left as it is.
_EXTRA_CHARTS = re.compile(rb"\.register\(\[(?:[\w$]+\(\),?){40,}\]\)")


@cache
def plotly_script() -> bytes:
    """Found without importing the package, which is slow."""
    if not (spec := find_spec("plotly")) or not spec.origin:
        raise CoralError("The charts need the plotly package. Install coral-mcp again.")
    bundle = (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return _EXTRA_CHARTS.sub(b".register([])", bundle, count=1)
