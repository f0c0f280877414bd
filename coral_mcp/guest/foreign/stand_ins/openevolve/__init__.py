"""Stands in for the part of OpenEvolve that its evaluators import."""
