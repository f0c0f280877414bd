"""Sandboxes that are containers. The `docker` package is slow to import, so import this only when it is chosen."""
