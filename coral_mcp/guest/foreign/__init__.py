"""Calls other systems' graders as those systems do. Each module has `load(site)`, which returns a `Grade`."""
