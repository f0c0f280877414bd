"""Takes results out of a run. It only reads the run, and overwrites nothing."""
