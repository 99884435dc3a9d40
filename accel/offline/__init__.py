"""What looks at a run from outside the trainer: dry runs, partitioning, tuning and diagnosis."""
