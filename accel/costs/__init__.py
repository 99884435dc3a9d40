"""The one model of time and memory, by which dealing, gradient splits, the pipeline and the dry run price work."""
