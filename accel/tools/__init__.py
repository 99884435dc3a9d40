"""Commands that look at a config, a job or a run, and change none."""
