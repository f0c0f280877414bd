"""Plotly's JavaScript bundle, from the installed package, so that charts need no network."""

from functools import cache


@cache
def plotly_script() -> str:
    # Importing Plotly is slow, and most runs never draw a chart.
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    script: str = get_plotlyjs()
    return script
