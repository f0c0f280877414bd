"""Launches and supervises spawned agents."""
