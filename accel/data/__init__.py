"""Readers, collation, and a loader whose order of examples is the same on any number of processes."""
