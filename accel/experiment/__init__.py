"""From a config to a run, and what looks at a run from outside the trainer."""
