"""Deciding on the cuts: profiling, the search, and the deployments that keep its result."""
