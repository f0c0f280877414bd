"""Turns coding agents into a population that improves a codebase against a hidden grader."""

__version__ = "0.1.0"
