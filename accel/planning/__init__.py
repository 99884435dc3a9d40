"""The planner: a job's cost on any layout, and the search behind `auto`, deployments, `max_tokens` and the dry run."""
