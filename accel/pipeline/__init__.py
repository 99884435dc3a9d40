"""Capturing a model as a graph, and deciding how to cut it into pipeline stages."""
