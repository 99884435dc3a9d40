"""Capturing a model as a graph, deciding how to cut it into pipeline stages, and running those."""
