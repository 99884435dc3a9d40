"""Capturing a model's forward pass as a graph, and finding where it can be cut."""
