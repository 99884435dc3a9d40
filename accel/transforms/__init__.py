"""Changing a model and finding out what it does, whatever the ranks: patches, the probe, and frozen weights."""
