"""Decides when a prompt is due."""
