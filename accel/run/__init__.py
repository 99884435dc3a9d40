"""From a config to a run, and from a run to its results."""
