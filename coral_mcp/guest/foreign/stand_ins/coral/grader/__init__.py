"""Graders import their base class from here, or from its own module."""

from .task_grader import TaskGrader

__all__ = ["TaskGrader"]
