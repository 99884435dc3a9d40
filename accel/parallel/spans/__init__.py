"""Rows laid end to end, and attention over them span by span."""
