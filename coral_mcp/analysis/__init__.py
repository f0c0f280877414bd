"""Figures computed from the store, for every front."""
