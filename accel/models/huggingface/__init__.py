"""Models from the transformers library."""
