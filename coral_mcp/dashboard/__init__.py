"""The front for the operator's browser."""
