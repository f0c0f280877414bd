"""Stands in for the parts of CORAL that its graders import."""
