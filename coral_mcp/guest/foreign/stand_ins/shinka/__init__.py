"""Stands in for the part of ShinkaEvolve that most of its evaluators import."""
