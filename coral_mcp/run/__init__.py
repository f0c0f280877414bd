"""Wires the parts into one run, and holds what agents and the operator can do to it."""
