"""Runs a guest program apart from the host: one protocol, three back ends."""
