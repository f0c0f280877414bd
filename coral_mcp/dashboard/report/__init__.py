"""One self-contained HTML file about a run, or comparing several."""
